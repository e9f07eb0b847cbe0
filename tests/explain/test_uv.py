"""`why`, `repro` and `blame` where uv's project commands install, which ignore constraints."""

import json

import pytest
from support.explaining import Releases, blame, culprit_of
from support.installers import with_uv
from support.packages import project_files

PROJECT = """
    [project]
    name = "demo"
    version = "1"
    requires-python = ">=3.8"
    dependencies = ["calm", "probe"]
"""


@pytest.fixture
def releases(tmp_path):
    found = Releases(tmp_path / "releases")
    found.publish("calm", "1.0")
    found.publish("probe", "1.0")
    return found


def pass_once(checkout, releases, **suite):
    checkout.write({"pyproject.toml": PROJECT, "t.py": "import probe; print(probe.VERSION)"})
    place = releases.settings(uv=with_uv(checkout, {}))
    checkout.configure(suites={"s": {**place, **suite}}).run().exits(0)
    releases.publish("calm", "2.0")
    releases.publish("probe", "2.0", "raise TypeError('it has changed')")
    return checkout.report()["run"]


def test_blame_names_a_package_under_uv_sync(checkout, releases):
    pass_once(checkout, releases, setup="uv sync", run="uv run t.py")
    checkout.run("--fresh").exits(1)

    changes = json.loads(checkout.matrixkit("why", "s", "--json").out)["changes"]
    assert [each["name"] for each in changes] == ["calm", "probe"]
    found = blame(checkout, "s", "--repeat", "1")
    assert culprit_of(found) == ("package", "probe", "1.0", "2.0")


@pytest.mark.parametrize("run", ["uv run t.py", "uv sync && .venv/bin/python t.py"])
def test_repro_restores_what_the_cell_installs_itself(checkout, releases, run):
    green = pass_once(checkout, releases, run=run)
    done = checkout.matrixkit("repro", "s", "--from", green).exits(0)
    assert "not restored" not in done.text

    (releases.folder / "calm-1.0-py3-none-any.whl").unlink()
    done = checkout.matrixkit("repro", "s", "--from", green, "--fresh").exits(0)
    assert "not restored: calm 1.0: it is 2.0" in done.text


def test_repro_brings_back_a_commit_from_git(checkout, new_checkout, releases):
    library = new_checkout("library").write(project_files("tool"))
    library.commit()
    packages = f"tool @ git+{library.root.as_uri()}"
    green = pass_once(checkout, releases, packages=packages, run="uv run tool | grep first")
    library.write(project_files("tool", value="second")).commit()

    done = checkout.matrixkit("repro", "s", "--from", green, "--fresh").exits(0)
    assert "not restored" not in done.text
