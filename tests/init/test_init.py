import ast

import pytest
from support.linting import findings

from matrixkit.plan.project import load_project

LAUNCH = "set -e\ntorchrun --nproc_per_node 4 train.py\n"
CODE = "import torch\n"


def workflow(container, runner="ubuntu-latest"):
    lint = "  lint:\n    container: python:3.12\n"
    job = f"  a:\n    container: {container}\n    runs-on: {runner}\n    steps: [{{run: pytest}}]\n"
    return {".github/workflows/ci.yml": f"on: push\njobs:\n{lint}{job}"}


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
            "colossal/__init__.py": "",
            "colossal/legacy/moe/test_ci.sh": LAUNCH,
            "colossal/legacy/nn/layer.py": CODE,
            "docker/Dockerfile": "FROM cuda:12\n",
            ".github/workflows/broken.yml": "a: [",
            **workflow("{image: 'me/torch:2.1', options: --gpus all}"),
        }
    )
    said = init()
    assert "2 folders under examples/ with no test (language/fp8, language/opt)" in said
    assert "# no findings in 2 cells" in said
    assert "-s 'examples(examples/*)'" in said
    assert "run 'examples/*' --runtime host" in said
    assert list(cells(checkout)) == ["examples/language/gpt", "examples/language/gpt/titans"]
    first, on_host, last = cells(checkout)["examples/language/gpt"].variants
    assert (first.image, first.accelerator, first.devices) == ("me/torch:2.1", "gpu", 4)
    assert (on_host.in_container, on_host.accelerator, last.accelerator) == (False, "gpu", None)
    assert [step.inputs for step in first.setup] == [
        ("requirements/requirements.txt", "requirements/base-pins.txt"),
        ("setup.py",),
    ]
    assert "--runtime docker" in said
    assert "found a workflow that was not read: .github/workflows/broken.yml:" in said


@pytest.mark.parametrize(
    ("container", "runner", "expected"),
    [
        ("quay.io/ascend/cann:8.1-910b", "[self-hosted, gpu]", []),
        ("rocm/pytorch:6.4", "amd-gpu", []),
        ("{image: 'me/ci:1', options: --device=/dev/kfd}", "gpu", []),
        ("me/ci:1", "[self-hosted, npu]", []),
        ("me/jax-tpu:1", "gpu-pool", ["tpu"]),
        ("me/torch:2.1-cpu", "gpu-pool", [None]),
        ("me/input-output:1", "linux-amd64", [None]),
        ("me/ci:1", "[self-hosted, gpu]", ["gpu"]),
        ("nvcr.io/nvidia/pytorch:25.01-py3", "big", ["gpu"]),
    ],
)
def test_an_image_gets_only_its_own_accelerator(checkout, init, container, runner, expected):
    checkout.write({"examples/a/test_ci.sh": LAUNCH, **workflow(container, runner)})
    checkout.write({"Dockerfile": "FROM rocm/dev-ubuntu-22.04:6.4\n"})
    said = init()
    variants = cells(checkout)["examples/a"].variants
    assert [each.accelerator for each in variants if each.image] == expected
    assert ("not for NVIDIA GPUs or TPUs" in said) == (not expected)
    assert "--runtime docker" not in said


def test_a_script_that_could_hide_a_failure_gets_e_or_else_a_skip(checkout, init):
    lax = "python a.py\npython b.py\n"
    checkout.write({"examples/a/test_ci.sh": lax, "examples/b/test_ci.sh": "bash sub/x.sh\n"})
    checkout.write({"examples/b/sub/x.sh": lax})
    checkout.write({f"examples/{d}/{name}.py": CODE for d in "ab" for name in "ab"})
    checkout.write({"examples/c/test_ci.sh": "echo later", "examples/c/d/test_ci.sh": "pytest"})
    said = init()
    found = cells(checkout)
    assert list(found) == ["examples/a", "examples/b", "examples/c/d"]
    assert found["examples/a"].settings.run == ("bash -e test_ci.sh",)
    assert "examples/b/sub/x.sh:1" in found["examples/b"].settings.skip
    assert "remove the skip of examples/b" in said
    assert "no findings in 3 cells" in said


def test_python_files_that_test_nothing_are_no_cells(checkout, init):
    checkout.write(
        {
            "examples/table.py": "from lib.table import Table\nTable().show()\n",
            "examples/train.py": "from nets import layers\nlayers.fit()\n",
            "examples/nets/layers.py": "fit = make()\n",
            "examples/model.py": "class Model: ...\n",
            "examples/todo.py": "print('later')\n",
            "examples/convert.py": "p = parser()\np.add_argument('--to', required=True)\n",
            "lib/__init__.py": "",
        }
    )
    assert "examples/convert.py needs --to" in init()
    found = cells(checkout)
    assert list(found) == ["examples/convert", "examples/table", "examples/train"]
    assert [bool(cell.settings.skip) for cell in found.values()] == [True, False, False]
    assert found["examples/train"].settings.env == {"PYTHONPATH": "."}


