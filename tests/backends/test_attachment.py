"""What a cell is given of its devices, as the real engine and a real process get it."""

import os
import secrets
import stat
import subprocess

import pytest
from support import needs
from support.checkout import wait_for
from support.gated_cells import BackgroundRun
from support.hardware import NvidiaSmi, gpu, tpu_host, uuid

from matrixkit.agent.system import System
from matrixkit.backends.devices.hardware import Hardware
from matrixkit.backends.resources import Allocation
from matrixkit.executors.docker.executor import SLOT, DockerExecutor
from matrixkit.executors.protocol import Job, Snapshot
from matrixkit.model.settings import Settings

SHOW_GPUS = 'echo "[$CUDA_VISIBLE_DEVICES] $MATRIXKIT_DEVICES"'


@pytest.fixture
def smi(tmp_path):
    return NvidiaSmi(tmp_path, gpu(0), gpu(1), gpu(2, "NVIDIA L40S"))


@pytest.fixture
def created(engine, image, tmp_path):
    """The engine's account of a container. With no such hardware here, it is not started."""

    run_id = secrets.token_hex(8)

    def inspect(machine, devices):
        job = Job(
            Snapshot(image), Settings(image=image), None, attachment=machine.attachment(devices)
        )
        with DockerExecutor(tmp_path, run_id).open(SLOT, job):
            [container] = engine.containers.list(all=True, filters={"label": f"matrixkit={run_id}"})
            return container.attrs

    return inspect


