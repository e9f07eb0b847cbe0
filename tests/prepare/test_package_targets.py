"""Which environments get a cell's `packages`."""

import msgspec
import pytest

from matrixkit.model.settings import Settings
from matrixkit.prepare.packages.installer import Environment
from matrixkit.prepare.packages.projects import UvProject
from matrixkit.prepare.packages.steps import cell_targets
from matrixkit.source.index import WorkTreeTexts
from matrixkit.source.listing import Listing

FILES = {
    "pyproject.toml": b"",
    "sub/pyproject.toml": b"",
    "ci.sh": b"\xef\xbb\xbf#!/bin/sh\r\n# python's off\r\ncd sub\r\nuv run \\\r\n --frozen x\r\n",
    "Makefile": b"test:\n\t@poetry run pytest\n",
}


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("./a-binary", [("path", ".")]),
        ("time uv -q run -w x --extra $MATRIX_X y -p z", [("uv", ".", "--extra", "gpu")]),
        ("uv --directory sub run x; python y.py", [("uv", "sub"), ("path", ".")]),
        ("(cd sub && uv run x); uv sync", [("uv", "sub"), ("uv", ".")]),
        ("python -m uv run --package=a y", [("uv", ".", "--package", "a")]),
        ("bash ci.sh", [("uv", "sub", "--frozen")]),
        ("make test", [("poetry", ".")]),
        (". $MATRIXKIT_WORKSPACE/env/bin/activate && pytest", [("prefix", "env")]),
        ("uv run --no-project x.py", [("path", ".")]),
        ("pip install uv && uv run x", [("path", ".")]),
        ("echo uv run; ~/env/bin/python x.py", [("prefix", "~/env")]),
    ],
)  # fmt: skip
def test_the_environments_that_a_script_uses(tmp_path, run, expected):
    (tmp_path / "sub").mkdir()
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    source = WorkTreeTexts(Listing(tmp_path, tuple(FILES)))

    found = cell_targets(Settings(run=(run,)), {"MATRIX_X": "gpu"}, source)

    assert [(each.kind, each.folder, *each.sync_options) for each in found] == expected


def test_the_installer_fills_in_the_workspace_and_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MATRIXKIT_WORKSPACE", "/w")
    monkeypatch.setenv("HOME", "/h")
    (tmp_path / "pyproject.toml").touch()
    run = "export UV_CACHE_DIR=$HOME/uv; uv run --find-links $MATRIXKIT_WORKSPACE/wheels pytest"
    source = WorkTreeTexts(Listing(tmp_path, ("pyproject.toml",)))
    [target] = cell_targets(Settings(run=(run,)), {}, source)

    environment = Environment(msgspec.to_builtins(target), {"in_container": False})

    assert environment.target["index_options"] == ["--find-links", "/w/wheels"]
    assert environment.env["UV_CACHE_DIR"] == "/h/uv"


def test_a_uv_project_with_a_path_and_odd_dependencies(tmp_path):
    text = 'project.dependencies = 5\ntool.uv.sources.x = {editable = true, path = "libs/x"}\n'
    (tmp_path / "pyproject.toml").write_text(text)
    project = UvProject(".", WorkTreeTexts(Listing(tmp_path, ("pyproject.toml",))))
    assert (project.needs_source(locks_again=False), list(project.requirements())) == (True, [])
