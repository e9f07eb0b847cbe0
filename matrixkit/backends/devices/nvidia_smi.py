"""Running nvidia-smi, and reading what it prints."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct

from matrixkit.agent.system import System
from matrixkit.model.errors import MachineError
from matrixkit.model.text import one_line

# Under WSL2 this folder is not on root's PATH, nor on that of an SSH login.
_WSL_PROGRAM = "/usr/lib/wsl/lib/nvidia-smi"
_FIELDS = (
    *("index", "uuid", "name", "memory.total", "memory.used"),
    *("mig.mode.current", "pstate", "pci.bus_id"),
)
_PROCESS_FIELDS = "gpu_uuid,pid,process_name,used_gpu_memory"
_CSV = "--format=csv,noheader,nounits"
_NOT_SUPPORTED, _NO_DEVICES, _CORRUPT_INFOROM = 3, 6, 14
_ANSWER_SECONDS = 30
_FAULT = re.compile(r"GPU requires reset|GPU is lost|Unknown Error|ERR!")
_LOST = re.compile(r"Unable to (?:determine|detect) the device handle for .*", re.IGNORECASE)
# A Jetson Orin's has no prefix.
_UUID = re.compile(r"GPU-\S+|[0-9a-f]{8}-[0-9a-f-]+")


class Card(Struct, frozen=True):
    index: str
    uuid: str | None = None
    name: str = ""
    total_mib: int | None = None
    used_mib: int | None = None
    in_mig_mode: bool = False
    bus_id: str = ""
    driver: str | None = None
    # What nvidia-smi says is wrong with it.
    fault: str | None = None


class Listing(Struct, frozen=True):
    cards: tuple[Card, ...] = ()
    # A line for each card that nvidia-smi knows of but cannot reach.
    lost: tuple[str, ...] = ()
    # Any other complaint that came with the cards, such as one about a corrupt infoROM.
    warning: str | None = None


class Process(Struct, frozen=True):
    gpu_uuid: str
    pid: str
    name: str
    used_mib: int | None


class _Answer(Struct, frozen=True):
    status: int
    output: str
    errors: str

    @property
    def text(self) -> str:
        return f"{self.output}\n{self.errors}"

    @property
    def succeeded(self) -> bool:
        return self.status in (0, _CORRUPT_INFOROM)

    def error(self) -> MachineError:
        return broken(f"{self.text} (status {self.status})")


class NvidiaSmi:
    """Each question raises MachineError if the driver does not work."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._version_field = "driver_version"

    @cached_property
    def program(self) -> str | None:
        for program in ("nvidia-smi", _WSL_PROGRAM):
            if self._system.has_program(program):
                return program
        return None

    def listing(self) -> Listing:
        answer = self._query_cards()
        cards = _read_cards(answer.output)
        lost = tuple(dict.fromkeys(map(one_line, _LOST.findall(answer.text))))
        if lost and not cards:
            cards = self._cards_one_by_one()
        if not cards and answer.status not in (0, _NO_DEVICES):
            raise answer.error()
        warning = None
        if found := re.search(r"WARNING: (.*)", answer.text):
            warning = one_line(found[1])
        elif answer.status and cards and not lost:
            warning = f"it exits with status {answer.status}"
        return Listing(cards, lost, warning)

    def processes(self, uuids: Sequence[str]) -> list[Process] | None:
        """The compute processes on these cards. None if the platform cannot list them."""
        query = (f"--query-compute-apps={_PROCESS_FIELDS}", _CSV)
        answer = self._run(*query)
        if answer.status == _NOT_SUPPORTED or re.match(r"\W*not supported", answer.text, re.I):
            return None
        if not answer.succeeded:
            # One broken card can fail a query that includes it.
            answer = self._run(*query, f"--id={','.join(uuids)}")
        if not answer.succeeded and not answer.output.startswith("GPU-"):
            raise answer.error()
        rows = [line.strip().split(", ") for line in answer.output.splitlines()]
        return [
            Process(row[0], row[1], ", ".join(row[2:-1]), _number(row[-1]))
            for row in rows
            if len(row) >= 4 and row[0] in uuids
        ]

    def process_types(self) -> dict[str, set[str]]:
        """By process id: C for compute, G for graphics, or C+G. The CSV has no such field."""
        types: dict[str, set[str]] = {}
        report = self._run("-q", "-d", "PIDS").output
        for pid, kind in re.findall(r"Process ID\s*: (\d+)\s+Type\s*: (\S+)", report):
            types.setdefault(pid, set()).add(kind)
        return types

    def state(self, uuids: Sequence[str]) -> str:
        """The usual table, or why there is none."""
        try:
            return self._run(f"--id={','.join(uuids)}").text.strip()
        except MachineError as error:
            return error.problem

    def _query_cards(self, *options: str) -> _Answer:
        field = self._version_field
        answer = self._run(f"--query-gpu={','.join((*_FIELDS, field))}", _CSV, *options)
        # Drivers before 595 lack the new field, and later ones may drop the old.
        is_gone = re.search(r"not a valid field|has been deprecated", answer.text)
        if is_gone and field == "driver_version":
            newer = self._run(f"--query-gpu={','.join(_FIELDS)},kmd_version", _CSV, *options)
            if _read_cards(newer.output):
                self._version_field = "kmd_version"
                return newer
        return answer

    def _cards_one_by_one(self) -> tuple[Card, ...]:
        """Some drivers list no card at all when one has fallen off the bus."""
        cards: dict[str, Card] = {}
        # The lost card may have left the bus's own list too.
        for index in range(count_on_pci_bus(self._system) + 1):
            for card in _read_cards(self._query_cards(f"--id={index}").output):
                cards[card.index] = card
        return tuple(cards.values())

    def _run(self, *arguments: str) -> _Answer:
        try:
            done = self._system.run([self.program or "nvidia-smi", *arguments], _ANSWER_SECONDS)
        except OSError as error:
            raise broken(str(error)) from None
        if done is None:
            raise broken(f"it gave no answer in {_ANSWER_SECONDS} s")
        return _Answer(*done)