def test_a_container_asks_for_exactly_its_gpus(created, smi, monkeypatch):
    monkeypatch.setenv("PATH", smi.env["PATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    machine = Hardware({}, System())
    leased = machine.resolve(Settings(accelerator="gpu")).choices[1:]

    some, none = created(machine, leased), created(machine, ())

    [request] = some["HostConfig"]["DeviceRequests"]
    assert (request["Count"], request["DeviceIDs"]) == (0, [uuid(1), uuid(2)])
    assert (request["Driver"], request["Capabilities"]) == ("nvidia", [["gpu"]])
    assert f"NVIDIA_VISIBLE_DEVICES={uuid(1)},{uuid(2)}" in some["Config"]["Env"]
    assert some["HostConfig"]["ShmSize"] >= 1 << 30
    assert some["HostConfig"]["Ulimits"] == [{"Name": "memlock", "Soft": -1, "Hard": -1}]
    assert "SYS_NICE" in some["HostConfig"]["CapAdd"]
    assert not none["HostConfig"]["DeviceRequests"]
    assert "NVIDIA_VISIBLE_DEVICES=void" in none["Config"]["Env"]


def test_a_tpu_container_gets_the_files_network_and_limits(created, tmp_path):
    machine = Hardware({}, System(tpu_host(tmp_path / "system", "0x006f", 4)))

    config = created(machine, machine.resolve(Settings(accelerator="tpu")).choices)["HostConfig"]

    files = [device["PathOnHost"] for device in config["Devices"]]
    assert files == [f"/dev/vfio/{name}" for name in (0, 1, 2, 3, "vfio")]
    assert (config["NetworkMode"], config["Privileged"]) == ("host", False)
    assert config["Ulimits"] == [{"Name": "memlock", "Soft": -1, "Hard": -1}]


def test_tpu_variables_pick_the_chips_and_forbid_a_fall_back(tmp_path):
    machine = Hardware({}, System(tpu_host(tmp_path, "0x006f", 4)))

    def variables(chips, **settings):
        settings = Settings(**settings)
        wanted = machine.resolve(settings)
        held = Allocation("cell", wanted, wanted.choices[chips])
        return {**machine.variables(held, settings), **machine.attachment(held.devices).env}

    whole = {"JAX_PLATFORMS": "tpu,cpu", "PJRT_DEVICE": "TPU", "MATRIXKIT_DEVICES": "4"}
    assert variables(slice(4), accelerator="tpu", devices="all") == whole
    assert variables(slice(2, 4), accelerator="tpu", devices=2) == {
        **whole,
        "MATRIXKIT_DEVICES": "2",
        "TPU_VISIBLE_CHIPS": "2,3",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,2,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    on_cpu = {"JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU", "MATRIXKIT_DEVICES": "1"}
    assert variables(slice(0)) == variables(slice(0), image="any") == on_cpu
    # These can open the chips, and would otherwise pass on the CPU without a word.
    for access in ({"privileged": True}, {"docker": {"devices": ["/dev/vfio"]}}):
        assert "JAX_PLATFORMS" not in variables(slice(0), image="any", **access)


def test_a_container_has_only_its_own_files_of_a_declared_pool(checkout, image, tmp_path):
    needs.root("make device files")
    for number in range(3):
        os.mknod(tmp_path / f"rpu{number}", stat.S_IFCHR | 0o666, os.stat("/dev/zero").st_rdev)
    rpu = {"ids": [0, 1, 2], "env": "RPU", "files": [f"{tmp_path}/rpu{{id}}"]}
    show = f'echo "[$RPU]" $(find {tmp_path} -type c -printf "%f\\n" 2>/dev/null | sort)'
    suites = {"two": {"accelerator": "rpu", "devices": 2}, "none": {}}
    defaults = {"image": image, "run": show}
    checkout.configure(accelerators={"rpu": rpu}, defaults=defaults, suites=suites)

    checkout.run().exits(0)

    assert [cell["output"] for cell in checkout.cells().values()] == ["[0,1] rpu0 rpu1\n", "[]\n"]


def test_a_host_cell_sees_only_its_gpus(checkout, smi):
    suites = {
        "model": {"accelerator": "gpu:L40S"},
        "all": {"accelerator": "gpu", "devices": "all"},
        "none": {"pass_env": "CUDA_*"},
    }
    checkout.configure(defaults={"host": True, "run": SHOW_GPUS}, suites=suites)

    checkout.run(env={**smi.env, "CUDA_VISIBLE_DEVICES": "1,2"}).exits(0)

    cells = checkout.cells()
    assert [(cells[name]["output"], cells[name]["device_ids"]) for name in suites] == [
        ("[2] 1\n", ["2"]),
        ("[1,2] 2\n", ["1", "2"]),
        ("[] 1\n", []),
    ]


def test_an_engine_that_cannot_attach_gpus_is_one_error(checkout, smi, image):
    suite = {"image": image, "accelerator": "gpu", "run": "true", "matrix": {"n": list(range(6))}}
    checkout.configure(suites={"cuda": suite})

    checkout.run(env=smi.env).exits(3)

    [error] = [cell for cell in checkout.cells().values() if cell["status"] != "cancelled"]
    assert (error["status"], error["cause"]) == ("error", "device")


def test_a_strangers_gpu_is_passed_over_waited_for_and_never_taken(checkout, smi):
    suites = {
        "other": {"accelerator": "gpu:H100"},
        "hurried": {"accelerator": "gpu", "devices": 3, "busy_timeout": "1s"},
        "patient": {"accelerator": "gpu", "devices": 3},
    }
    checkout.configure(defaults={"host": True, "run": SHOW_GPUS}, suites=suites)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        smi.runs((0, stranger.pid))
        run = BackgroundRun(checkout, env=smi.env)
        run.wait_for_text(f"up to 10m: GPU 0 is used by process {stranger.pid} (python)")
        state = checkout.root / ".matrixkit/runs"
        wait_for(lambda: any("did not start" in f.read_text() for f in state.rglob("*.json")))
        run.wait_for_text("passed")
        assert stranger.poll() is None
    smi.runs()

    run.exits(3)
    cells = checkout.cells()
    assert [cells[name]["status"] for name in suites] == ["passed", "error", "passed"]
    assert cells["other"]["device_ids"] == ["1"]
    assert f"process {stranger.pid} (python), which matrixkit did not" in cells["hurried"]["reason"]


def test_the_wait_for_a_stranger_does_not_run_out_during_set_up(checkout, smi):
    smi.runs((2, 4242))
    gate = smi.folder / "gate"
    suite = {
        "host": True,
        "accelerator": "gpu:L40S",
        "busy_timeout": "0.5s",
        "setup": f"sleep 2; touch {gate}.near; until [ -e {gate} ]; do sleep 0.05; done",
        "run": "true",
    }
    run = BackgroundRun(checkout.configure(suites={"cell": suite}), env=smi.env)

    wait_for(lambda: gate.with_suffix(".near").exists() or run.process.poll() is not None)
    smi.runs()
    gate.touch()

    run.exits(0)
