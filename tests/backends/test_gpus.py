"""GPUs on desktops, Jetsons and WSL2, faulty ones, and the numbers that host cells get."""

import pytest
from support.checkout import finished, wait_for
from support.hardware import NEEDS_RESET, NvidiaSmi, gpu, nvidia_on_bus, uuid

from matrixkit.agent.system import System
from matrixkit.backends.devices import nvidia_smi
from matrixkit.backends.devices.hardware import Hardware
from matrixkit.backends.resources import Allocation, NoHardwareError
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings

ALL = Settings(accelerator="gpu", devices="all")
SHOW = 'echo "$CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"'
INFOROM = "WARNING: infoROM is corrupted at gpu 0000:09:00.0"


@pytest.fixture
def smi(tmp_path, monkeypatch):
    made = NvidiaSmi(tmp_path, *map(gpu, range(3)))
    monkeypatch.setenv("PATH", made.env["PATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return made


@pytest.fixture
def notes():
    return []


@pytest.fixture
def machine(smi, tmp_path, notes):
    return Hardware({}, System(tmp_path), note=notes.append)


def host_names(machine):
    """What CUDA_VISIBLE_DEVICES would hold for each usable GPU."""
    attachments = (machine.attachment([device]) for device in machine.resolve(ALL).choices)
    return [attachment.host_env["CUDA_VISIBLE_DEVICES"] for attachment in attachments]


def error_of(machine, settings=ALL):
    with pytest.raises(MachineError) as caught:
        machine.resolve(settings)
    return caught.value


@pytest.mark.parametrize(
    ("process", "is_job"),
    [
        (("/usr/bin/kwin_wayland", 25, "C+G"), False),
        (("/usr/libexec/gnome-remote-desktop-daemon", 390, "C+G"), False),
        (("/usr/bin/helper", 6, "C"), False),
        ((r"C:\Windows\System32\dwm.exe", "[N/A]", "C+G"), False),
        ((r"C:\Python\python.exe", "[N/A]", "C"), True),
        (("ffmpeg", 230, "C"), True),
        (("python", 2566, "M+C"), True),
    ],
)
def test_a_desktop_is_no_job(smi, machine, process, is_job):
    smi.runs((0, 2165, *process))
    expected = {f"gpu:{uuid(0)}": f"process 2165 ({process[0]})"} if is_job else {}
    assert machine.foreign_processes() == expected


def test_a_desktop_hides_neither_a_job_nor_full_memory(smi, machine):
    smi.lists(gpu(0), gpu(1, used=40000))
    smi.runs((0, 5022, "ffmpeg", 503), (0, 2165, "kwin", 25, "C+G"), (1, 7, "game", 39000, "C+G"))
    assert list(machine.foreign_processes().values()) == [
        "process 5022 (ffmpeg)",
        "a process that holds 40000 MiB",
    ]


@pytest.mark.parametrize(
    ("gpus", "names"),
    [
        ([gpu(0), gpu(1)], ["0", "1"]),
        ([gpu(0), gpu(1, pstate=NEEDS_RESET), gpu(2)], ["0", uuid(2)]),
        ([gpu(0), gpu(1, lost="alone"), gpu(2)], [uuid(0), uuid(2)]),
        ([gpu(0, lost="alone"), gpu(1)], [uuid(1)]),
        ([gpu(0), gpu(1, mig="Enabled")], [uuid(0)]),
        ([gpu(0, bus=0xA1), gpu(1, bus=0x3B)], [uuid(0), uuid(1)]),
    ],
)
def test_a_host_cell_gets_an_index_only_where_cuda_agrees(smi, machine, gpus, names):
    smi.lists(*gpus)
    assert host_names(machine) == names


def test_a_hidden_faulty_card_still_shifts_the_numbers(smi, machine, notes, monkeypatch):
    smi.lists(gpu(0, pstate=NEEDS_RESET), gpu(1), gpu(2))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert host_names(machine) == [uuid(1)]
    assert notes == []


def test_mps_renumbers_the_gpus(machine, tmp_path):
    (tmp_path / "tmp/nvidia-mps").mkdir(parents=True)
    (tmp_path / "tmp/nvidia-mps/control").touch()
    assert host_names(machine) == [uuid(0), uuid(1), uuid(2)]


def test_a_cell_cannot_change_the_order_that_its_indices_rest_on(checkout, smi):
    cell = {"host": True, "accelerator": "gpu", "devices": 2, "run": SHOW}
    cell["env"] = {"CUDA_DEVICE_ORDER": "FASTEST_FIRST", "CUDA_VISIBLE_DEVICES": "0"}
    checkout.configure(suites={"cell": cell})

    checkout.run(env={**smi.env, "CUDA_VISIBLE_DEVICES": f"{uuid(2)},1"}).exits(0)

    assert checkout.cells()["cell"]["output"] == "2,1 PCI_BUS_ID\n"


@pytest.mark.parametrize(
    ("script", "warns"),
    [
        ("deepspeed --num_gpus=1 train.py", True),
        ("deepspeed --master_port 1 \\\n  --include localhost:0 train.py", True),
        ("deepspeed train.py\nrsync --exclude logs . there", False),
        ("pip install deepspeed && python train.py --deepspeed ds.json --num_gpus 2", False),
    ],
)
def test_a_launcher_that_leaves_the_lease_is_warned_of(machine, notes, script, warns):
    settings = Settings(accelerator="gpu", run=(script,))
    needs = machine.resolve(settings)
    machine.variables(Allocation("cell", needs, needs.choices[:1]), settings)
    assert any("ignores CUDA_VISIBLE_DEVICES" in note for note in notes) == warns


@pytest.mark.parametrize(
    ("broken", "why"),
    [
        (gpu(1, pstate=NEEDS_RESET), "GPU 1 is faulty (nvidia-smi says: GPU requires reset)"),
        (gpu(1, "[Unknown Error]", uuid="[Unknown Error]"), "GPU 1 is faulty"),
        (gpu(1, uuid="[N/A]"), "GPU 1 is faulty"),
        (gpu(1, lost="alone"), "device handle for GPU0000:0A:00.0"),
        (gpu(1, lost="fatally"), "device handle for GPU0000:0A:00.0"),
    ],
)
def test_only_the_faulty_card_is_withheld(smi, machine, notes, tmp_path, broken, why):
    nvidia_on_bus(tmp_path, *["0x030200"] * 3)
    smi.lists(gpu(0), broken, gpu(2))
    smi.runs((2, 4242))

    assert [device.id for device in machine.resolve(ALL).choices] == ["0", "2"]
    assert machine.foreign_processes() == {f"gpu:{uuid(2)}": "process 4242 (python)"}
    assert why in notes[0]
    three = error_of(machine, Settings(accelerator="gpu", devices=3))
    assert why in three.problem
    assert not isinstance(three, NoHardwareError)
    assert isinstance(error_of(machine, Settings(accelerator="gpu", devices=4)), NoHardwareError)


def test_doctor_names_a_faulty_card(checkout, smi):
    smi.lists(gpu(0), gpu(1, pstate=NEEDS_RESET))
    checkout.configure(suites={"cell": {"host": True, "accelerator": "gpu", "run": "true"}})
    assert "GPU 1 is faulty" in checkout.matrixkit("doctor", env=smi.env).exits(0).text


def test_a_card_that_breaks_during_a_run_is_withheld_from_then_on(checkout, smi):
    smi.lists(gpu(0), gpu(1))
    smi.runs((0, 4242), (1, 4243))
    suites = {"one": {}, "both": {"devices": 2}}
    checkout.configure(defaults={"host": True, "accelerator": "gpu", "run": SHOW}, suites=suites)
    run = checkout.start("matrixkit", "run", env=smi.env)
    wait_for(lambda: smi.probes)

    smi.lists(gpu(0, pstate=NEEDS_RESET), gpu(1))
    smi.runs()

    said = finished(run).exits(3).text
    cells = checkout.cells()
    assert cells["one"]["output"] == f"{uuid(1)} PCI_BUS_ID\n"
    assert (cells["both"]["status"], cells["both"]["cause"]) == ("error", "device")
    assert cells["both"]["reason"] == "GPU 0 is faulty (nvidia-smi says: GPU requires reset)"
    assert "CUDA_VISIBLE_DEVICES holds UUIDs" in said


@pytest.mark.parametrize(
    ("pci_class", "driver", "is_missing"),
    [
        ("0x030200", "nvidia", False),
        ("0x030000", "nvidia", False),
        ("0x040300", "snd_hda_intel", True),
        ("0x030200", "vfio-pci", True),
    ],
)
def test_a_card_that_failed_to_start_is_not_missing(
    smi, machine, tmp_path, pci_class, driver, is_missing
):
    smi.lists()
    nvidia_on_bus(tmp_path, pci_class, driver=driver)
    assert isinstance(error_of(machine), NoHardwareError) == is_missing


def test_a_corrupt_inforom_is_only_a_warning(smi, machine, notes):
    smi.warns(14, INFOROM)
    assert host_names(machine) == [uuid(0), uuid(1), uuid(2)]
    assert machine.foreign_processes() == {}
    assert "infoROM is corrupted" in notes[0]


@pytest.mark.parametrize(
    "versions",
    [
        {"driver_version": "610.62"},
        {"driver_version": "610.62", "kmd_version": "610.62"},
        {"driver_version": None, "kmd_version": "610.62"},
        {
            "driver_version": "[Requested functionality has been deprecated]",
            "kmd_version": "610.62",
        },
    ],
)
def test_either_version_field_will_do(smi, machine, versions):
    smi.lists(gpu(0, **versions))
    assert [device.driver for device in machine.resolve(ALL).choices] == ["610.62"]


def test_a_jetson_is_leased_and_its_containers_get_the_nvidia_runtime(smi, machine):
    absent = dict.fromkeys(("total", "used", "mig", "pstate", "pci.bus_id"), "[N/A]")
    smi.lists(gpu(0, "Orin (nvgpu)", uuid="54d07000-1111-2222-3333-444444444444", **absent))
    smi.cannot_list_processes(0, "[N/A], [N/A], [N/A], [N/A]")

    attachment = machine.attachment(machine.resolve(Settings(accelerator="gpu:orin")).choices)

    assert (attachment.runtime, attachment.gpus) == ("nvidia", ("0",))
    assert attachment.host_env["CUDA_VISIBLE_DEVICES"] == "0"
    assert machine.foreign_processes() == {}


def test_under_wsl_a_variable_narrows_containers_too(smi, machine, tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/dxg").touch()
    monkeypatch.setenv("PATH", str(tmp_path / "dev"))
    monkeypatch.setattr(nvidia_smi, "_WSL_PROGRAM", str(smi.folder / "nvidia-smi"))
    smi.cannot_list_processes(255, "Failed to get the processes")

    attachment = machine.attachment(machine.resolve(ALL).choices[1:])

    assert attachment.gpus == ("all",)
    assert attachment.env == {"CUDA_VISIBLE_DEVICES": "1,2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert machine.foreign_processes() == {}


def test_elsewhere_a_process_list_that_fails_does_not_mean_idle(smi, machine):
    smi.cannot_list_processes(255, "Failed to get the processes")
    with pytest.raises(MachineError, match="Failed to get the processes"):
        machine.foreign_processes()


def test_torchrun_is_told_the_leased_port(checkout):
    checkout.configure(suites={"cell": {"host": True, "run": "echo $MASTER_PORT $PET_MASTER_PORT"}})
    checkout.run().exits(0)
    port, torchrun_port = checkout.cells()["cell"]["output"].split()
    assert port == torchrun_port
