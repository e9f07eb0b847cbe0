"""`matrixkit doctor`."""

import json
import re

from support.cloud_tpu import running_cloud, tpu_vm
from support.hardware import NvidiaSmi, gpu
from support.registry import running_registry

from matrixkit.backends.checks.probe import gpu_runtime, space
from matrixkit.doctor.doctor import examine
from matrixkit.model.errors import MachineError
from matrixkit.plan.project import load_project

NO_ENGINE = {"DOCKER_HOST": "unix:///nonexistent/docker.sock"}


def examined(checkout, status, *words, env=None):
    """Each finding as one line. The disk is left out, as its state is not the test's."""
    report = json.loads(checkout.matrixkit("doctor", "--json", *words, env=env).exits(status).out)
    assert report["ok"] == (status == 0)
    assert all(each["fix"] for each in report["findings"] if each["level"] != "ok")
    return "\n".join(
        f"{each['level']} {each['area']}: {each['text']} [{' '.join(each['cells'])}]"
        for each in report["findings"]
        if each["area"] != "disk"
    )


def test_a_host_project_needs_no_engine_and_nothing_is_written(checkout, tmp_path):
    checkout.configure(suites={"s": {"run": "true", "secrets": "KEY"}})
    before = set(tmp_path.rglob("*"))
    done = checkout.matrixkit("doctor", env={**NO_ENGINE, "KEY": "its-value"}).exits(0)
    assert "KEY is set" in done.out
    assert "ready for 1 cell" in done.out
    assert "engine" not in done.text
    assert "its-value" not in done.text
    assert set(tmp_path.rglob("*")) == before


def test_runtimes_and_hardware_are_judged_as_a_run_would(checkout, tmp_path):
    smi = NvidiaSmi(tmp_path, gpu(0), gpu(1))
    smi.runs((1, 4242))
    on_gpus = {"run": "true", "accelerator": "gpu"}
    checkout.configure(
        runtimes={"box": {"image": "base:1"}, "here": {"host": True}},
        suites={
            "either": {**on_gpus, "runtime": ["box", "here"]},
            "big": {**on_gpus, "devices": 4},
            "billed": {"run": "true", "manual": True, "secrets": "KEY"},
        },
    )
    env = {**NO_ENGINE, **smi.env}
    found = examined(checkout, 0, env=env)
    assert "note runtime: box is passed over: no Docker engine answers" in found
    assert "ok devices: 2 × NVIDIA H100 80GB HBM3" in found
    assert "warning devices: GPU 1 is in use by process 4242 (python) [either]" in found
    assert "warning devices: needs 4 gpu devices, and this machine has 2 [big]" in found
    strict = examined(checkout, 3, env={**env, "CI": "true"})
    assert "problem engine: no Docker engine answers" in strict
    assert "problem devices: needs 4 gpu devices" in strict
    assert "problem cells: none of them would run here" in examined(checkout, 3, "big", env=env)


def test_broken_folders_drivers_and_secrets(checkout, tmp_path):
    smi = NvidiaSmi(tmp_path, gpu(0))
    smi.fails(9, "the driver is not loaded")
    (tmp_path / "machine/locks/leases").mkdir(parents=True, mode=0o755)
    (tmp_path / "machine/hf").touch()
    suite = {"run": "true", "accelerator": "gpu", "secrets": "KEY"}
    checkout.write({".matrixkit": ""}).configure(suites={"s": suite}, notify={"slack": "HOOK"})
    found = examined(checkout, 3, env={**smi.env, "KEY": " "})
    assert [line.split(":")[0] for line in found.splitlines()] == [
        *("problem devices", "problem secret", "problem folder"),
        *("warning Hub cache", "warning leases", "warning webhook"),
    ]


def test_an_unusable_lock_folder_is_a_finding_and_stops_a_run(checkout, tmp_path):
    (tmp_path / "file").touch()
    env = {"MATRIXKIT_LOCK_DIR": str(tmp_path / "file/locks")}
    checkout.configure(suites={"s": {"run": "true"}})
    assert f"problem leases: {tmp_path}/file is not a folder" in examined(checkout, 3, env=env)
    assert "cannot keep leases in" in checkout.run(env=env).exits(3).err
    assert not list(checkout.root.glob(".matrixkit/runs/*"))


