"""A cell that would import the project from anywhere but its own source gets a warning."""

from contextlib import suppress

import pytest
from docker.errors import APIError
from support import images
from support.installers import package_project, with_uv, write_wheel
from support.places import OVER_SSH

from matrixkit.model.settings import ScriptStep, Service, Settings
from matrixkit.model.text import digest
from matrixkit.run.import_check import project_packages
from matrixkit.run.python_starts import python_starts
from matrixkit.source.frozen import freeze
from matrixkit.source.index import SourceIndex
from matrixkit.source.listing import Listing

RELEASE = {"kit/__init__.py": 'WHO = "release"\n', "kit/core.py": ""}
PIP = "pip install -q --no-index --no-compile"
EXAMPLE = "python examples/a.py"


@pytest.fixture
def python_place(place, request):
    return (
        {**place, "image": request.getfixturevalue("python_image")} if "image" in place else place
    )


def write_project(checkout, top):
    checkout.write(package_project("ml-toolkit", "kit", top))
    checkout.write(
        {"examples/a.py": "import kit; print(kit.WHO)", "b.py": "import kit; print(kit.WHO)"}
    )
    write_wheel(checkout.root / "wheels", "ml-toolkit", "1.0", RELEASE)
    write_wheel(checkout.root / "wheels", "plugin", "1.0", {"plugin.py": ""}, ["ml-toolkit"])


def imported_and_warned(checkout):
    return {
        name: (cell["output"].split()[-1], any("import kit" in each for each in cell["warnings"]))
        for name, cell in checkout.cells().items()
    }


@pytest.mark.parametrize("place", ["host", "container", OVER_SSH[0]], indirect=True)
def test_a_release_that_a_dependency_brings(checkout, python_place):
    write_project(checkout, ".")
    runs = {
        "subfolder": EXAMPLE,
        "changed-folder": "cd examples && python -c 'import kit; print(kit.WHO)'",
        "in-a-script": "bash run.sh",
        "at-the-root": "python b.py",
        "module": "python -m examples.a",
        "inline-path": f"PYTHONPATH=$PWD {EXAMPLE}",
    }
    suites = {name: {"run": run} for name, run in runs.items()}
    suites["env-path"] = {"run": EXAMPLE, "env": {"PYTHONPATH": "."}}
    checkout.write({"run.sh": EXAMPLE})
    checkout.configure(defaults={**python_place, "setup": f"{PIP} -f wheels plugin"}, suites=suites)
    done = checkout.run().exits(0)

    assert imported_and_warned(checkout) == {
        **dict.fromkeys(("subfolder", "changed-folder", "in-a-script"), ("release", True)),
        **dict.fromkeys(("at-the-root", "module", "inline-path", "env-path"), ("source", False)),
    }
    assert "ml_toolkit 1.0 at /" in done.text
    assert "kit/__init__.py differs" in done.text


def test_ways_to_install_a_src_layout(checkout, python_place):
    write_project(checkout, "src")
    checkout.write({"src/kit/extra.py": ""})
    some = ["pyproject.toml", "backend.py", "src/kit/__init__.py", "src/kit/core.py"]
    uv_pip = "uv pip install -q --offline"
    suites = {
        "plain": {"setup": f"{PIP} ."},
        "editable": {"setup": f"{PIP} -e ."},
        "wheel": {"setup": f"uv build -q --offline --wheel -o ~/w; {uv_pip} -f ~/w ml-toolkit"},
        "uv-sync": {
            "setup": [f"{uv_pip} wheels/ml*", "uv sync -q --offline"],
            "run": f"uv run -q --offline {EXAMPLE}",
        },
        "uv-sync-unused": {"setup": [f"{uv_pip} wheels/ml*", "uv sync -q --offline"]},
        "some-inputs": {"setup": {"run": f"{uv_pip} .", "inputs": some}},
        "by-the-cell": {"run": f"{uv_pip} wheels/ml*; python b.py"},
    }
    expected = {
        **dict.fromkeys(("plain", "editable", "wheel", "uv-sync"), ("source", False)),
        **dict.fromkeys(("uv-sync-unused", "by-the-cell"), ("release", True)),
        "some-inputs": ("source", True),
    }
    # Each snapshot of an image takes a while, and the check is the same in both places.
    chosen = ["uv-sync", "uv-sync-unused", "by-the-cell"] if "image" in python_place else [*suites]
    defaults = {**with_uv(checkout, python_place), "run": EXAMPLE}
    checkout.configure(defaults=defaults, suites=suites).run(*chosen).exits(0)

    assert imported_and_warned(checkout) == {name: expected[name] for name in chosen}


