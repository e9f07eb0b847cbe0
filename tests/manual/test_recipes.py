"""Each recipe, loaded in a tree of its project's shape."""

import re
import shutil

from support import manual
from support.linting import findings

from matrixkit.check.findings import Rule
from matrixkit.check.review import review
from matrixkit.ci.files import workflow_files
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import Criteria, select
from matrixkit.source.differences import changed_since

RECIPES = manual.ROOT / "recipes"
LAUNCH = 'set -e\npython -m train "$@"\n'
COLOSSAL_IDLE = {
    None: "community/fp8 language/commons tutorial/fastfold",
    "": "community/roberta inference/benchmark_ops language/deepseek language/llama "
    "language/mixtral",
    "echo later\n": "images/dreambooth inference/client inference/llama inference/stable_diffusion "
    "tutorial/auto_parallel tutorial/hybrid_parallel tutorial/large_batch_optimizer tutorial/opt "
    "tutorial/sequence_parallel",
    "pip install colossalai\n": "images/resnet language/grok-1",
}
COLOSSAL_REAL = (
    "images/diffusion images/vit language/bert language/gpt language/opt language/palm "
    "tutorial/new_api"
)
COLOSSAL_NESTED = "language/gpt/titans tutorial/new_api/cifar_resnet tutorial/new_api/cifar_vit"


def loaded(checkout, name, files):
    shutil.copy(RECIPES / f"{name}.yaml", checkout.write(files).root / "matrixkit.yaml")
    checkout.commit()
    project = load_project(checkout.root / "matrixkit.yaml")
    return project, "\n".join(file.wanted for file in workflow_files(project))


def running(project):
    return [cell.id for cell in project.cells.values() if not cell.never_starts]


def selected_by(checkout, project, path):
    checkout.write({path: "changed\n"})
    project = load_project(project.root / "matrixkit.yaml")
    chosen = select(project, Criteria(changed=changed_since(project.source, "HEAD")))
    checkout.commit()
    return [cell.id for cell in chosen.cells]


def test_colossalai(checkout):
    files = dict.fromkeys(("setup.py", "version.txt", "README.md", "requirements/a.txt"), "x")
    files |= dict.fromkeys(("colossalai/__init__.py", "extensions/__init__.py"), "x")
    for text, names in {**COLOSSAL_IDLE, LAUNCH: f"{COLOSSAL_REAL} {COLOSSAL_NESTED}"}.items():
        file = "README.md" if text is None else "test_ci.sh"
        files |= {f"examples/{name}/{file}": text or "" for name in names.split()}
    project, workflows = loaded(checkout, "colossalai", files)
    assert sum(cell.suite == "examples" for cell in project.cells.values()) == 26
    assert running(project) == [
        *(f"examples/{name}" for name in COLOSSAL_REAL.split()),
        *(f"nested/{name}" for name in COLOSSAL_NESTED.split()),
    ]
    assert all(cell.settings.skip for cell in project.cells.values() if cell.never_starts)
    vit = project.cells["examples/images/vit"].settings
    assert (vit.run, vit.workdir) == (("bash test_ci.sh",), "examples/images/vit")
    assert (vit.devices, vit.timeout, vit.env) == (4, 600, {"NCCL_SHM_DISABLE": "1"})
    assert vit.setup[0].env["BUILD_EXT"] == "1"
    assert not findings(project)
    assert "0 16 * * 6" in workflows
    assert "LARK_WEBHOOK_URL" in workflows
    assert selected_by(checkout, project, "examples/images/vit/a.py") == ["examples/images/vit"]
    assert selected_by(checkout, project, "colossalai/a.py") == list(project.cells)


