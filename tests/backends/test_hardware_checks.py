"""`python -m hardware_checks`, with stand-ins for nvidia-smi, libcuda and NVIDIA's hook."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
from support import needs
from support.checkout import TIMEOUT, CommandResult
from support.hardware import NvidiaSmi, gpu, tpu_host
from support.images import REPOSITORY
from support.own_engine import OwnEngine

# As the real one does, it runs before the container's root is changed, and adds the driver.
HOOK = """#!{python}
import json, os, shutil, subprocess, sys
state = json.load(sys.stdin)
root = json.load(open(state["bundle"] + "/config.json"))["root"]["path"]
os.makedirs(root + "/usr/lib64", exist_ok=True)
shutil.copy("{folder}/libcuda.so.1", root + "/usr/lib64")
os.makedirs(root + "{folder}")
enter = ["{nsenter}", "--target", str(state["pid"]), "--mount"]
subprocess.run([*enter, "{mount}", "--bind", "{folder}", root + "{folder}"], check=True)
"""
# The little of JAX that the checks use. Like libtpu, it opens the files of the chips that it takes.
JAX = """
import os, types
class Array(list):
    __mul__ = lambda a, b: Array(x * y % 2**32 for x, y in zip(a, b))
    __add__ = lambda a, b: Array((x + y) % 2**32 for x, y in zip(a, b))
    tolist = list.copy
numpy = types.SimpleNamespace(
    array=lambda values, dtype: Array(values), arange=lambda count, dtype: Array(range(count))
)
device_put = lambda array, device: array
def local_devices():
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return [types.SimpleNamespace(platform="cpu")]
    chips = os.environ.get("TPU_VISIBLE_CHIPS", "0,1,2,3").split(",")
    opened = [os.open(f"/dev/vfio/{chip}", os.O_RDONLY) for chip in chips]
    return [types.SimpleNamespace(platform="tpu", coords=[n, 0, 0]) for n in range(len(opened))]
"""
# Shows the command the made-up TPU host in $1, in a mount namespace of its own.
AS_TPU_HOST = """
set -e
mount --bind "$1/sys/bus" /sys/bus
mkdir "$1/real" && mount --rbind /dev "$1/real"
for file in "$1"/real/*; do [ -e "$1/dev/${file##*/}" ] || ln -s "$file" "$1/dev"; done
mount --bind "$1/dev" /dev
shift && exec "$@"
"""


@pytest.fixture
def on_tpu_host(checkout, tmp_path):
    """Runs a module of Python on a machine with four v6e chips."""
    needs.root("mount a made-up /sys")
    root = tpu_host(tmp_path / "system", "0x006f", 4)
    apart = [needs.program("unshare"), "--mount", "sh", "-c", AS_TPU_HOST, "sh", root]

    def run(folder, *words, **env):
        command, env = [*apart, sys.executable, "-m", *words], {**checkout.env, **env}
        done = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, timeout=TIMEOUT
        )
        return CommandResult(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def check(checkout, tmp_path):
    """Runs the command, with no engine unless one is named."""

    def run(env, *words):
        env = {"DOCKER_HOST": f"unix://{tmp_path}/none", **env}
        process = checkout.start("hardware_checks", *words, env=env, cwd=REPOSITORY, text=True)
        # It starts some fifty commands, and has a limit of its own.
        out, err = process.communicate(timeout=8 * 60)
        return CommandResult(process.returncode, out, err)

    return run


def machine_with(folder, *cuda_order):
    smi = NvidiaSmi(folder, *map(gpu, sorted(cuda_order)))
    smi.add_cuda(*cuda_order)
    return smi


def results(done, place):
    """The table's results by check."""
    rows = [line.strip("| ").split(" | ") for line in done.out.splitlines() if line[:2] == "| "]
    return {check: result for check, where, result in rows if where.startswith(place)}


def verdicts(done, place):
    return [result.partition(":")[0] for result in results(done, place).values()]


