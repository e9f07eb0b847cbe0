"""Stand-ins for accelerators: an nvidia-smi that answers from files, and a TPU host's sysfs."""

import os

H100 = "NVIDIA H100 80GB HBM3"
_NVIDIA_SMI = """#!/bin/sh
here=${0%/*}
echo "$1" >> "$here/calls"
if [ -s "$here/fault" ]; then
    read -r status text < "$here/fault"
    echo "$text"
    exit "$status"
fi
case $1 in
--query-gpu=index,uuid,name,memory.total,memory.used,driver_version,mig.mode.current)
    cat "$here/gpus" ;;
--query-compute-apps=gpu_uuid,pid,process_name,used_gpu_memory) cat "$here/apps" ;;
--id=*) echo "state of ${1#--id=}" ;;
*) echo "Field is not a valid field to query."; exit 2 ;;
esac
"""


def uuid(index):
    return f"GPU-{index}{index}aa0000-1111-2222-3333-444444444444"


def gpu(index, model=H100, total=81559, used=59, mig="Disabled"):
    return f"{index}, {uuid(index)}, {model}, {total}, {used}, 590.48.01, {mig}"


class NvidiaSmi:
    def __init__(self, folder, *gpus):
        self.folder = folder / "nvidia"
        self.folder.mkdir()
        self.env = {"PATH": f"{self.folder}{os.pathsep}{os.environ['PATH']}"}
        self._write("nvidia-smi", [_NVIDIA_SMI])
        (self.folder / "nvidia-smi").chmod(0o755)
        self._write("calls", [])
        self.lists(*gpus)
        self.runs()

    def lists(self, *gpus):
        self._write("gpus", gpus)

    def runs(self, *processes):
        """Each is a GPU's index and a process id."""
        rows = [f"{uuid(index)}, {pid}, python, 900" for index, pid in processes]
        self._write("apps", rows)

    def fails(self, status, text):
        self._write("fault", [f"{status} {text}"])

    @property
    def probes(self):
        return (self.folder / "calls").read_text().count("compute-apps")

    def _write(self, name, lines):
        draft = self.folder / "draft"
        draft.write_text("".join(f"{line}\n" for line in lines))
        draft.replace(self.folder / name)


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