def test_tunix(checkout):
    files = {f"examples/sft/mtnt/run_{n}.sh": LAUNCH for n in range(5)}
    files |= {f"examples/rl/grpo/gsm8k/run_{n}.sh": LAUNCH for n in range(9)}
    files |= {
        "examples/rl/grpo/gsm8k/run_qwen2.5.sh": "python -m train\n",
        "examples/rl/grpo/gsm8k/verl_compatible/run.sh": LAUNCH,
        "examples/deepscaler/math_eval_nb.py": "import jax\njax.devices()\n",
        "scripts/grpo_demo_llama3_qwen2.py": "import sys\nassert sys.argv\n",
    }
    project, workflows = loaded(checkout, "tunix", files)
    suites = [name.split("/")[0] for name in running(project)]
    assert suites == ["math-eval", *["grpo"] * 8, *["sft"] * 5, *["rl"] * 10]
    assert len(project.cells) == 28
    assert "grpo/vllm-server/colocated" not in project.cells
    assert project.cells["grpo/vllm-server/3-way"].settings.args[1:] == (
        *("--num-batches=20", "--rollout-engine=vllm", "--rollout-server-mode=True"),
        "--cluster-setup=disaggregated-3-way",
    )
    rl = project.cells["rl/run_qwen2.5"].settings
    assert rl.args == ("--rl_training_config.max_steps", "5")
    assert (rl.privileged, rl.devices, rl.secrets) == (True, 8, ("HF_TOKEN",))
    assert {each.rule for each in findings(project)} == {Rule.UNREAD_ARGS, Rule.FLOATING_IMAGE}
    assert "HF_TOKEN" in workflows


def test_axlearn(checkout):
    project, workflows = loaded(checkout, "axlearn", {})
    cells = {name: cell.settings for name, cell in project.cells.items()}
    assert {name: (c.tpu_vm.type, c.tpu_vm.reserved, len(c.ref)) for name, c in cells.items()} == {
        "train/v5p-8/head": ("v5p-8", True, len("main")),
        "train/v6e-8/head": ("v6e-8", False, len("main")),
        "train/v6e-8/pinned": ("v6e-8", False, 40),
        "unit": ("v6e-4", False, len("main")),
    }
    for each in cells.values():
        assert (each.timeout, each.tpu_vm.wait, each.accelerator) == (10800, 3600, "tpu")
        assert all((each.repo, each.owners, each.tags))
    unit = cells["unit"]
    assert (unit.privileged, unit.network, unit.infra_retries) == (True, "host", 0)
    assert unit.docker["ulimits"] == [{"name": "memlock", "soft": -1, "hard": -1}]
    assert not findings(project)
    assert "matrixkit clean" in workflows


def test_tokenizers(checkout):
    project, workflows = loaded(checkout, "tokenizers", {"CMakeLists.txt": "x"})
    chosen = {cell.id: cell.settings for cell in select(project, Criteria()).cells}
    assert {name: (each.shell, each.runner) for name, each in chosen.items()} == {
        f"{suite}/{system}": place
        for suite in ("cpp", "python")
        for system, place in (
            ("linux", ("bash", "ubuntu-latest")),
            ("windows", ("pwsh", "windows-latest")),
        )
    }
    assert {(each.timeout, each.in_container) for each in chosen.values()} == {(5400, False)}
    assert project.cells["hold"].settings.setup == chosen["python/windows"].setup
    # PowerShell is not read, which `findings` would object to.
    assert not review(project, project.cells, "2030-01-01").findings
    assert "submodules: recursive" in workflows


def test_flagtree(checkout):
    files = dict.fromkeys(("python/requirements.txt", "third_party/rpu/a.py", "README.md"), "x")
    project, workflows = loaded(checkout, "flagtree", files | {"third_party/other/a.py": "x"})
    smoke = project.cells["smoke"].settings
    assert (smoke.ssh.host, smoke.infra_retries, smoke.retries) == ("rpuboard", 6, 0)
    assert re.search(smoke.forbid[0], "= 1 skipped in 0.01s =")
    assert project.config.accelerators[smoke.accelerator].files == ("/dev/rpu",)
    # PowerShell is not read, so its cells are not checked in full.
    assert not review(project, project.cells, "2030-01-01").findings
    assert "clear-cache" in workflows
    assert "cancel-in-progress: true" not in workflows
    for path in ("python/requirements.txt", "lib/a.cpp", "third_party/rpu/a.py"):
        assert selected_by(checkout, project, path) == ["unit", "smoke"], path
    for path in ("README.md", "third_party/rpu/README.md", "third_party/other/a.py"):
        assert selected_by(checkout, project, path) == [], path