def test_with_no_accelerator_it_says_so_and_does_not_pass(check, tmp_path):
    if any(map(os.path.exists, ("/dev/accel0", "/dev/vfio/0"))):
        pytest.skip("this machine may have a TPU")
    env = {**machine_with(tmp_path).env, "CUDA_VISIBLE_DEVICES": "", "CI": "true"}
    done = check(env).exits(3)
    assert done.out == "This machine has no NVIDIA GPU and no TPU, so nothing was checked.\n"


def test_one_gpu_with_no_engine_and_no_process_list(check, tmp_path):
    smi = machine_with(tmp_path, 0)
    smi.cannot_list_processes(0, "")

    done = check(smi.env, "--only=apart", "--only=turns", "--only=stranger").exits(0)

    assert "1 × NVIDIA H100 80GB HBM3, driver 590.48.01;" in done.out
    found = results(done, "host")
    assert verdicts(done, "host") == ["not checked", "passed", "passed"]
    assert found["Two cells see different devices"] == "not checked: this machine has one device"
    assert "known by its memory alone" in found["Another program's device is avoided"]
    assert results(done, "container") == {"Every check": "not checked: no container engine answers"}


def test_two_gpus_on_the_host_and_in_containers(check, tmp_path, monkeypatch):
    smi = machine_with(tmp_path, 0, 1)
    tools = {name: needs.program(name) for name in ("nsenter", "mount")}
    hook = smi.folder / "nvidia-container-runtime-hook"
    hook.write_text(HOOK.format(python=sys.executable, folder=smi.folder, **tools))
    hook.chmod(0o755)
    monkeypatch.setenv("PATH", smi.env["PATH"])
    with closing(OwnEngine()) as engine:
        images = engine.client.api.images(all=True)

        done = check({**smi.env, "DOCKER_HOST": engine.address}).exits(0)

        assert verdicts(done, "host") == verdicts(done, "container") == ["passed"] * 7
        assert (engine.containers(), engine.client.api.images(all=True)) == ([], images)


def test_a_cell_on_a_gpu_that_it_did_not_lease_fails_the_checks(check, tmp_path):
    done = check(machine_with(tmp_path, 1, 0).env, "--host-only", "--only=computation").exits(1)
    assert results(done, "host")["A computation"].startswith("FAILED: a cell that leased ['0'] saw")


def test_a_wrong_result_fails_the_checks(check, tmp_path):
    smi = machine_with(tmp_path, 0)
    (smi.folder / "miscalculates").touch()
    assert "the computation gave a wrong result" in check(smi.env).exits(1).out


def test_a_gpu_that_cuda_cannot_find_is_not_no_accelerator(check, tmp_path):
    smi = NvidiaSmi(tmp_path, gpu(0))
    smi.add_cuda()
    assert "nvidia-smi lists a GPU, but CUDA finds none" in check(smi.env).exits(1).out


def test_a_tpu_is_checked_with_the_machines_jax(on_tpu_host, tmp_path):
    for name, text in (("jax/__init__.py", JAX), ("jax-1.dist-info/METADATA", "Version: 1")):
        (tmp_path / "site" / name).parent.mkdir(parents=True)
        (tmp_path / "site" / name).write_text(text)
    words = ("--host-only", "--only=detection", "--only=apart", "--only=stranger")
    env = {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}

    done = on_tpu_host(REPOSITORY, "hardware_checks", *words, **env).exits(0)

    assert "4 × TPU chip, JAX 1;" in done.out
    assert verdicts(done, "host") == ["passed", "passed", "not checked"]


def test_set_up_and_cells_with_no_chip_keep_jax_on_the_cpu(on_tpu_host, checkout, image):
    on_cpu = 'test "$JAX_PLATFORMS" = cpu'
    suites = {"host": {"host": True}, "container": {"image": image}}
    checkout.configure(defaults={"setup": on_cpu, "run": on_cpu}, suites=suites)
    on_tpu_host(checkout.root, "matrixkit", "run").exits(0)
