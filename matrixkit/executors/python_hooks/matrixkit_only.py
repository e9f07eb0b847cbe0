"""A pytest plugin that runs one test, by its exact id. Only `-p matrixkit_only` loads it.

An id among pytest's arguments would add to the paths there, and `-k` matches parts of names.
"""

from __future__ import annotations

from typing import Any


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--only-test", metavar="ID", help="run only the test with this node id")


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    wanted = config.getoption("only_test")
    if wanted is not None:
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid != wanted])
        items[:] = [item for item in items if item.nodeid == wanted]
