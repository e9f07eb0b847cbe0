import ast

import pytest
from support.linting import findings

from matrixkit.cli.main import main
from matrixkit.plan.project import load_project

LAUNCH = "set -e\ntorchrun --nproc_per_node 4 train.py\n"
CODE = "import torch\n"


def workflow(container):
    lint = "  lint:\n    container: python:3.12\n"
    return {
        ".github/workflows/ci.yml": f"on: push\njobs:\n{lint}  a:\n    container: {container}\n"
    }


@pytest.fixture
def init(checkout, monkeypatch, capsys):
    """Runs it in this process, and gives what it printed."""

    def run(*words, status=0, folder="."):
        monkeypatch.chdir(checkout.root / folder)
        assert main(["init", *words]) == status
        return "".join(capsys.readouterr())

    return run


def cells(checkout):
    return load_project(checkout.root / "matrixkit.yaml").cells


def test_folders_with_a_ci_script_run_in_the_image_of_the_workflows(checkout, init):
    checkout.write(
        {
            "examples/language/gpt/test_ci.sh": LAUNCH,
            "examples/language/gpt/train.py": CODE,
            "examples/language/gpt/titans/test_ci.sh": LAUNCH,
            "examples/language/opt/test_ci.sh": "echo skipped\n",
            "examples/language/fp8/train.py": CODE,
            "examples/language/assets [1]/logo.png": "",
            "requirements/requirements.txt": "-r base-pins.txt\n",
            "requirements/base-pins.txt": "torch\n",
            "setup.py": "setup()\n",
            "docker/Dockerfile": "FROM cuda:12\n",
            ".github/workflows/broken.yml": "a: [",
            **workflow("{image: 'me/torch:2.1', options: --gpus all}"),
        }
    )
    said = init()
    assert "found 2 folders with test_ci.sh under examples/, and 1 without" in said
    assert "# 3 findings in 2 of 3 cells" in said
    assert "-s 'examples(examples/*)'" in said
    assert list(cells(checkout)) == [f"examples/language/{n}" for n in ("fp8", "gpt", "opt")]
    first, on_host, last = cells(checkout)["examples/language/gpt"].variants
    assert (first.image, first.accelerator, first.devices) == ("me/torch:2.1", "gpu", 4)
    assert (on_host.in_container, on_host.accelerator, last.accelerator) == (False, "gpu", None)
    assert [step.inputs for step in first.setup] == [
        ("requirements/requirements.txt", "requirements/base-pins.txt"),
        None,
    ]
    assert "--runtime docker" in said
    assert "found a workflow that was not read: .github/workflows/broken.yml:" in said


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_requirements_are_read_with_any_line_ending(checkout, init, end):
    checkout.write({"base.txt": "numpy"})
    (checkout.root / "requirements.txt").write_bytes(f"\ufeff# Pins{end}-r base.txt{end}".encode())
    init()
    assert cells(checkout)["smoke"].settings.setup[0].inputs == ("requirements.txt", "base.txt")


def test_requirements_in_utf_16_are_installed_with_the_whole_source(checkout, init):
    (checkout.root / "requirements.txt").write_text("-e .\n", encoding="utf-16")
    assert "requirements.txt, which is not UTF-8 text" in init()
    (step,) = cells(checkout)["smoke"].settings.setup
    assert (step.run, step.inputs) == (("pip install -r requirements.txt",), None)


def test_loose_scripts_are_cells_and_their_helpers_are_not(checkout, init):
    checkout.write(
        {
            "examples/sft/run_gemma.sh": "source examples/sft/flags.sh\npython -m sft\n",
            "examples/sft/flags.sh": "X=1\n",
            "examples/rl/gsm8k/run_qwen2.5.sh": "python -m rl\n",
            "examples/install_deps.sh": "pip install a\n",
            "pyproject.toml": "[project]\n[project.optional-dependencies]\nprod = []\ntest = []\n",
            "tests/rl_test.py": "def test_it(): ...\n",
            **workflow("vllm/vllm-tpu:nightly"),
        }
    )
    init()
    found = cells(checkout)
    assert list(found) == ["examples/rl/gsm8k/run_qwen2.5", "examples/sft/run_gemma", "tests"]
    settings = found["tests"].settings
    assert (settings.accelerator, settings.devices) == ("tpu", "all")
    assert [step.run for step in settings.setup] == [
        ("pip install -e '.[test]'",),
        ("pip install pytest",),
    ]


