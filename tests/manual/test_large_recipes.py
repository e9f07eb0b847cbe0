"""The recipes of large projects, each with its generator, in a made-up tree of that shape."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml
from support import manual

from matrixkit.ci.files import workflow_files
from matrixkit.config.document import ConfigError
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import Criteria, select
from matrixkit.source.differences import changed_since

RECIPES = manual.ROOT / "recipes"


def copy_recipe(checkout, name, files):
    texts = {path: v if isinstance(v, str) else yaml.safe_dump(v) for path, v in files.items()}
    shutil.copy(RECIPES / f"{name}.yaml", checkout.write(texts).root / "matrixkit.yaml")
    for helper in RECIPES.glob(f"{name.replace('-', '_')}_*.py"):
        shutil.copy(helper, checkout.root)


def loaded(checkout):
    checkout.commit()
    project = load_project(checkout.root / "matrixkit.yaml")
    assert list(workflow_files(project))
    return {name: cell.settings for name, cell in project.cells.items()}


def skips(cells):
    return {name: settings.skip for name, settings in cells.items()}


def selected_by(checkout, path):
    checkout.write({path: "changed\n"})
    project = load_project(checkout.root / "matrixkit.yaml")
    chosen = select(project, Criteria(changed=changed_since(project.source, "HEAD")))
    checkout.commit()
    return [cell.id for cell in chosen.cells]


MEGATRON_SCRIPT = 'test -d "{assets_dir}"\nbash "${{TRAIN:-train.sh}}" {name} {n_repeat}'
MEGATRON_LOG = "echo ' [now] iteration {step:8}/       3 | lr: 1E-4 | lm loss: {loss:.6E} | x: 1 |'"


def megatron_file(model, tests, **spec):
    spec = {"name": "{test_case}_{environment}", "model": model, "nodes": 1, "gpus": 8} | spec
    products = [
        {"test_case": [name], "products": [{"environment": ["dev"]} | axes]}
        for name, axes in tests.items()
    ]
    spec = {"platforms": "dgx_h100", "script": MEGATRON_SCRIPT} | spec
    return {"spec": spec, "products": products}


def megatron_tree(checkout, logged=(9.0, 8.0, 5.0)):
    recipes = "tests/test_utils/recipes"
    gpt = {
        "small": {"environment": ["dev", "lts"], "scope": ["mr", "mr-github"], "cadence": ["pr"]},
        "resumes": {"scope": ["weekly"], "platforms": ["dgx_a100"]},
        "off": {"scope": ["mr-broken"]},
        "lost": {"scope": ["mr"], "platforms": ["dgx h100"]},
    }
    unit = {"scope": ["unit-tests"], "tag": ["latest", "legacy"]}
    buckets = dict.fromkeys(("tests/unit_tests/data/**/*.py", "tests/unit_tests/**/*.py"), unit)
    wide = {"wide": {"scope": ["nightly"], "platforms": ["dgx_gb200"]}}
    files = {
        f"{recipes}/h100/gpt.yaml": megatron_file("gpt", gpt),
        f"{recipes}/h100/unit.yaml": megatron_file("unit-tests", buckets),
        f"{recipes}/gb200/moe.yaml": megatron_file("moe", wide, nodes=2, gpus=4),
        f"{recipes}/_cleanup.yaml": megatron_file("cleanup", {"old": {"scope": ["cleanup"]}}),
        "train.sh": "\n".join(MEGATRON_LOG.format(step=n, loss=v) for n, v in enumerate(logged, 1)),
    }
    golden = json.dumps({"lm loss": {"values": {"1": 9.0, "2": 7.0, "3": 5.0}}})
    for test, kind, platform in (("small", "regular", "h100"), ("resumes", "ckpt-resume", "a100")):
        folder = f"tests/functional_tests/test_cases/gpt/{test}"
        arguments = {"--log-interval": 1, "--train-iters": 3}
        files[f"{folder}/model_config.yaml"] = {"TEST_TYPE": kind, "MODEL_ARGS": arguments}
        files[f"{folder}/golden_values_dev_dgx_{platform}.json"] = golden
    copy_recipe(checkout, "megatron", files)
    subprocess.run([sys.executable, "megatron_golden.py"], cwd=checkout.root, check=True)


def test_megatron(checkout):
    megatron_tree(checkout)
    cells = loaded(checkout)
    legacy = "no pipeline runs the legacy unit tests"
    assert skips(cells) == {
        "dgx_gb200/dev/moe/wide": None,
        "dgx_h100/dev/gpt/small": None,
        "dgx_h100/lts/gpt/small": None,
        "dgx_a100/dev/gpt/resumes": None,
        "dgx_h100/dev/gpt/off": "no pipeline runs the scope mr-broken",
        "dgx h100/dev/gpt/lost": "no pipeline has the platform 'dgx h100'",
        "dgx_h100/dev/unit-tests/data/latest": None,
        "dgx_h100/dev/unit-tests/data/legacy": legacy,
        "dgx_h100/dev/unit-tests/others/latest": None,
        "dgx_h100/dev/unit-tests/others/legacy": legacy,
    }
    wide = cells["dgx_gb200/dev/moe/wide"]
    assert (wide.nodes, wide.devices, wide.slurm.partition) == (2, 4, "gb200")
    assert "NODE_RANK=$MATRIXKIT_WORKER" in wide.run[0]
    assert 'test -d "/mnt/shared/$MATRIXKIT_CELL/' in wide.run[0]
    small = cells["dgx_h100/lts/gpt/small"]
    assert (small.tags, small.devices, small.image) == (("mr", "mr-github"), 8, "megatron-ci:lts")
    assert small.run == ('test -d "$MATRIXKIT_ARTIFACTS"\nbash "${TRAIN:-train.sh}" small_lts 1',)
    assert [name for name, each in cells.items() if each.golden] == ["dgx_h100/dev/gpt/small"]


def test_megatrons_converted_golden_values_name_the_step_that_is_off(checkout):
    megatron_tree(checkout, logged=(9.0, 8.0, 5.5))
    on_this_machine = ("--set", "host=true", "--set", "accelerator=none", "--set", "mounts=")
    done = checkout.run("dgx_h100/dev/gpt/small", *on_this_machine).exits(1)
    assert "step 3" in done.text
    assert "5.5" in done.text


def vllm_tree(checkout, *more):
    kernels = {
        "label": "Kernels %N",
        "key": "kernels",
        "device": "h100",
        "parallelism": 2,
        "timeout_in_minutes": 20,
        "source_file_dependencies": ["vllm/kernels/"],
        "commands": ["export A=1", "pytest kernels --shard-id=$$BUILDKITE_PARALLEL_JOB"],
    }
    engine = {
        "label": "Engine (2 GPUs)",
        "num_devices": 2,
        "optional": True,
        "working_dir": "/vllm-workspace/",
        "source_file_dependencies": ["vllm/engine.py"],
        "commands": ["pytest tests/engine"],
        "mirror": {"amd": {"device": "mi300_2", "source_file_dependencies": ["vllm/rocm.py"]}},
    }
    two_nodes = {"label": "Two", "key": "2-node-test-4-gpus", "num_devices": 2, "no_plugin": True}
    images = [
        {"label": ":docker: Build", "commands": ["make image"]},
        {"label": ":docker: Smoke", "commands": ['docker run "$IMAGE_TAG"']},
    ]
    files = {
        ".buildkite/ci_config.yaml": {
            "job_dirs": [".buildkite/images", ".buildkite/areas"],
            "run_all_patterns": ["csrc/", "docker/Dockerfile"],
            "run_all_exclude_patterns": ["csrc/cpu/", "docker/Dockerfile."],
        },
        ".buildkite/images/images.yaml": {"steps": images},
        ".buildkite/areas/core.yaml": {"steps": [kernels, engine, *more]},
        ".buildkite/areas/distributed.yaml": {"steps": [two_nodes | {"commands": ["./two.sh"]}]},
        "tests/conftest.py": "",
        "vllm/kernels/__init__.py": "",
    }
    copy_recipe(checkout, "vllm", files)


def test_vllm(checkout, monkeypatch):
    monkeypatch.setenv("BUILDKITE_COMMIT", "abc")
    vllm_tree(checkout)
    cells = loaded(checkout)
    assert {name: (each.runtime, each.runner, each.tags) for name, each in cells.items()} == {
        "images/docker-smoke": ("host", "cpu_queue_premerge_us_east_1", ()),
        "core/kernels/0": ("cuda", "mithril-h100-pool", ()),
        "core/kernels/1": ("cuda", "mithril-h100-pool", ()),
        "core/engine-2-gpus": ("cuda", "gpu_4_queue", ("optional",)),
        "amd/core/engine-2-gpus": ("rocm", "amd_mi300_2", ("optional", "soft_fail")),
        "distributed/2-node-test-4-gpus": ("host", "gpu_4_queue", ()),
    }
    part = cells["core/kernels/1"]
    assert part.run == ("export A=1", "pytest kernels --shard-id=$BUILDKITE_PARALLEL_JOB")
    assert (part.env["BUILDKITE_PARALLEL_JOB"], part.workdir, part.timeout) == ("1", "tests", 1200)
    assert part.image == cells["images/docker-smoke"].env["IMAGE_TAG"]
    assert part.image.endswith(":abc")
    assert cells["core/engine-2-gpus"].workdir == "."
    assert selected_by(checkout, "vllm/kernels/a.py") == ["core/kernels/0", "core/kernels/1"]
    assert selected_by(checkout, "vllm/rocm.py") == ["amd/core/engine-2-gpus"]
    for path in ("csrc/moe/a.cu", "docker/Dockerfile"):
        assert selected_by(checkout, path) == list(cells), path
    for path in ("csrc/cpu/deep/a.cpp", "docker/Dockerfile.cpu"):
        assert selected_by(checkout, path) == [], path


def test_vllm_steps_with_one_name_do_not_replace_each_other(checkout):
    vllm_tree(checkout, {"label": "Kernels", "commands": ["pytest"]})
    with pytest.raises(ConfigError, match="two steps are named core/kernels"):
        loaded(checkout)


def test_a_broken_job_file_is_named_without_a_traceback(checkout):
    vllm_tree(checkout)
    [job_file, *_] = (checkout.root / ".buildkite").glob("*/*.yaml")
    job_file.write_text("steps: [")
    with pytest.raises(ConfigError, match=f"cannot read .*{job_file.name}") as raised:
        loaded(checkout)
    assert "Traceback" not in str(raised.value)


TPU = "${TPU_VERSION:-tpu6e}"
IN_DOCKER = ".buildkite/scripts/run_in_docker.sh \\\n  "


def tpu_step(key, script, queue="${TPU_QUEUE_SINGLE:-tpu_v6e_queue}", after=(), **more):
    step = {"key": f"{TPU}_{key}", "commands": [script], "agents": {"queue": queue}}
    return step | {"depends_on": [f"{TPU}_{each}" for each in after]} | more


def tpu_inference_tree(checkout):
    def record(key):
        return tpu_step(f"record_{key}", "scripts/record_step_result.sh x", "cpu", [key])

    large = "${TPU_QUEUE_MULTI:-tpu_v6e_8_queue}"
    too_large = (
        f'if [ "{TPU}" = "tpu6e" ]; then\n  buildkite-agent meta-data set "x" "not enough HBM"\n'
        f"else\n  {IN_DOCKER}bash speed.sh\nfi\n"
    )
    model = [
        tpu_step("unit", f"{IN_DOCKER}pytest $$TESTS"),
        record("unit"),
        tpu_step("exact", 'buildkite-agent meta-data set "x" "unverified"', "cpu", ["record_unit"]),
        record("exact"),
        tpu_step("speed", too_large, large, ["record_exact"]),
    ]
    nightly = 'build.env("NIGHTLY") == "1"'
    jax = [
        tpu_step("test_7_1", f"{IN_DOCKER}cp .coverage /tmp/hf_home/.coverage.part1"),
        tpu_step("test_7_3", "buildkite-agent artifact download x .", "cpu", ["test_7_1"]),
        tpu_step("test_8", "pytest kernels", **{"if": f'{nightly} || "${{KERNELS:-0}}" == "1"'}),
        tpu_step("test_9", ".buildkite/scripts/run_disagg.sh", **{"if": f'"{TPU}" == "tpu7x"'}),
        tpu_step("notify", "scripts/check_results.sh x", "cpu", ["test_8"]),
    ]
    files = {
        ".buildkite/pipeline_jax.yml": {"steps": [{"group": "jax", "steps": jax}]},
        ".buildkite/pipeline_pypi.yml": {"steps": [tpu_step("wheel", "pytest", **{"if": nightly})]},
        ".buildkite/models/tiny.yml": {"steps": model},
        ".buildkite/quantization/fp8.yml": {"steps": [tpu_step("fp8", "pytest")]},
    }
    copy_recipe(checkout, "tpu-inference", files)


def test_tpu_inference(checkout):
    tpu_inference_tree(checkout)
    cells = loaded(checkout)
    assert len(cells) == 15
    assert {name: why for name, why in skips(cells).items() if why} == {
        "tpu6e/jax/test_9": "it runs only on tpu7x",
        "tpu6e/models/exact": "unverified",
        "tpu6e/models/speed": "not enough HBM",
        "tpu7x/models/exact": "unverified",
    }
    assert {name: each.needs for name, each in cells.items() if each.needs} == {
        "tpu6e/jax/test_7_3": ("tpu6e/jax/test_7_1",),
        "tpu7x/jax/test_7_3": ("tpu7x/jax/test_7_1",),
        "tpu7x/models/speed": ("tpu7x/models/unit",),
    }
    unit = cells["tpu7x/models/unit"]
    assert (unit.run, unit.devices, unit.runner) == (("pytest $TESTS",), 1, "tpu_v7x_8_queue")
    assert cells["tpu6e/models/unit"].runner == "tpu_v6e_queue"
    assert cells["tpu6e/jax/test_7_1"].run == ("cp .coverage $MATRIXKIT_OUTPUT/.coverage.part1",)
    assert [name for name, each in cells.items() if not each.in_container] == ["tpu7x/jax/test_9"]
    assert {name.split("/")[1] for name, each in cells.items() if each.tags} == {"pypi", "models"}
    assert "tpu6e/jax/test_8" not in selected_by(checkout, "tpu_inference/runner.py")
    assert "tpu6e/jax/test_8" in selected_by(checkout, "tpu_inference/kernels/a.py")
    # This is refused if a chain is on several runners.
    checkout.matrixkit("ci", "plan", "--shards", 2, "--output", "plan").exits(0)


def test_tpu_inference_with_another_implementation(checkout, monkeypatch):
    monkeypatch.setenv("MODEL_IMPL_TYPE", "flax_nnx")
    tpu_inference_tree(checkout)
    running = {name: each.env for name, each in loaded(checkout).items() if not each.skip}
    assert list(running) == ["tpu6e/quantization/fp8", "tpu7x/quantization/fp8"]
    assert running["tpu6e/quantization/fp8"]["MODEL_IMPL_TYPE"] == "flax_nnx"


# Each made-up test file holds its registrations as JSON.
SGLANG_PARSER = """
    import json
    from types import SimpleNamespace

    def collect_tests(names):
        for name in names:
            for backend, suite, nightly, disabled in json.load(open(name)):
                yield SimpleNamespace(
                    filename=name, backend=SimpleNamespace(name=backend), effective_suite=suite,
                    nightly=nightly, disabled=disabled,
                )