def test_an_image_with_its_own_editable_copy(checkout, engine, python_image):
    write_project(checkout, ".")
    old = package_project("ml-toolkit", "kit") | {"./kit/__init__.py": 'WHO = "image"'}
    checkout.write({f"image/old/{name}": text for name, text in old.items()})
    dockerfile = f"FROM {python_image}\nCOPY old /opt/old\nRUN {PIP} -e /opt/old\n"
    checkout.write({"image/Dockerfile": dockerfile + 'ENTRYPOINT ["env"]\n'})
    suites = {"as-it-is": {}, "installed-over": {"setup": f"{PIP} -e ."}}
    suites["entered"] = {"entrypoint": True, "workspace": "/elsewhere"}
    checkout.configure(defaults={"build": "image", "run": EXAMPLE}, suites=suites)
    try:
        assert "from /opt/old/kit," in checkout.run().exits(0).text
    finally:
        images.remove_snapshots_under(checkout.root.parent)
        with suppress(APIError):
            engine.api.remove_image(f"matrixkit-build:{digest(str(checkout.root), 'image')}")

    assert imported_and_warned(checkout) == {
        **dict.fromkeys(("as-it-is", "entered"), ("image", True)),
        "installed-over": ("source", False),
    }


def test_a_folder_that_only_shares_a_library_s_name(checkout):
    checkout.write({"pip/__init__.py": "", "pip/coco.py": "", "examples/a.py": "import pip"})
    checkout.configure(suites={"s": {"host": True, "run": EXAMPLE}}).run().exits(0)
    assert checkout.cells()["s"]["warnings"] == []


def source_of(checkout, files):
    checkout.write(files)
    return SourceIndex(freeze(Listing(checkout.root, tuple(files))))


def test_the_packages_of_a_source(checkout):
    empty = (
        *("flat/__init__.py", "flat/sub/__init__.py", "src/lone.py", "src/google/ours/__init__.py"),
        *("python/bound/__init__.py", "code/my_tool/__init__.py", "single.py", "evaluate.py"),
        *("libs/core/pyproject.toml", "libs/core/inner/__init__.py", "libs/core/flat/__init__.py"),
        *("tests/__init__.py", "third_party/x/setup.py", "third_party/x/theirs/__init__.py"),
    )
    setup = 'setup(name="My-Tool", py_modules=["single"])'
    source = source_of(checkout, {**dict.fromkeys(empty, ""), "setup.py": setup})

    assert {each.name: each.path for each in project_packages(source)} == {
        "flat": "flat",
        "lone": "src/lone.py",
        "google.ours": "src/google/ours",
        "bound": "python/bound",
        "my_tool": "code/my_tool",
        "single": "single.py",
        "inner": "libs/core/inner",
    }


@pytest.mark.parametrize(
    ("run", "folders"),
    [
        ("true; echo 'a;b' | tee log 2>&1", []),
        ("pip install . && python -u a/b.py --x", [("a",)]),
        ("export PYTHONPATH=src:$PYTHONPATH\npytest", [("src",)]),
        ("python -m torch.distributed.run a/b.py", [(".",), ("a",)]),
        ("python -m pytest a/test_b.py", [(".",)]),
        ("python launcher.py", [(".",), ()]),
        ("(cd a; true); python b.py", [()]),
        ("python -I b.py", [()]),
        ("echo `python a/b.py`", [()]),
        ("echo 'unclosed", [()]),
    ],
)
def test_what_comes_first_on_python_s_path(checkout, run, folders):
    source = source_of(checkout, {"launcher.py": "import subprocess"})
    starts = python_starts(Settings(run=(run,)), source)
    assert [start.folders for start in starts if not start.python] == folders


def test_each_step_and_service_starts_python_from_the_workdir(checkout):
    steps = (ScriptStep(name="1", run=("cd a",)), ScriptStep(name="2", run=("python b/c.py",)))
    settings = Settings(steps=steps, services={"api": Service(run=("python d/e.py",))})
    starts = python_starts(settings, source_of(checkout, {}))
    assert [start.folders for start in starts] == [("b",), ("d",)]
