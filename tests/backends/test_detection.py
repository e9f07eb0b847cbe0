import pytest
from support.hardware import H100, NvidiaSmi, gpu, tpu_host, uuid

from matrixkit.agent.system import System
from matrixkit.backends.devices import nvidia_smi
from matrixkit.backends.devices.hardware import Hardware
from matrixkit.backends.resources import NoHardwareError, Resources
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.model.settings import Pool, Settings


@pytest.fixture
def smi(tmp_path, monkeypatch):
    made = NvidiaSmi(tmp_path, *map(gpu, range(4)))
    monkeypatch.setenv("PATH", made.env["PATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return made


def resolve(accelerator, devices="all", machine=None, **settings):
    machine = machine or Hardware({}, System())
    return machine.resolve(Settings(accelerator=accelerator, devices=devices, **settings))


def ids(*arguments, **options):
    return [device.id for device in resolve(*arguments, **options).choices]


def test_a_gpu_has_its_uuid_model_memory_and_driver(smi):
    smi.warns(0, "WARNING: infoROM is corrupted at gpu 0000:05:00.0")
    smi.lists(
        gpu(0),
        gpu(1, "NVIDIA GB10", total="[N/A]", used="[N/A]", mig="[N/A]"),
    )
    common = {"pool": "gpu", "driver": "590.48.01"}
    assert resolve("gpu").choices == (
        Device(id="0", uuid=uuid(0), model=H100, memory_mib=81559, **common),
        Device(id="1", uuid=uuid(1), model="NVIDIA GB10", **common),
    )
    assert Hardware({}, System()).foreign_processes() == {}


@pytest.mark.parametrize(
    ("listed", "usable"),
    [("2,0", "20"), (f"{uuid(3)}, GPU-11aa", "31"), ("1,9,2", "1"), ("1,-1,2", "1"), ("0,0", "0")],
)
def test_the_hosts_cuda_visible_devices_is_honoured(smi, monkeypatch, listed, usable):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert ids("gpu") == list(usable)


def test_hiding_every_gpu_is_said_to_be_the_reason(smi, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(NoHardwareError, match="CUDA_VISIBLE_DEVICES hides 4"):
        resolve("gpu")


def test_a_model_is_a_whole_word(smi):
    smi.lists(gpu(0, "NVIDIA A100-SXM4-80GB"), gpu(1, "NVIDIA A10"), gpu(2))
    assert [ids(f"gpu:{model}") for model in ("a100", "A10", "H100")] == [["0"], ["1"], ["2"]]
    with pytest.raises(NoHardwareError, match=r"has none \(it has NVIDIA A10, NVIDIA A100"):
        resolve("gpu:L40S")


def test_a_gpu_in_mig_mode_is_refused(smi, monkeypatch):
    smi.lists(gpu(0, mig="Enabled"), gpu(1))
    assert ids("gpu") == ["1"]
    with pytest.raises(NoHardwareError, match="GPU 0 is in MIG mode"):
        resolve("gpu", 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0a0a0a0a-1111-2222-3333-444444444444")
    with pytest.raises(NoHardwareError, match="names a MIG instance"):
        resolve("gpu")


def test_a_broken_driver_is_not_missing_hardware(smi, tmp_path):
    smi.fails(6, "No devices were found")
    with pytest.raises(NoHardwareError):
        resolve("gpu", machine=Hardware({}, System(tmp_path)))
    smi.fails(18, "Failed to initialize NVML: Driver/library version mismatch")
    with pytest.raises(MachineError, match="version mismatch") as caught:
        resolve("gpu")
    assert not isinstance(caught.value, NoHardwareError)


def test_an_nvidia_smi_that_hangs_is_given_up_on(smi, monkeypatch):
    (smi.folder / "nvidia-smi").write_text("#!/bin/sh\nexec sleep 600\n")
    monkeypatch.setattr(nvidia_smi, "_ANSWER_SECONDS", 0.1)
    with pytest.raises(MachineError, match="gave no answer"):
        resolve("gpu")


def test_a_gpu_is_in_use_by_a_listed_process_or_by_memory_that_none_accounts_for(smi):
    smi.lists(gpu(0), gpu(1, used=60000), gpu(2, used=1500))
    smi.runs((0, 4242))
    assert Hardware({}, System()).foreign_processes() == {
        f"gpu:{uuid(0)}": "process 4242 (python)",
        f"gpu:{uuid(1)}": "a process that holds 60000 MiB",
    }


def test_privileged_leases_every_device_and_still_tells_the_count_asked_for(smi, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    machine = Hardware({"rpu": Pool(ids=("a",))}, System())
    found = resolve("gpu", 2, machine, image="any", privileged=True)
    assert {*found.names} >= {"rpu:a", *(f"gpu:{uuid(n)}" for n in range(4))}
    assert (found.leased_count, found.count) == (3, 2)


def test_a_pool_that_shares_cudas_variable_does_not_hide_leased_gpus(smi):
    machine = Hardware({"mig": Pool(ids=("MIG-1",), env="CUDA_VISIBLE_DEVICES")}, System())
    assert machine.attachment(resolve("gpu", 1, machine).choices[:1]).env == {}


@pytest.mark.parametrize(
    ("tree", "model", "chips", "last_file"),
    [
        ({"device": "0x0063", "functions": 8}, "v5e", 8, "/dev/vfio/vfio"),
        ({"device": "0x006f", "functions": 1}, "v6e", 1, "/dev/vfio/vfio"),
        ({"device": "0x0076", "functions": 8}, "7x", 4, "/dev/vfio/vfio"),
        ({"device": "0x005e", "functions": 4, "vfio": False}, "v4", 4, "/dev/accel3"),
        (
            {"device": "0x0027", "functions": 4, "subsystem": "0x004f", "vfio": False},
            *("v3", 4, "/dev/accel3"),
        ),
        (
            {"device": "0x0027", "functions": 4, "subsystem": "0x004e", "vfio": False},
            *("v2", 4, "/dev/accel3"),
        ),
    ],
)
def test_tpus_are_found_by_pci_id(tmp_path, tree, model, chips, last_file):
    machine = Hardware({}, System(tpu_host(tmp_path, **tree)))
    found = resolve(f"tpu:{model}", machine=machine).choices
    assert [chip.model for chip in found] == [model] * chips
    assert machine.attachment(found).files[-1] == last_file


def test_tpus_without_their_device_files_are_broken_not_missing(tmp_path):
    with pytest.raises(NoHardwareError):
        resolve("tpu", machine=Hardware({}, System(tmp_path)))
    (tpu_host(tmp_path, "0x0063", 4) / "dev/vfio/2").unlink()
    with pytest.raises(MachineError, match="not all of their device files") as caught:
        resolve("tpu", machine=Hardware({}, System(tmp_path)))
    assert not isinstance(caught.value, NoHardwareError)


def test_a_tpu_host_splits_only_into_neighbouring_chips(tmp_path):
    machine = Hardware({}, System(tpu_host(tmp_path, "0x0063", 4)))
    request = resolve("tpu", 2, machine).request("cell", None, ())
    assert request.groups == (("tpu:0", "tpu:1"), ("tpu:2", "tpu:3"))
    with pytest.raises(NoHardwareError, match="cannot be split into 3"):
        resolve("tpu", 3, machine)


def test_two_chips_that_are_no_neighbours_are_not_enough():
    chips = tuple(Device(pool="tpu", id=str(number)) for number in range(4))
    pair = Resources(choices=chips, count=2, aligned=True)
    assert pair.can_do_without({"tpu:0", "tpu:1"})
    assert not pair.can_do_without({"tpu:1", "tpu:2"})


def test_a_declared_device_counts_only_if_its_files_exist(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/rpu1").touch()
    machine = Hardware({"rpu": Pool(ids=("0", "1"), files=("/dev/rpu{id}",))}, System(tmp_path))
    assert ids("rpu", machine=machine) == ["1"]
    with pytest.raises(NoHardwareError, match=r"has 1 \(/dev/rpu0 does not exist"):
        resolve("rpu", 2, machine)
