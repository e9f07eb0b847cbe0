"""docs/architecture.md names only what exists."""

import re

from support.manual import ROOT

from matrixkit.run.state import State

PAGE = (ROOT / "docs/architecture.md").read_text()


def test_every_file_that_it_names_exists():
    paths = re.findall(r"`([\w/]+\.(?:py|sh))`", PAGE)
    absent = [p for p in paths if not (ROOT / "matrixkit" / p).exists() and not (ROOT / p).exists()]

    assert paths
    assert absent == []


def test_every_package_and_state_is_described():
    packages = [path.parent.name for path in ROOT.glob("matrixkit/*/__init__.py")]

    assert [name for name in (*packages, *State.__members__) if f"`{name}`" not in PAGE] == []
