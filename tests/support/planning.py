"""Planning in this process, for tests that need no cell to run."""

import pytest

from matrixkit.model.errors import UsageError
from matrixkit.plan.alter import altered
from matrixkit.plan.project import load_project
from matrixkit.plan.resolve import Validator


def planned(checkout, text="", **sections):
    checkout.configure(text, **sections)
    return load_project(checkout.root / "matrixkit.yaml")


def as_repro(project, cell_id, *assignments):
    """The cell as `repro --set` would make it from a record."""
    validator = Validator(project.config.accelerators, project.source)
    return altered(project.cells[cell_id], assignments, validator)


def refusal(checkout, text="", **sections):
    """The problem and the fix, on one line."""
    with pytest.raises(UsageError) as caught:
        planned(checkout, text, **sections)
    assert caught.value.fix
    return f"{caught.value.problem} | {caught.value.fix}"
