"""`--changed` selects a cell that uses another cell's files."""

import pytest

from matrixkit.plan.project import load_project
from matrixkit.plan.selection import Criteria, select
from matrixkit.source.differences import changed_since

EXAMPLES = {"discover": {"root": "examples", "dirs": "*", "script": "ci.sh"}}
FILES = {
    "examples/a/ci.sh": "python train.py\n",
    "examples/a/train.py": "print(2 * 3)\n",
    "examples/a/sub/ci.sh": "true\n",
    "examples/b/ci.sh": "cd ../..; echo examples; pip install -e .\n",
    "examples/b/README.md": "Like examples/a/train.py.\n",
    "examples/b/data.py": 'URL = "https://example.invalid/examples/a"\n# See ../a/train.py.\n',
    "tests/test_core.py": 'import os\nKINDS = ["examples", f"{a}/{b}"]\n',
    "tests_of_examples/test_all.py": 'SCRIPTS = (ROOT / "examples").glob("*/*.py")\n',
    "ci/nested.sh": 'bash "$(dirname "$0")/inner.sh"\n',
    "ci/inner.sh": 'bash "$ROOT"/examples/a/ci.sh\n',
}


def affected(checkout):
    project = load_project(checkout.root / "matrixkit.yaml")
    criteria = Criteria(changed=changed_since(project.source, "main"))
    return [cell.id for cell in select(project, criteria).cells]


def after_an_edit(checkout, suite, files=None):
    suites = {"ex": EXAMPLES, "user": {"run": "true", **suite}}
    checkout.configure(suites=suites).write({**FILES, **(files or {})}).commit()
    checkout.write({"examples/a/train.py": "print(7)\n"})
    return affected(checkout)


@pytest.mark.parametrize(
    "suite",
    [
        {"workdir": "examples/a"},
        {"workdir": "examples"},
        {"workdir": "examples/a", "only_if_changed": "src/"},
        {"run": "python examples/a/train.py"},
        {"run": "cd examples/a && python train.py"},
        {"run": "python ../examples/a/train.py", "workdir": "tests"},
        {"run": "python /workspace/examples/a/train.py"},
        {"run": "python -m examples.a.train"},
        {"run": "for each in examples/*/train.py; do python $each; done"},
        {"run": 'python "examples/$WHICH/train.py"'},
        {"run": "bash ci/nested.sh"},
        {"run": "pytest -q"},
        {"run": "pytest tests_of_examples"},
        {"run": "ruff check ."},
        {"run": "import examples.a.train", "shell": "python"},
        {"run": "python", "args": ["--script=examples/a/train.py"]},
        {"env": {"PYTHONPATH": "src:examples/a"}},
        {"setup": "pip install ./examples/a"},
        {"setup": {"run": "true", "inputs": "examples/a/*.py"}},
        {"preflight": "python examples/a/train.py"},
        {"mounts": "./examples/a:/data"},
        {"run": "", "steps": ["true", "python examples/a/train.py"]},
        {"run": "", "steps": ["true", "pytest -q"]},
        {"services": {"api": "python -m examples.a.train"}},
        {"services": {"api": {"run": "sleep 9", "ready": "python examples/a/train.py"}}},
        {"teardown": "python examples/a/train.py"},
        {"run": 'python "$SCRIPT"'},
        {"run": 'python "examples/$SCRIPT"', "only_if_changed": "src/"},
        {"run": 'python "$ROOT/examples/a/$SCRIPT"', "only_if_changed": "src/"},
        {"run": 'python "../$SCRIPT"', "workdir": "examples/b", "only_if_changed": "src/"},
        {"run": 'python "${SCRIPT:-examples/a/train.py}"', "only_if_changed": "src/"},
        {"run": "pytest $(ls ${WHERE:-${ROOT}/examples}/a)", "only_if_changed": "src/"},
        {"setup": "pytest $(dirname $(find examples -name x))", "only_if_changed": "src/"},
    ],
)
def test_a_cell_that_names_anothers_file_is_selected(checkout, suite):
    assert after_an_edit(checkout, suite) == ["ex/a", "user"]


@pytest.mark.parametrize(
    "suite",
    [
        {},
        {"workdir": "examples/b"},
        {"run": "pytest tests", "setup": "pip install -e .", "env": {"PYTHONPATH": "."}},
        {"run": "bash examples/$WHICH/ci.sh", "env": {"WHICH": "b"}},
        {"run": "pytest", "only_if_changed": "src/"},
        {"run": "", "steps": ["pytest"], "args": "tests"},
        {"workdir": "examples/a", "only_if_changed": "!*.py"},
        {"setup": 'cp -R ci/. "$(dirname "$installed")"', "only_if_changed": "src/"},
        {"run": 'pytest "$@" ./$X $A$B ${examples} $((2 * 3))', "only_if_changed": "src/"},
        {"run": "python examples/${WHICH:-b}/ci.sh", "only_if_changed": "src/"},
        {"env": {"PATH": "ci:$PATH"}, "only_if_changed": "src/"},
    ],
)
def test_a_cell_that_names_other_files_is_not(checkout, suite):
    assert after_an_edit(checkout, suite) == ["ex/a"]


@pytest.mark.parametrize(
    "script",
    [
        {"examples/b/ci.sh": "python ../a/train.py\n"},
        {"examples/b/ci.sh": "cd ..\npython a/train.py\n"},
        {"examples/b/x.py": "from examples.a import train\n"},
        {"examples/b/x.py": "from ..a.train import main\n"},
        {"examples/b/x.py": 'sys.path.append(os.path.join(here, "..", "a"))\n'},
        {"examples/b/x.py": 'run(ROOT / "examples" / "a")\n'},
        {"examples/b/x.yaml": "\ufeffbase: ../a/train.py\r\n"},
    ],
)
def test_an_example_that_reaches_into_another(checkout, script):
    assert after_an_edit(checkout, {}, script) == ["ex/a", "ex/b"]


def test_an_example_inside_another(checkout):
    inner = {"discover": {"root": "examples/a", "dirs": "*", "script": "ci.sh"}}

    assert after_an_edit(checkout, inner) == ["ex/a", "user/sub"]


@pytest.mark.parametrize(
    "command", [("rm", "-r", "examples/a"), ("mv", "examples/a/train.py", "examples/a/fit.py")]
)
def test_a_named_file_that_has_gone(checkout, command):
    suites = {"ex": EXAMPLES, "user": {"run": "python latest/train.py"}}
    checkout.configure(suites=suites).write(FILES)
    (checkout.root / "latest").symlink_to("examples/a")
    checkout.commit()
    checkout.git(*command)

    assert set(affected(checkout)) - {"ex/a"} == {"user"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("go.py", 'sys.path.append(".."); from a.train import x'),
        ("go.py", 'sys.path.insert(0, str(Path(__file__).parent.parent / "a"))'),
        ("go.sh", "grep -q print ../*/*.py"),
        ("go.sh", 'top=$(dirname "$PWD"); grep -q print "$top/a/train.py"'),
    ],
)
def test_an_example_that_climbs_to_its_sibling_is_selected(checkout, name, text):
    files = {"examples/c/ci.sh": f"./{name}\n", f"examples/c/{name}": text}
    assert after_an_edit(checkout, {}, files) == ["ex/a", "ex/c"]
