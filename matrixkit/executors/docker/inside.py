"""What is alike in every container that has our supervisor, whether Docker's or a pod's."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress

from matrixkit.agent.processes import ProcessInfo, from_proc
from matrixkit.executors.artifacts import ArtifactWriter, ChunkReader
from matrixkit.executors.docker.payload import SHELL_READY
from matrixkit.executors.protocol import Folder, Process
from matrixkit.model.errors import MachineError

LIST_PROCESSES = 'for p in /proc/[0-9]*; do cat "$p/stat" "$p/cmdline"; printf "\\036"; done'


def parse_processes(listing: bytes) -> list[ProcessInfo]:
    """Read what LIST_PROCESSES printed, and keep the job's own."""
    found = []
    for entry in listing.decode(errors="replace").split("\x1e"):
        stat, _, command_line = entry.partition("\n")
        with suppress(ValueError):
            found.append(from_proc(stat, command_line))
    ours = {process.pid for process in found if '"$size")" matrixkit' in process.command}
    ours |= {process.pid for process in found if LIST_PROCESSES in process.command}
    # The supervisor's clock starts a `sleep`.
    ours |= {process.pid for process in found if process.parent in ours - {1}}
    # With the host's pid namespace, other programs' processes are listed too.
    return [process for process in found if process.pid not in ours] if 1 in ours else []


def signal_script(pids: Sequence[int], names: Sequence[str]) -> str:
    return "; ".join(f"kill -{name} {' '.join(map(str, pids))}" for name in names)


def await_shell(process: Process) -> None:
    """Wait until a job that runs WAIT_FOR_SHELL is ready for one."""
    output = b""
    while SHELL_READY not in output:
        if not (more := process.read()):
            why = process.wait().problem or output.decode(errors="replace")
            raise MachineError(f"cannot open a shell: {why}", cause="script")
        output += more


def extract_artifacts(chunks: Iterator[bytes], writer: ArtifactWriter, folder: Folder) -> None:
    """Give the writer the files in a tar stream of one folder. The stream may be empty."""
    stream = io.BufferedReader(ChunkReader(chunks))
    if not stream.peek(1):
        return
    try:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                _extract(archive, member, writer)
    except tarfile.TarError:
        problem = f"the {folder} arrived incomplete"
        raise MachineError(problem, "run it again", cause="daemon", transient=True) from None
    # tarfile stops at the first sign of an end, and only the stream knows if that was one.
    for _ in chunks:
        pass


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, artifacts: ArtifactWriter) -> None:
    name = member.name.partition("/")[2]
    if member.islnk():
        artifacts.add_copy(name, member.linkname.partition("/")[2])
    elif name and member.isfile() and (content := archive.extractfile(member)):
        artifacts.add(name, content)
    elif not member.isdir():
        artifacts.leave_out(name)
