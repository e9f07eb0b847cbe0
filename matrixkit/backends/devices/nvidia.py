"""NVIDIA GPUs: which can be leased, which are busy, and how a cell is kept to its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from matrixkit.agent.system import System
from matrixkit.backends.devices.nvidia_smi import Card, Listing, NvidiaSmi, broken, count_on_pci_bus
from matrixkit.backends.resources import Detected, Fault
from matrixkit.executors.protocol import Attachment
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.model.text import one_line

# Without it CUDA puts the fastest GPU first, and nvidia-smi does not.
PCI_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
# A desktop takes some memory; more than this share means a job that we may not be able to see.
_BUSY_SHARE = 0.25
# A window manager holds about 25 MiB, and the smallest CUDA job a few hundred.
_SMALL_MIB = 100
_WSL_DEVICE = "/dev/dxg"
_MPS_CONTROL = "/tmp/nvidia-mps/control"
_JETSON = re.compile(r"\(nvgpu\)|NVIDIA Thor")


class Gpus:
    def __init__(self, system: System, note: Callable[[str], None]) -> None:
        self._system, self._note = system, note
        self._smi = NvidiaSmi(system)
        # Renewed by `in_use`, which a run asks just before each lease.
        self._listing = Listing()
        self._is_wsl = self._has_mps = False

    @property
    def installed(self) -> list[str]:
        """The UUIDs of all of them, usable or not."""
        return [card.uuid for card in self._listing.cards if card.uuid]

    def detect(self) -> Detected:
        """Raises MachineError where there is a driver that does not work."""
        if not self._smi.program:
            return Detected(remark="nvidia-smi is not installed")
        listed = self._system.variable("CUDA_VISIBLE_DEVICES")
        hides_all = listed is not None and listed.strip() in ("", "-1")
        self._listing = listing = self._smi.listing()
        if not listing.cards and not hides_all and count_on_pci_bus(self._system):
            raise broken("it finds no device, but there is an NVIDIA GPU on the PCI bus")
        absent = self._system.absent([_WSL_DEVICE, _MPS_CONTROL])
        self._is_wsl, self._has_mps = _WSL_DEVICE not in absent, _MPS_CONTROL not in absent
        visible = _visible(listing, listed)
        faults = [_fault(card) for card in visible if card.fault]
        if not hides_all:
            faults += [f"a GPU is lost ({line})" for line in listing.lost]
        for fault in faults:
            self._note(f"{fault}, so no cell gets it")
        if listing.warning:
            self._note(f"nvidia-smi warns: {listing.warning}")
        usable = [card for card in visible if not card.fault and not card.in_mig_mode]
        remark = _why_unusable(listing.cards, visible, listed)
        return Detected(tuple(map(_device, usable)), remark, tuple(faults))

    def in_use(self, devices: Sequence[Device]) -> dict[str, str]:
        """By resource name, what runs on each one that is not idle, or its Fault."""
        self._listing = self._smi.listing()
        cards = {card.uuid: card for card in self._listing.cards}
        jobs = self._jobs([card.uuid for card in cards.values() if card.uuid and not card.fault])
        found: dict[str, str] = {}
        for device in devices:
            card = cards.get(device.uuid)
            if card is None or card.fault:
                fault = _fault(card) if card else f"GPU {device.id} is no longer listed"
                self._note(f"{fault}, so no cell gets it")
                found[device.resource] = Fault(fault)
            elif card.uuid in jobs:
                found[device.resource] = jobs[card.uuid]
            elif card.total_mib and (card.used_mib or 0) > card.total_mib * _BUSY_SHARE:
                found[device.resource] = f"a process that holds {card.used_mib} MiB"
        return found

    def attachment(self, leased: Sequence[Device]) -> Attachment:
        uuids = tuple(str(device.uuid) for device in leased)
        names = self._indices(leased) or uuids
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(names), **PCI_ORDER}
        if self._is_wsl:
            # There a container gets every GPU or none, so only the variables keep cells apart.
            return Attachment(gpus=("all",), env=variables, lock_memory=True)
        if any(_JETSON.search(device.model or "") for device in leased):
            # Its container toolkit takes no UUID, and works only as the runtime.
            indices = tuple(device.id for device in leased)
            return Attachment(gpus=indices, host_env=variables, lock_memory=True, runtime="nvidia")
        return Attachment(gpus=uuids, host_env=variables, lock_memory=True)

    def warn_if_named_by_uuid(self, leased: Sequence[Device]) -> None:
        if not self._indices(leased):
            self._note(
                "CUDA may not number the GPUs as nvidia-smi does, because of MIG, MPS, a faulty "
                "GPU or their order on the bus. So CUDA_VISIBLE_DEVICES holds UUIDs, which "
                "DeepSpeed and older releases of vLLM refuse; run those in a container"
            )

    def state(self, uuids: Sequence[str]) -> str:
        return self._smi.state(uuids)

    def _indices(self, leased: Sequence[Device]) -> tuple[str, ...] | None:
        """CUDA's numbers for them. None unless those are sure to be nvidia-smi's too."""
        certain = {} if self._has_mps else _certain_indices(self._listing)
        if any(device.uuid not in certain for device in leased):
            return None
        return tuple(certain[device.uuid] for device in leased)

    def _jobs(self, uuids: list[str]) -> dict[str, str]:
        """By UUID, a process that computes there and is no part of a desktop."""
        try:
            processes = (self._smi.processes(uuids) if uuids else None) or []
        except MachineError:
            if not self._is_wsl:
                raise
            # NVIDIA does not support the query there.
            return {}
        large = [p for p in processes if p.used_mib is None or p.used_mib >= _SMALL_MIB]
        types = self._smi.process_types() if large else {}
        jobs = {}
        for process in large:
            if process.pid in types:
                is_job = any("G" not in kind for kind in types[process.pid])
            else:
                # Windows lists every program that has a window, and gives no sizes.
                is_job = process.used_mib is not None or not process.name.endswith(".exe")
            if is_job:
                jobs[process.gpu_uuid] = one_line(f"process {process.pid} ({process.name})", 100)
        return jobs


def _certain_indices(listing: Listing) -> dict[str | None, str]:
    """By UUID, the indices that mean the same card to nvidia-smi and to CUDA in PCI order."""
    cards = listing.cards
    if len(cards) == 1 and not listing.lost:
        return {cards[0].uuid: "0"}
    # With MIG, CUDA numbers instances. A lost or doubtful card may or may not get a number.
    if listing.lost or listing.warning or any(card.in_mig_mode for card in cards):
        return {}
    certain = {}
    for position, card in enumerate(sorted(cards, key=lambda card: card.bus_id)):
        # CUDA may skip a faulty card, which shifts all that follow.
        if card.fault or card.index != str(position):
            break
        certain[card.uuid] = card.index
    return certain


def _visible(listing: Listing, listed: str | None) -> list[Card]:
    """The cards that a CUDA_VISIBLE_DEVICES leaves."""
    if listed is None:
        return list(listing.cards)
    visible: list[Card] = []
    for name in (part.strip() for part in listed.split(",")):
        named = [card for card in listing.cards if _is_named(card, name)]
        if not named and listing.lost and (name.isdigit() or name.startswith("GPU-")):
            continue
        # As in CUDA, a bad entry hides itself and all that follow.
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def _is_named(card: Card, name: str) -> bool:
    if name.startswith("GPU-"):
        return (card.uuid or "").removeprefix("GPU-").startswith(name.removeprefix("GPU-"))
    return card.index == name


def _why_unusable(cards: Sequence[Card], visible: list[Card], listed: str | None) -> str | None:
    remarks = []
    if len(visible) < len(cards):
        remarks.append(f"CUDA_VISIBLE_DEVICES hides {len(cards) - len(visible)}")
    if "MIG-" in (listed or ""):
        remarks.append("it names a MIG instance, which only a pool under accelerators can lease")
    if split := [card.index for card in visible if card.in_mig_mode]:
        remarks.append(f"GPU {', '.join(split)} is in MIG mode, which matrixkit does not lease")
    return "; ".join(remarks) or None


def _fault(card: Card) -> str:
    return f"GPU {card.index} is faulty (nvidia-smi says: {card.fault})"


def _device(card: Card) -> Device:
    return Device(
        pool="gpu",
        id=card.index,
        uuid=card.uuid,
        model=card.name,
        memory_mib=card.total_mib,
        driver=card.driver,
    )