@pytest.mark.parametrize(
    ("files", "ids"),
    [
        (["examples/a.py", "examples/torch.py", "examples/__init__.py"], ["examples/a"]),
        (["examples/a/run.sh", "examples/b/c/run.sh"], ["examples/a", "examples/b/c"]),
        (["apps: #1/é x/test_ci.sh"], ["apps: #1/é x"]),
        (["ci/test.sh", "examples/a.ipynb"], ["tests"]),
    ],
)
def test_other_shapes(checkout, init, files, ids):
    checkout.write({name: CODE if name.endswith(".py") else "pytest\n" for name in files})
    init()
    assert list(cells(checkout)) == ids
    assert findings(load_project(checkout.root / "matrixkit.yaml")) == ()


def test_an_empty_folder_gets_a_config_that_runs(checkout, init):
    assert "no findings in 1 cell" in init()
    assert "1 passed" in checkout.nox("-s", "examples(smoke)").exits(0).text


def test_nothing_is_overwritten_even_from_a_subfolder(checkout, init):
    checkout.write({"matrixkit.yml": "suites: {mine: {run: pytest}}\n", "src/a.py": ""}).commit()
    assert "kept ../matrixkit.yml" in init(folder="src")
    checkout.commit()
    assert "already registers" in init()
    assert checkout.git("status", "--porcelain") == ""
    assert checkout.git("ls-files").split() == ["matrixkit.yml", "noxfile.py", "src/a.py"]


def test_a_noxfile_keeps_every_line_and_its_own_sessions(checkout, init):
    mine = (
        b'"""Caf\xc3\xa9."""\r\nfrom __future__ import annotations\r\nimport nox\r\n'
        b"@nox.session(python=False)\r\ndef lint(session): ...\r\n"
        b'if __name__ == "__main__":\r\n    nox.main()'
    )
    noxfile = checkout.root / "noxfile.py"
    noxfile.write_bytes(mine)
    noxfile.chmod(0o755)
    init("--config", "ml.yaml")
    after = noxfile.read_bytes()
    assert [line for line in after.split(b"\r\n") if line and b"matrixkit" not in line] == (
        mine.split(b"\r\n")
    )
    assert isinstance(ast.parse(after).body[-1], ast.If)
    assert noxfile.stat().st_mode & 0o777 == 0o755
    listed = checkout.nox("-l").exits(0).out
    assert "lint" in listed
    assert "examples(smoke)" in listed


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("import nox\n@nox.session\ndef examples(session): ...\n", "a session named examples"),
        ("def (:\n", "not valid Python"),
        ('# /// script\n# dependencies = ["nox"]\n# ///\n', "script dependencies"),
    ],
)
def test_a_noxfile_that_the_call_would_break_is_left_alone(checkout, init, text, why):
    checkout.write({"noxfile.py": text})
    said = init()
    assert why in said
    assert " run smoke " in said
    assert (checkout.root / "noxfile.py").read_text() == text


def test_a_broken_config_is_kept_and_named(checkout, init):
    checkout.write({"matrixkit.yaml": "suits: {}\n"})
    assert "unknown key 'suits'" in init(status=2)
    assert [path.name for path in checkout.root.iterdir()] == ["matrixkit.yaml"]
    assert "there is no folder" in init("--config", "absent/a.yaml", status=2)


def test_an_example_without_a_script_is_named_where_depths_differ(checkout):
    checkout.write({f"examples/{name}/test_ci.sh": "python x.py" for name in ("a", "nlp/d")})
    checkout.write({"examples/c/x.py": "", "examples/c/sub/y.py": "", "examples/a/sub/z.py": ""})

    assert "no test_ci.sh in examples/c: not run" in checkout.matrixkit("init").exits(0).text
