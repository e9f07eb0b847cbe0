"""`packages` and `python`: a cell runs with the versions that it names, or is red."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest
from support import needs
from support.explaining import Releases
from support.installers import package_project, with_uv

SAY = "import probe; print('probe is', probe.VERSION)"
PROJECT = '[project]\nname = "demo"\nversion = "1"\nrequires-python = ">=3.8"\n'
NEEDS_PROBE = 'dependencies = ["probe"]\n'


@pytest.fixture
def releases(tmp_path):
    found = Releases(tmp_path / "releases")
    for version in ("1.0", "2.0", "3.0"):
        found.publish("probe", version)
    return found


def configure(checkout, releases, suites, image=None, **defaults):
    checkout.write({"say.py": SAY, "requirements.txt": "probe"})
    place = releases.settings(image, uv=with_uv(checkout, {"image": image} if image else {}))
    return checkout.configure(defaults={**place, **defaults}, suites=suites)


def versions(checkout):
    cells = checkout.cells().items()
    return {name: (cell["output"] or "").partition("probe is ")[2][:3] for name, cell in cells}


def test_an_axis_shares_set_up_and_an_edit_installs_nothing(checkout, releases):
    suite = {
        "matrix": {"v": ["1.0", "2.0"]},
        "setup": {"run": "pip install -r requirements.txt", "inputs": "requirements.txt"},
        "packages": ["probe==${{ matrix.v }}", "probe==3.0; python_version < '3'"],
        "run": "python say.py",
    }
    configure(checkout, releases, {"s": suite}, packages="Probe[extra]>=3").run().exits(0)
    assert versions(checkout) == {"s/1.0": "1.0", "s/2.0": "2.0"}

    checkout.write({"say.py": f"{SAY}  # edited"})
    assert "set-up" not in checkout.run("-j", "1").exits(0).text


@pytest.mark.parametrize("in_container", [False, True], ids=["host", "container"])
def test_uv_run_keeps_them_and_still_gets_the_project(checkout, releases, request, in_container):
    image = request.getfixturevalue("python_image") if in_container else None
    files = package_project("demo", "kit", "src")
    files["pyproject.toml"] = files["pyproject.toml"].replace(
        "[build", '[project.optional-dependencies]\nall = ["probe>=2"]\n[build'
    )
    checkout.write({f"member/{name}": text for name, text in files.items()})
    checkout.write({"member/ci.sh": f'uv run --extra all python -c "import kit; {SAY}"'})
    suite = {"packages": "probe==1.0", "run": "cd member && bash ci.sh"}
    configure(checkout, releases, {"s": suite}, image).run().exits(0)

    assert versions(checkout) == {"s": "1.0"}
    assert "warning" not in checkout.cells()["s"]["output"]
    checkout.write({"say.py": "edited"})
    assert "install probe" not in checkout.run().exits(0).text


def test_what_undoes_them_is_red_or_cannot(checkout, releases):
    checkout.write({"pyproject.toml": PROJECT + NEEDS_PROBE})
    unseen = "uv venv -q new && uv pip install -q -p new probe && env -i new/bin/python say.py"
    runs = {
        "sync": "uv sync && uv run say.py",
        "isolated": "uv run --isolated say.py",
        "with": "uv run --with probe==2.0 say.py",
        "afterwards": "python say.py; uv pip install probe==2.0",
        "for-a-while": "uv pip install probe==2.0; python say.py; uv pip install probe==1.0",
        "removed": "uv pip uninstall probe",
        "unseen": unseen,
        "blind": "python -S -c pass",
    }
    suites = {name: {"run": run} for name, run in runs.items()}
    suites["afterwards"]["collect_tests"] = False
    configure(checkout, releases, suites, packages="probe==1.0").run().exits(1)

    cells = checkout.cells()
    for name in ("sync", "isolated"):
        assert (cells.pop(name)["status"], versions(checkout)[name]) == ("passed", "1.0")
    assert {(each["status"], each["cause"]) for each in cells.values()} == {("failed", "packages")}
    for name in ("with", "afterwards", "for-a-while"):
        assert "wanted probe==1.0, found probe 2.0 in " in cells[name]["reason"]
    assert "found no probe in the cell's virtual environment" in cells["removed"]["reason"]
    assert "found probe 3.0 in new" in cells["unseen"]["reason"]
    assert cells["blind"]["reason"].startswith("cannot tell whether it ran with probe==1.0")


@pytest.mark.parametrize("place", ["host", "ssh"], indirect=True)
def test_another_python_for_pip_and_uv(checkout, releases, place):
    python = needs.program("python3.9")
    ask = "import sys; print(sys.executable)"
    path = subprocess.getoutput(f"PYENV_VERSION=3.9 {python} -c '{ask}'")
    checkout.write({"pyproject.toml": PROJECT + NEEDS_PROBE})
    is_39 = "python -c 'import probe, sys; assert sys.version_info[:2] == (3, 9)'"
    suites = {
        "path": {"python": path, "packages": "probe==1.0", "run": is_39},
        "absent": {"python": "3.1", "run": "true"},
    }
    if "ssh" not in place:
        checkout.env["PATH"] += f":{Path(python).parent}"
        suites["uv"] = {"python": "3.9", "run": f"uv pip install probe; {is_39}; uv run {is_39}"}
        suites["other"] = {"python": "3.9", "run": f"{sys.executable} -m this"}
    configure(checkout, releases, suites, **place).run().exits(1 if "other" in suites else 3)

    cells = checkout.cells()
    absent, other = cells.pop("absent"), cells.pop("other", None)
    assert (absent["status"], absent["cause"]) == ("error", "python")
    assert "there is no Python 3.1 on PATH" in absent["reason"]
    if other:
        assert f"wanted Python 3.9, found {platform.python_version()}" in other["reason"]
    assert {cell["status"] for cell in cells.values()} == {"passed"}


def test_an_image_with_another_python_is_red(checkout, python_image):
    suite = {"image": python_image, "python": "3.8", "run": "python -c pass"}
    done = checkout.configure(suites={"s": suite}).run().exits(1)

    assert "python cannot choose an image's Python" in done.text
    assert checkout.cells()["s"]["reason"].startswith("wanted Python 3.8, found 3.11")


@pytest.mark.parametrize(
    ("written", "fix"),
    [
        ("packages: numpy==2.x", "write * for any last part"),
        ("packages: [numpy>=1,<2]", "put quotes around the whole requirement"),
        ("packages: numpy==1.26 scipy", "its own item"),
        ("packages: -r requirements.txt", "in a set-up step"),
        ("packages: a-1-py3-none-any.whl", "NAME @ URL"),
        ("packages: 1.26", "numpy==1.26"),
        ("packages: a @ git+https://me:word@example.test/a", "a set-up step that has secrets"),
        ("python: '>=3.10'", "such as 3.12"),
    ],
)
def test_what_is_no_version_is_refused(checkout, written, fix):
    done = checkout.configure(f"suites:\n  s:\n    run: x\n    {written}").matrixkit("list")

    assert fix in done.exits(2).err
    assert "word@" not in done.err


def test_show_installs_them_where_the_cell_would(checkout):
    checkout.write({"pyproject.toml": PROJECT})
    suites = "suites: {s: {image: x:1, python: 3.10, packages: [a==1, A==2], run: uv run t.py}}"
    shown = checkout.configure(suites).matrixkit("show", "s").exits(0).out

    assert " 3.10 " in shown
    assert ')" A==2)\nexport UV_NO_SYNC=1\n' in shown