"""


def test_sglang(checkout):
    def job(runner, options):
        install = {"run": "bash scripts/ci/cuda/ci_install_all.sh extras"}
        test = {
            "run": f"python3 run_suite.py {options}",
            "env": {"A": "b", "C": "${{ secrets.C }}"},
        }
        return {"runs-on": runner, "steps": [{"uses": "checkout"}, install, test]}

    given = {"self_name": "base", "runner_config": "big", "timeout_per_file": "1800"}
    stage = {"uses": "./.github/workflows/_pr-test-stage.yml", "with": given}
    common = "--hw cuda --suite common --nightly"
    workflows = {name: {} for name in ("pr-test-extra", "pr-test-jit-kernel", "stress-test")}
    workflows |= {
        "pr-test": {"gpu": stage, "cpu": job("ubuntu-latest", "--hw cpu --suite base")},
        "nightly-test-nvidia": {"a": job("8-gpu-h200", common), "b": job("8-gpu-b200", common)},
        "weekly-test-nvidia": {"a": job("1-gpu-h100", "--hw cuda --suite rare --nightly")},
    }
    tests = {
        "test/registered/core/test_a.py": [
            [b, "base", False, None] for b in ("CUDA", "CPU", "AMD")
        ],
        "test/registered/test_b.py": [
            ["CUDA", "common", True, None],
            ["CUDA", "rare", False, None],
        ],
        "test/registered/test_d.py": [["CUDA", "rare", True, None]],
        "python/sglang/jit_kernel/tests/test_c.py": [["CUDA", "base", False, "it hangs"]],
    }
    runners = {"big": {"runs_on": "$b200_runner", "install": "deep.sh"}}
    files = {f".github/workflows/{name}.yml": {"jobs": jobs} for name, jobs in workflows.items()}
    files |= {path: json.dumps(registrations) for path, registrations in tests.items()}
    files |= {
        "test/registered/conftest.py": "",
        "python/sglang/test/ci/ci_register.py": SGLANG_PARSER,
        "scripts/ci/runner_configs.yml": {"runner_configs": runners},
    }
    copy_recipe(checkout, "sglang", files)
    cells = loaded(checkout)
    assert {name: each.skip or each.runner for name, each in cells.items()} == {
        "cuda/base/jit_kernel/tests/test_c": "it hangs",
        "cuda/base/core/test_a": "4-gpu-b200",
        "cpu/base/core/test_a": "ubuntu-latest",
        "amd/base/core/test_a": "this config has no runtime for amd",
        "cuda/common/test_b/8-gpu-h200": "8-gpu-h200",
        "cuda/common/test_b/8-gpu-b200": "8-gpu-b200",
        "cuda/rare/test_b": "no workflow here selects it (nightly=False)",
        "cuda/rare/test_d": "1-gpu-h100",
    }
    base = cells["cuda/base/core/test_a"]
    assert base.run == ("python3 ../test/registered/core/test_a.py -f",)
    assert (base.devices, base.timeout, base.tags) == (4, 1800, ("pr-test",))
    assert base.setup[-1].run == ("bash deep.sh",)
    night = cells["cuda/common/test_b/8-gpu-h200"]
    assert night.setup[-1].run == ("bash scripts/ci/cuda/ci_install_all.sh extras",)
    assert (night.devices, night.env["A"], "C" in night.env) == (8, "b", False)


def test_transformers(checkout):
    folders = ("models/bert", "quantization/bnb", "trainer", "fixtures")
    copy_recipe(checkout, "transformers", {f"tests/{each}/test_a.py": "x" for each in folders})
    cells = loaded(checkout)
    twice = ("models/bert", "common/fixtures", "common/quantization", "common/trainer")
    twice += ("quantization/bnb", "deepspeed")
    assert list(cells) == [
        *(f"{name}/{machine}-gpu" for name in twice for machine in ("single", "multi")),
        *("examples", "kernels"),
    ]
    bert = cells["models/bert/multi-gpu"]
    assert (bert.devices, bert.workdir, bert.env["RUN_SLOW"]) == (2, ".", "yes")
    assert [name.split("/")[1] for name, each in cells.items() if each.skip] == ["fixtures"] * 2


def test_ml_auto_solutions(checkout, monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ID", "7")
    copy_recipe(checkout, "ml-auto-solutions", {})
    cells = loaded(checkout)
    running = {name: each for name, each in cells.items() if not each.skip}
    assert (len(cells), len(running)) == (171, 150)
    assert all(each.kubernetes.context and each.kubernetes.queue for each in running.values())
    assert sum(len(each.needs) for each in running.values()) == 32
    converter = cells["models/convert/llama2-70b/nightly"]
    trainer = cells["models/converted/llama2-70b/nightly"]
    assert trainer.needs == ("models/convert/llama2-70b/nightly",)
    assert (converter.accelerator, converter.nodes) == (None, 1)
    assert (trainer.accelerator, trainer.nodes, trainer.devices) == ("tpu", 16, 4)
    assert trainer.kubernetes.node_selector["cloud.google.com/gke-tpu-topology"] == "4x4x4"
    assert trainer.env["OUT"] == converter.env["OUT"] == "gs://my-bucket/7"
    assert cells["gpu/llama2-7b/2-nodes/a3"].nodes == 2
