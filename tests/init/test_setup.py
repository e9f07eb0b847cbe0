"""The set-up that init writes: an edit to the source installs nothing, and is still tested."""

import subprocess
import sys
from pathlib import Path

import hatchling
import pytest

from matrixkit.plan.project import load_project

TEST = {"tests/test_a.py": "def test_it(): ...\n"}
HATCH = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
PROJECT = '[project]\nname = "shop"\ndependencies = ["six"]\n'


def settings(checkout, cell="tests"):
    return load_project(checkout.root / "matrixkit.yaml").cells[cell].settings


def commands(checkout, cell="tests"):
    return [command for step in settings(checkout, cell).setup for command in step.run]


def seen(checkout, cell="tests"):
    """All the source that set-up depends on. None if that is all of it."""
    inputs = [step.inputs for step in settings(checkout, cell).setup]
    return None if None in inputs else {path for each in inputs for path in each}


def test_an_edit_is_tested_with_no_install(checkout, init, tmp_path):
    about = 'version = "1.2"\nreadme = "README.md"\nscripts = {shop = "shop.cli:main"}\n'
    checkout.write(
        {
            "pyproject.toml": f'{HATCH}[project]\nname = "shop"\n{about}',
            "README.md": "Shop",
            "src/shop/__init__.py": "PRICE = 1\n",
            "src/shop/cli.py": "import shop\ndef main(): raise SystemExit(shop.PRICE - 1)\n",
            "examples/a/test_ci.sh": "shop\n",
        }
    )
    init()
    # Built with this environment's hatchling, so that no index is needed.
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for path in Path(hatchling.__file__).parents[1].iterdir():
        if not path.name.startswith("pip") and path.suffix != ".dist-info":
            (borrowed / path.name).symlink_to(path)
    config = checkout.root / "matrixkit.yaml"
    offline = f"PYTHONPATH={borrowed} pip install --no-build-isolation --no-index"
    config.write_text(config.read_text().replace("pip install", offline))
    first = checkout.run().exits(0).text
    assert "set-up: " in first
    assert "warning" not in first

    checkout.write({"src/shop/__init__.py": "PRICE = 2\n", "README.md": "Dearer"})
    assert "set-up: " not in checkout.run().exits(1).text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_requirements_bring_all_that_they_name(checkout, init, end, encoding):
    checkout.write({"pins/a b.txt": "--constraint=../c.txt\n./libs/x[fast]\n", "c.txt": "-r c.txt"})
    checkout.write({"libs/x/setup.py": "", "wheels/a.whl": "", "old.txt": ""})
    lines = ["# -r old.txt", "-r \\", '  "pins/a b.txt"  # Pins', "-f wheels", "git+https://h/r"]
    (checkout.root / "requirements.txt").write_bytes(end.join(lines).encode(encoding))
    init()
    inputs = {"requirements.txt", "pins/a b.txt", "c.txt", "libs/x", "wheels"}
    assert seen(checkout, "smoke") == inputs


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"pyproject.toml": HATCH + PROJECT}, {"pyproject.toml"}),
        (
            {"pyproject.toml": HATCH + PROJECT, "requirements.txt": "-e .[a]"},
            {"pyproject.toml", "requirements.txt"},
        ),
        (
            {"setup.py": "setup(version=read(join(HERE, 'shop', 'VERSION')))", "shop/VERSION": ""},
            {"setup.py", "shop/VERSION"},
        ),
        (
            {"setup.py": "setup()", "setup.cfg": "[metadata]\nversion = attr: shop.__version__"},
            {"setup.py", "setup.cfg", "shop/__init__.py"},
        ),
        (
            {"setup.py": "from shop.b import V", "shop/b.py": "from . import c", "shop/c.py": ""},
            {"setup.py", "shop/__init__.py", "shop/b.py", "shop/c.py"},
        ),
        # Each of these builds from the source, or copies it.
        ({"setup.py": "setup(ext_modules=[a])", "csrc/a.c": ""}, {"setup.py", "shop", "csrc"}),
        ({"setup.py": "import shop.a\nsetup()", "shop/a.py": "open(X)"}, {"setup.py", "shop"}),
        ({"pyproject.toml": HATCH + PROJECT, "requirements.txt": "."}, None),
        ({"pyproject.toml": f"{HATCH}{PROJECT}[tool.hatch.build.hooks.custom]"}, None),
        ({"pyproject.toml": f"{HATCH}{PROJECT}[tool.hatch.build.force-include]"}, None),
        ({"pyproject.toml": '[build-system]\nbuild-backend = "maturin"'}, None),
    ],
)
def test_the_install_sees_what_the_build_reads(checkout, init, files, expected):
    checkout.write({"shop/__init__.py": "__version__ = '1'", "shop/a.py": "", **TEST, **files})
    init()
    assert seen(checkout) == expected


