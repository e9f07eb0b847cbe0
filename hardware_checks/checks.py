"""The checks. Each returns what it saw, or raises CheckError or CannotCheckError."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hardware_checks.jobs import Job, Place, Project, require
from hardware_checks.machine import Machine, nvidia_smi

# More than the quarter of a GPU's memory that matrixkit takes as a sign of a job.
_LARGE_SHARE = 0.3


class CannotCheckError(Exception):
    """This machine lacks what the check needs."""


@dataclass(frozen=True)
class Checks:
    project: Project
    machine: Machine
    place: Place

    def detection(self) -> str:
        expected = self.machine.devices
        everything = self._cell("everything", devices="all")
        seen = self._finish(everything)
        require(set(seen) == set(expected.identities), f"it saw {seen}, not {expected.identities}")
        nothing = self._cell("nothing", accelerator="none")
        require(not self._finish(nothing), "a cell that leased no device saw one")
        return f"a cell saw all {expected.count}, and one that leased none saw none"

    def computation(self) -> str:
        job = self._cell("computation")
        self._finish(job)
        require(job.seen().count == 1, f"a cell that asked for one device saw {job.seen().count}")
        tool = "a PTX kernel" if self.machine.kind == "gpu" else "JAX"
        return f"{tool} gave the same numbers as the CPU"

    def different_devices(self) -> str:
        if self.machine.devices.count < 2:
            raise CannotCheckError("this machine has one device")
        first, second = self._cell("first"), self._cell("second")
        # Neither ends before both have computed, so they hold their devices at the same time.
        shared = set(first.seen().identities) & set(second.seen().identities)
        require(not shared, f"both cells saw {sorted(shared)}")
        self._finish(first)
        self._finish(second)
        return "each saw only the device that it had leased"

    def one_at_a_time(self) -> str:
        holder, follower = self._holder_and_follower()
        self._finish(holder)
        self._finish(follower)
        return "the second waited for the first"

    def foreign_process(self) -> str:
        if self.machine.kind != "gpu":
            raise CannotCheckError("matrixkit watches only NVIDIA GPUs for other programs")
        held = self.machine.devices.identities[0]
        foreign, evidence = self._start_foreign_process(held)
        if self.machine.devices.count > 1:
            seen = self._finish(self._cell("beside"))
            require(held not in seen, "a cell was given the other program's GPU")
        waiter = self._cell("waiter", devices="all")
        waiter.require_waiting_for("is used by")
        require(foreign.is_alive, "the other program was ended")
        foreign.finish()
        self._finish(waiter)
        beside = "one cell took another GPU, and " if self.machine.devices.count > 1 else ""
        return f"{beside}a cell that needed it waited; the program was known by {evidence}"

    def killed_cell(self) -> str:
        holder, follower = self._holder_and_follower()
        holder.send_command("die")
        status = self.project.result(holder)["status"]
        require(status in ("failed", "error"), f"the killed cell's status is {status}")
        self._finish(follower)
        return "the next cell computed on it"

    def killed_matrixkit(self) -> str:
        holder, follower = self._holder_and_follower()
        holder.process.kill()
        follower.wait_until(lambda: follower.is_alive, "start")
        require(not holder.is_alive, "the next cell started while the killed run's cell lived")
        self._finish(follower)
        return "its cell ended, and then another run's cell computed on it"

    def _cell(self, name: str, **settings: str) -> Job:
        return self.project.cell(name, self.machine.kind, self.place, **settings)

    def _finish(self, job: Job) -> list[str]:
        """Let a cell pass. Returns the devices that it saw, which must be those that it leased."""
        seen = job.seen()
        job.finish()
        leased = self.project.result(job)["device_ids"]
        is_same = seen.count == len(leased)
        if self.machine.kind == "gpu":
            is_same = set(seen.identities) == {self.machine.uuids[index] for index in leased}
        require(is_same, f"a cell that leased {leased} saw {seen.count}: {seen.identities}")
        return seen.identities

    def _holder_and_follower(self) -> tuple[Job, Job]:
        """Start a cell that holds every device, and one of another run that waits for it."""
        holder = self._cell("holder", devices="all")
        holder.seen()
        follower = self._cell("follower", devices="all")
        follower.require_waiting_for(f"for {holder.folder.name}")
        return holder, follower

    def _start_foreign_process(self, uuid: str) -> tuple[Job, str]:
        """Start a program on one GPU. Also returns how matrixkit can detect it."""
        # A machine with one GPU may be a Jetson, whose CUDA takes no UUID.
        env = {"CUDA_VISIBLE_DEVICES": f"GPU-{uuid}"} if len(self.machine.uuids) > 1 else {}
        foreign = self.project.foreign_process("foreign", "gpu", self.machine.python, env)
        foreign.seen()
        if any(uuid in row[0] for row in nvidia_smi("--query-compute-apps=gpu_uuid,pid")):
            return foreign, "its process"
        foreign.finish()
        memory = nvidia_smi("--query-gpu=uuid,memory.used")
        if not any(uuid in row[0] and row[1].isdigit() for row in memory):
            raise CannotCheckError("nvidia-smi shows neither processes nor memory here")
        foreign = self.project.foreign_process(
            "foreign", "gpu", self.machine.python, env, _LARGE_SHARE
        )
        foreign.seen()
        return foreign, "its memory alone, as nvidia-smi lists no processes here"


# By the name that --only takes: its title, and the check.
CHECKS: dict[str, tuple[str, Callable[[Checks], str]]] = {
    "detection": ("Detection", Checks.detection),
    "computation": ("A computation", Checks.computation),
    "apart": ("Two cells see different devices", Checks.different_devices),
    "turns": ("Two cells run one at a time", Checks.one_at_a_time),
    "stranger": ("Another program's device is avoided", Checks.foreign_process),
    "killed-cell": ("A killed cell's device comes free", Checks.killed_cell),
    "killed-run": ("A device comes free after `kill -9` of matrixkit", Checks.killed_matrixkit),
}
