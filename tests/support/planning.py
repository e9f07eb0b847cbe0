"""Planning in this process, for tests that need no cell to run."""

import pytest

from matrixkit.model.errors import UsageError
from matrixkit.plan.project import load_project


def planned(checkout, text="", **sections):
    checkout.configure(text, **sections)
    return load_project(checkout.root / "matrixkit.yaml")


def refusal(checkout, text="", **sections):
    """The problem and the fix, on one line."""
    with pytest.raises(UsageError) as caught:
        planned(checkout, text, **sections)
    assert caught.value.fix
    return f"{caught.value.problem} | {caught.value.fix}"