def count_on_pci_bus(system: System) -> int:
    """NVIDIA's GPUs: not its sound cards and bridges, nor those set aside for virtual machines."""
    return sum(
        function["vendor"] == "0x10de"
        and function["class"].startswith("0x03")
        and function["driver"] != "vfio-pci"
        for function in system.pci_functions()
    )


def broken(detail: str) -> MachineError:
    return MachineError(
        f"nvidia-smi does not work: {one_line(detail)}",
        "repair the driver or restart the machine",
        cause="device",
    )


def _read_cards(output: str) -> tuple[Card, ...]:
    rows = [[field.strip() for field in line.split(", ")] for line in output.splitlines()]
    # Warnings come on the same stream.
    return tuple(_read_card(row) for row in rows if row[0].isdigit())


def _read_card(row: list[str]) -> Card:
    whole_row = one_line(", ".join(row))
    if len(row) != len(_FIELDS) + 1:
        return Card(row[0], fault=whole_row)
    index, uuid, name, total, used, mig, _, bus_id, driver = row
    has_uuid = _UUID.fullmatch(uuid)
    fault = None
    if found := _FAULT.search(whole_row):
        fault = found[0]
    elif not has_uuid:
        fault = whole_row
    return Card(
        index=index,
        uuid=uuid if has_uuid else None,
        name=name,
        total_mib=_number(total),
        used_mib=_number(used),
        in_mig_mode=mig == "Enabled",
        bus_id=bus_id.upper(),
        driver=driver if driver[:1].isdigit() else None,
        fault=fault,
    )


def _number(text: str) -> int | None:
    """Any field may read [N/A] or the like."""
    return int(text) if text.isdigit() else None