def test_folders_with_their_own_requirements_run_as_the_repositorys_runner_does(checkout, init):
    names = ("digits", "images", "text/words", "docs")
    checkout.write({f"{name}/requirements.txt": "torch\n" for name in names})
    checkout.write({f"{name}/main.py": "train()\n" for name in names})
    runner = (
        "function digits() {\n  uv run main.py --epochs 1 $CUDA || fail digits\n}\n"
        "images() {\n  curl -O cat.jpg\n  python main.py cat.jpg\n}\n"
    )
    checkout.write({"run_all.sh": runner})
    said = init()
    digits, images, words = (cell.settings for cell in cells(checkout).values())
    assert (digits.run, digits.workdir) == (("python main.py --epochs 1",), "digits")
    assert "run_all.sh prepares images first" in images.skip
    assert words.run == ("python main.py",)
    assert [step.inputs for step in words.setup] == [("text/words/requirements.txt",)]
    assert "make a short run to text/words" in said


def test_loose_scripts_are_cells_and_their_helpers_are_not(checkout, init):
    checkout.write(
        {
            "examples/sft/run_gemma.sh": "source examples/sft/flags.sh\npython -m sft\n",
            "examples/sft/flags.sh": "X=1\n",
            "examples/rl/gsm8k/run_qwen2.5.sh": "python -m rl\n",
            "examples/install_deps.sh": "pip install a\n",
            "pyproject.toml": "tool.setuptools = {}\nproject.optional-dependencies.Test = []",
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
        ("pip install -e '.[Test]'",),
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
    start, end = mine.split(b"if __name__")
    assert after.startswith(start)
    assert after.endswith(end + b"\r\n")
    assert after.count(b"\n") == after.count(b"\r\n")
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
    ],
)
def test_a_noxfile_that_the_call_would_break_is_left_alone(checkout, init, text, why):
    checkout.write({"noxfile.py": text})
    said = init()
    assert why in said
    assert " run smoke " in said
    assert (checkout.root / "noxfile.py").read_text() == text


def test_where_nox_lacks_matrixkit_only_the_cells_fail(checkout, init):
    script = '# /// script\n# dependencies = ["nox"]\n# ///\n'
    lint = "import nox\n@nox.session(python=False, tags=['examples'])\ndef lint(session): ...\n"
    checkout.write({"noxfile.py": script + lint})
    assert "among its script dependencies" in init()
    # An unrelated project has that name on the package index.
    checkout.write({"other/matrixkit.py": ""})
    checkout.env["PYTHONPATH"] = str(checkout.root / "other")

    for words in (("--", "examples"), ("-t", "examples")):
        assert "lint was successful" in checkout.nox(*words).exits(0).text
    for name in ("examples", "examples(a/*)"):
        said = checkout.nox("-s", "lint", name).exits(1).text
        assert "pipx inject nox" in said
        assert "lint was successful" in said


def test_a_broken_config_is_kept_and_named(checkout, init):
    checkout.write({"matrixkit.yaml": "suits: {}\n"})
    assert "unknown key 'suits'" in init(status=2)
    assert [path.name for path in checkout.root.iterdir()] == ["matrixkit.yaml"]
    assert "there is no folder" in init("--config", "absent/a.yaml", status=2)


def test_an_example_without_a_script_is_named_where_depths_differ(checkout):
    checkout.write({f"examples/{name}/test_ci.sh": "python x.py" for name in ("a", "nlp/d")})
    checkout.write({"examples/c/x.py": "", "examples/c/sub/y.py": "", "examples/a/sub/z.py": ""})

    assert "no test_ci.sh in examples/c: add one" in checkout.matrixkit("init").exits(0).text


@pytest.mark.parametrize(
    ("copied", "context"), [("entry.sh", "docker"), ("examples/a", "."), (".", "."), ("x", None)]
)
def test_a_dockerfile_gets_the_context_that_it_copies_from(checkout, init, copied, context):
    checkout.write({"examples/a/test_ci.sh": LAUNCH, "docker/entry.sh": ""})
    checkout.write({"docker/Dockerfile": f"FROM base:1\nCOPY {copied} /to\n"})
    assert ("--runtime docker" in init()) == bool(context)
    if context:
        project = load_project(checkout.root / "matrixkit.yaml")
        cell = project.planner.cell("examples/a", project.last_layers([], "docker"))
        build = cell.settings.image_build
        assert (build.dir, build.dockerfile) == (context, "docker/Dockerfile")


def test_a_folder_may_have_brackets_in_its_name(checkout):
    script = {"main.py": "import torch\nprint(torch.ones(1))\n", "requirements.txt": "torch\n"}
    names = ("a[1]", "b")
    checkout.write({f"examples/{n}/{file}": text for n in names for file, text in script.items()})
    checkout.matrixkit("init").exits(0)
    assert any("a[1]" in each for each in checkout.ids())