def test_images_mounts_and_leftovers(checkout, engine, image, tmp_path):
    with running_registry(tmp_path / "registry") as registry:
        published, unknown = registry.publish("base:1", {"a": ""}), f"{registry.address}/none:1"
        checkout.write({"box/Dockerfile": f"FROM {unknown}"}).configure(
            defaults={"run": "true"},
            suites={
                "here": {"image": image, "mounts": "absent:/data"},
                "there": {"image": published},
                "built": {"build": "box"},
            },
        )
        found = examined(checkout, 3)
        assert not engine.api.images(published)
    assert f"ok image: {image} is here" in found
    assert f"ok image: {published} is in its registry, and will be pulled" in found
    assert f"problem image: cannot look up {unknown}" in found
    assert f"problem mount: {checkout.root}/absent does not exist [here]" in found
    assert " leftovers: " in found


def test_an_ssh_host_is_asked_and_left_as_it_was(checkout, sshd, image, tmp_path):
    (tmp_path / "rpu0").touch()
    checkout.configure(
        accelerators={"rpu": {"ids": [0, 1], "files": f"{tmp_path}/rpu{{id}}"}},
        defaults={"run": "true", "ssh": sshd.setting()},
        suites={
            "boxed": {"image": image, "accelerator": "rpu", "mounts": "~/data:/data"},
            "near": {"image": image, "mounts": ".:/data"},
            "old": {"ssh": sshd.setting(python="python2.1")},
        },
    )
    found = re.sub(r"on [\w-]+: ", "there: ", examined(checkout, 3, env=NO_ENGINE))
    assert "ok devices: there: 1 × rpu" in found
    assert f"ok image: there: {image} is there" in found
    assert f"ok leases: there: {sshd.folder}/locks/leases can be made" in found
    assert f"problem mount: there: {sshd.home}/data does not exist [boxed]" in found
    assert "problem mount: the mount . is a path in this checkout" in found
    assert "problem machine: cannot start python2.1" in found
    assert not list(sshd.home.iterdir())


def test_a_zone_is_listed_and_no_vm_is_requested_or_deleted(checkout, tmp_path):
    with running_cloud(tmp_path / "cloud") as cloud:
        checkout.env |= cloud.env
        cloud.add("matrixkit-v6e-4-old", age=100, labels={"made-by": "matrixkit", "ttl": "1"})
        suites = {"fits": {}, "big": {"devices": 8}}
        checkout.configure(defaults={"run": "true", "tpu_vm": tpu_vm()}, suites=suites)
        found = examined(checkout, 0)
        assert len(cloud.resources) == 1
    assert "ok machine: the Cloud TPU API answers" in found
    assert "warning leftovers: TPU VM matrixkit-v6e-4-old" in found
    assert "warning devices: on a new v6e-4: needs 8 tpu devices" in found


def test_disk_space():
    states = [space("here", int(gib * 2**30)).state for gib in (0.1, 5, 50)]
    assert states == ["BROKEN", "WARNING", "OK"]


def test_the_gpu_runtime_is_called_broken_only_where_that_can_be_seen(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpu_runtime({"Runtimes": {"runc": {}}}, True).state == "BROKEN"
    assert gpu_runtime({"Runtimes": {"runc": {}}}, False).state == "WARNING"
    assert gpu_runtime({"DiscoveredDevices": [{"ID": "nvidia.com/gpu=0"}]}, False).state == "OK"
    (tmp_path / "nvidia-container-runtime-hook").touch(0o755)
    assert gpu_runtime({}, True).state == "OK"


def test_a_problem_stays_one_whatever_its_fix_says(checkout, monkeypatch):
    def nodes():
        raise MachineError("the disk is full", "run 'matrixkit clean'", cause="disk")

    monkeypatch.setattr("matrixkit.backends.slurm.client.nodes", nodes)
    checkout.configure(suites={"s": {"run": "true", "slurm": True}})
    project = load_project(checkout.root / "matrixkit.yaml")
    first, *_ = examine(project, list(project.cells.values()), strict=False)
    assert first.level == "problem"


def test_a_cell_with_models_needs_this_machines_hub_cache(checkout, tmp_path):
    (tmp_path / "file").touch()
    checkout.env["HF_HOME"] = str(tmp_path / "file")
    checkout.configure(suites={"plain": {"run": "true"}, "s": {"run": "true", "models": "org/m"}})
    checkout.matrixkit("doctor", "plain").exits(0)
    checkout.matrixkit("doctor", "s").exits(3)
