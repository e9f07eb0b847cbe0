"""TPU chips, from PCI ids and device files alone. No metadata server is asked."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from matrixkit.agent.system import System
from matrixkit.executors.protocol import Attachment
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device

_GOOGLE = "0x1ae0"
_MODELS = {
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
    "0x007c": "8t",
    "0x0083": "8i",
}
_V2_OR_V3 = "0x0027"
_SUBSYSTEMS = {"0x004e": "v2", "0x004f": "v3"}
# v2 and v3 chips have two cores as well, but behind one PCI function.
_FUNCTION_PER_CORE = ("7x",)
# The shapes in which a process can take part of a host.
BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}
# For a job with no chip. JAX sees the chips under /sys, also from a container, and would take
# them all, or fail for want of their files.
CPU_ONLY = {"JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU"}


class Tpus(Struct, frozen=True):
    chips: tuple[Device, ...] = ()
    files: tuple[str, ...] = ()

    def attachment(self, leased: Sequence[Device]) -> Attachment:
        # libtpu numbers the chips that it can open, so all files go in and variables choose.
        env = {}
        if len(leased) < len(self.chips):
            env = {
                "TPU_VISIBLE_CHIPS": ",".join(chip.id for chip in leased),
                "TPU_PROCESS_BOUNDS": "1,1,1",
                # The lease already keeps processes apart; libtpu's own lock is per machine.
                "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            }
        return Attachment(env=env, files=self.files, lock_memory=True, host_network=True)

    def defaults(self, count: int) -> dict[str, str]:
        """Variables that `env` may replace."""
        # Naming the platforms makes JAX fail, rather than warn, when it cannot have the first.
        env = {"JAX_PLATFORMS": "tpu,cpu", "PJRT_DEVICE": "TPU"}
        if count < len(self.chips):
            env["TPU_CHIPS_PER_PROCESS_BOUNDS"] = BOUNDS[count]
        return env


def has_chips(system: System) -> bool:
    """Whether they work or not."""
    return any(map(_model, system.pci_functions()))


def detect(system: System) -> Tpus:
    found = [(each, model) for each in system.pci_functions() if (model := _model(each))]
    if not found:
        return Tpus()
    model = found[0][1]
    if model in ("v2", "v3", "v4"):
        files = system.glob("/dev/accel[0-9]*")
    else:
        groups = {each["iommu_group"] for each, _ in found}
        files = [f"/dev/vfio/{name}" for name in [*sorted(groups), "vfio"]]
    if not files or system.absent(files):
        raise MachineError(
            f"this machine has TPU {model} chips, but not all of their device files",
            "check that the TPU driver is loaded",
            cause="device",
        )
    count = max(1, len(found) // 2) if model in _FUNCTION_PER_CORE else len(found)
    chips = (Device(pool="tpu", id=str(index), model=model) for index in range(count))
    return Tpus(tuple(chips), tuple(files))


def _model(function: dict[str, str]) -> str | None:
    # Google's virtual disks and network cards have the same vendor.
    if function["vendor"] != _GOOGLE:
        return None
    if function["device"] == _V2_OR_V3:
        return _SUBSYSTEMS.get(function["subsystem_device"])
    return _MODELS.get(function["device"])
