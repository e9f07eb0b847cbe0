"""The sandboxes of all workers, as one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO

from matrixkit.agent.threads import parallel_map
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.multi_node.nodes import Nodes
from matrixkit.executors.multi_node.process import MultiNodeProcess
from matrixkit.executors.multi_node.start_gate import StartGate
from matrixkit.executors.protocol import Folder, Sandbox, Shell, ShellRequest, Snapshot


def reported_name(script_file: str, worker: int | None) -> str:
    """Give the name under which `report` has the failed commands of a worker's script."""
    return f"worker-{worker}/{script_file}" if worker else script_file


@dataclass
class MultiNodeSandbox(Sandbox):
    sandboxes: Sequence[Sandbox]
    nodes: Nodes
    # Gives the snapshot that stands for one of each worker.
    combine: Callable[[Sequence[Snapshot]], Snapshot]
    gate: StartGate | None
    # The worker that the job's failure is put down to, once it has been judged.
    culprit: int | None = None

    @cached_property
    def process(self) -> MultiNodeProcess:
        processes = [sandbox.process for sandbox in self.sandboxes]
        return MultiNodeProcess(processes, self.nodes, self.gate)

    def collect(self, writer: ArtifactWriter, folder: Folder = "artifacts") -> None:
        with self.nodes.detecting_loss():
            if len(self.sandboxes) == 1:
                self.sandboxes[0].collect(writer, folder)
                return
            for worker, sandbox in enumerate(self.sandboxes):
                sandbox.collect(_PrefixedWriter(writer, f"worker-{worker}/"), folder)

    def output(self) -> Iterator[bytes]:
        """Join the workers' outputs. The first one's comes last, so that its files stay."""
        with self.nodes.detecting_loss():
            for sandbox in reversed(self.sandboxes):
                yield from sandbox.output()

    def report(self) -> list[str]:
        """Give the first worker's report, and the others' failed commands."""
        with self.nodes.detecting_loss():
            first, *others = parallel_map(self.sandboxes, lambda each: each.report())
        lines = list(first)
        for worker, report in enumerate(others, 1):
            for line in report:
                kind, _, rest = line.partition(" ")
                if kind == "command":
                    lines.append(f"{kind} {reported_name(rest, worker)}")
        return lines

    def commit(self, key: str, seconds: float) -> Snapshot:
        with self.nodes.detecting_loss():
            snapshots = parallel_map(self.sandboxes, lambda each: each.commit(key, seconds))
        return self.combine(snapshots)

    @contextmanager
    def shell(self, request: ShellRequest) -> Iterator[Shell]:
        """Open it on the worker that brought down the rest, or else on the first."""
        sandbox = self.sandboxes[self.culprit or 0]
        with self.nodes.detecting_loss(), sandbox.shell(request) as shell:
            yield shell

    def shell_notes(self) -> list[str]:
        own = self.sandboxes[self.culprit or 0].shell_notes()
        if len(self.sandboxes) == 1:
            return own
        which = "0" if self.culprit is None else f"{self.culprit}, which failed first"
        return [
            f"of {len(self.sandboxes)} workers, this is worker {which}; the others stay idle, "
            "so a program that waits for them will hang",
            *own,
        ]


class _PrefixedWriter(ArtifactWriter):
    def __init__(self, writer: ArtifactWriter, prefix: str) -> None:
        self._writer = writer
        self._prefix = prefix
        self.warnings = writer.warnings

    def add(self, name: str, content: IO[bytes]) -> None:
        self._writer.add(self._prefix + name, content)

    def add_copy(self, name: str, of: str) -> None:
        self._writer.add_copy(self._prefix + name, self._prefix + of)

    def leave_out(self, name: str, *why: str) -> None:
        self._writer.leave_out(self._prefix + name, *why)
