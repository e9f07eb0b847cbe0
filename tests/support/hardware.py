"""Stand-ins for accelerators: an nvidia-smi that answers from a file, and a host's sysfs."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support import needs

H100 = "NVIDIA H100 80GB HBM3"
NEEDS_RESET = "[GPU requires reset]"


def uuid(index):
    return f"GPU-{index}{index}aa0000-1111-2222-3333-444444444444"


def gpu(index, model=H100, total=81559, used=0, mig="Disabled", **changes):
    """Its fields, of which None removes one.

    A card is `lost` "alone" where the driver still lists the others, and else "fatally".
    """
    fields = {
        "index": index,
        "uuid": uuid(index),
        "name": model,
        "memory.total": total,
        "memory.used": used,
        "mig.mode.current": mig,
        "pstate": "P0",
        "pci.bus_id": f"00000000:{changes.pop('bus', index + 9):02X}:00.0",
        "driver_version": "590.48.01",
        "lost": False,
        **changes,
    }
    return {name: value for name, value in fields.items() if value is not None}


def process(index, pid, name="python", memory=900, kind="C"):
    return {
        "gpu_uuid": uuid(index),
        "pid": pid,
        "process_name": name,
        "used_gpu_memory": memory,
        "type": kind,
    }


class NvidiaSmi:
    def __init__(self, folder, *gpus):
        self.folder = folder / "nvidia"
        (self.folder / "contexts").mkdir(parents=True)
        self.env = {"PATH": f"{self.folder}{os.pathsep}{os.environ['PATH']}"}
        program = Path(__file__).with_name("nvidia_smi.py").read_text()
        (self.folder / "nvidia-smi").write_text(f"#!{sys.executable} -IS\n{program}")
        (self.folder / "nvidia-smi").chmod(0o755)
        (self.folder / "calls").touch()
        self._state = {"processes": [], "failure": None, "warning": [0], "no_process_list": None}
        self.lists(*gpus)

    def lists(self, *gpus):
        self._change(gpus=gpus)

    def runs(self, *processes):
        """Each is the arguments of `process`: at least a GPU's index and a process id."""
        self._change(processes=[process(*each) for each in processes])

    def fails(self, status, text):
        self._change(failure=[status, text])

    def warns(self, status, text):
        self._change(warning=[status, text])

    def cannot_list_processes(self, status, text):
        self._change(no_process_list=[status, text])

    def add_cuda(self, *indices):
        """Put a stand-in for libcuda beside it, which numbers these GPUs in this order."""
        source = Path(__file__).with_name("libcuda.c")
        options = ["-shared", "-fPIC", f'-DFOLDER="{self.folder}"']
        library = self.folder / "libcuda.so.1"
        subprocess.run([needs.program("cc"), *options, "-o", library, source], check=True)
        (self.folder / "cuda").write_text("\n".join(map(uuid, indices)))
        self.env["LD_LIBRARY_PATH"] = str(self.folder)

    @property
    def probes(self):
        return (self.folder / "calls").read_text().count("compute-apps")

    def _change(self, **changes):
        self._state |= changes
        draft = self.folder / "draft"
        draft.write_text(json.dumps(self._state))
        draft.replace(self.folder / "state.json")


def nvidia_on_bus(root, *classes, driver="nvidia"):
    """A 3D controller has class 0x030200, and a card's sound function 0x040300."""
    for index, pci_class in enumerate(classes):
        folder = root / f"sys/bus/pci/devices/0000:{index + 9:02x}:00.0"
        folder.mkdir(parents=True)
        (folder / "vendor").write_text("0x10de\n")
        (folder / "class").write_text(f"{pci_class}\n")
        (folder / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
    return root


def tpu_host(root, device, functions, subsystem="0x0000", vfio=True):
    """Beside the chips is a virtual network card, which has the same vendor."""
    (root / "dev/vfio").mkdir(parents=True)
    (root / "dev/vfio/vfio").touch()
    for index, kind in enumerate([*[device] * functions, "0x0042"]):
        folder = root / f"sys/bus/pci/devices/0000:00:{index + 4:02x}.0"
        folder.mkdir(parents=True)
        for name, value in (
            ("vendor", "0x1ae0"),
            ("device", kind),
            ("subsystem_device", subsystem),
        ):
            (folder / name).write_text(f"{value}\n")
        (folder / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{index}")
        if kind == device:
            (root / (f"dev/vfio/{index}" if vfio else f"dev/accel{index}")).touch()
    return root