def test_dependencies_come_first_where_an_edit_builds_the_project_again(checkout, init):
    system = '[build-system]\nbuild-backend = "scikit_build_core.build"\n'
    groups = '[dependency-groups]\ntest = [{include-group = "base"}]\nbase = ["pytest"]\ndev = []'
    checkout.write({"pyproject.toml": system + PROJECT + groups, **TEST})
    assert "it has compiled extensions" in init()
    from_group, declared, project = settings(checkout).setup
    assert from_group.run[-1] == "pip install --group test"
    assert from_group.inputs == declared.inputs == ("pyproject.toml",)
    assert (project.run, project.inputs) == (("pip install -e .",), None)


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": '[project]\ndependencies = ["six>1", "idna"]'},
        {"setup.cfg": "[options]\ninstall_requires =\n  six>1\n  idna"},
        {"setup.py": "setup(ext_modules=[a], install_requires=['six>1', 'idna'])"},
    ],
)
def test_declared_dependencies_are_read_without_a_build(checkout, init, files, tmp_path):
    checkout.write({"setup.py": "setup(ext_modules=[a])", **TEST, **files})
    init()
    first = settings(checkout).setup[0]
    assert first.inputs == tuple(files)
    printing = first.run[-2].replace("python", sys.executable, 1)
    if sys.version_info >= (3, 11):
        printing = printing.replace("tomli", "tomllib")
    subprocess.run(["bash", "-c", printing], cwd=checkout.root, env={"HOME": tmp_path}, check=True)
    assert (tmp_path / "declared.txt").read_text().split() == ["six>1", "idna"]


def test_a_uv_workspace_is_synced_from_its_lock(checkout, init):
    sources = ('editable = "."', 'editable = "libs/till"', 'directory = "vendor/x"')
    checkout.write(
        {
            "pyproject.toml": f'{HATCH}{PROJECT}[dependency-groups]\ntest = ["pytest"]',
            "uv.lock": "".join(f"[[package]]\nsource = {{ {each} }}\n" for each in sources),
            "libs/till/pyproject.toml": HATCH + PROJECT.replace("shop", "till"),
            "libs/till/src/till/__init__.py": "",
            "vendor/x/setup.py": "",
            "shop/__init__.py": "",
            "examples/a.py": "train()",
            **TEST,
        }
    )
    assert "no findings in 2 cells" in init()
    assert seen(checkout) == {"pyproject.toml", "uv.lock", "libs/till/pyproject.toml", "vendor/x"}
    assert "uv sync --locked --group test" in commands(checkout)
    assert "touch shop/__init__.py libs/till/src/till/__init__.py" in commands(checkout)
    for cell in ("tests", "examples/a"):
        assert settings(checkout, cell).run[0].startswith("uv run --no-sync python")


@pytest.mark.parametrize("group", ["dev-dependencies", "group.dev.dependencies"])
def test_poetrys_lock_gives_the_versions(checkout, init, group):
    poetry = '[tool.poetry]\nname = "shop"\npackage-mode = false\n'
    needs = f'[tool.poetry.{group}]\npytest = "*"\ntill = {{path = "libs/till"}}\n'
    checkout.write({"pyproject.toml": poetry + needs, "poetry.lock": "", **TEST})
    checkout.write({"libs/till/setup.py": "", "shop/__init__.py": ""})
    init()
    assert seen(checkout) == {"pyproject.toml", "poetry.lock", "libs/till"}
    _, export, install = commands(checkout)
    assert "poetry export --without-hashes --with dev" in export
    assert install == "pip install -r ~/locked.txt"


def test_an_extra_that_examples_import_is_pointed_out(checkout, init):
    extras = '[project.optional-dependencies]\nplots = ["Pillow>=9"]\nfast = ["numba"]\n'
    checkout.write({"pyproject.toml": HATCH + PROJECT + extras, "shop/__init__.py": ""})
    checkout.write({"examples/a.py": "import six, PIL.Image\nPIL.Image.new()\n"})
    said = init()
    assert "imports pil: to run it, add the extra plots" in said
    assert "fast" not in said


def test_a_broken_pyproject_is_named(checkout, init):
    checkout.write({"pyproject.toml": "[project\n"})
    assert "pyproject.toml is not valid TOML" in init(status=2)
    assert not (checkout.root / "matrixkit.yaml").exists()
