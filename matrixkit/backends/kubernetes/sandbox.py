"""A job in a pod. It has the supervisor that a Docker container has, reached through the relay."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import chain

from matrixkit.agent.processes import ProcessInfo
from matrixkit.backends.kubernetes.api import RESIZE, STDOUT, ApiError, Exec
from matrixkit.backends.kubernetes.manifest import CELL, RELAY, relay_command
from matrixkit.backends.kubernetes.pod import SILENT_SECONDS, Pod, state_of
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.docker import inside, payload
from matrixkit.executors.protocol import Exit, Folder, Job, Process, Sandbox, Shell, ShellRequest
from matrixkit.executors.running import Reports
from matrixkit.model.errors import MachineError

# Makes a job's program. With words, they run in place of its script.
Program = Callable[[Job, Sequence[str]], bytes]
_END_OF_ARCHIVE = bytes(1024)


class PodProcess(Process):
    def __init__(self, pod: Pod, program: bytes) -> None:
        self._pod = pod
        pod.starts += 1
        self._number = str(pod.starts)
        self.reports = Reports()
        self._received = 0
        self._is_stopping = self._is_killed = False
        self._failure: MachineError | None = None
        self._stream = pod.execute(RELAY, relay_command("start", self._number))
        try:
            self._stream.send_all([program])
            # Its first sign of life says that the program has arrived whole.
            first = next(self._stream.frames(), None)
            if first is None:
                raise MachineError(f"the relay in the pod {pod.name} failed", cause="kubernetes")
        except MachineError as error:
            self._stream.close()
            raise pod.explain(error) from None
        # Channels overtake each other and writes are joined, so it may hold output or reports.
        self._frames: Iterator[tuple[int, bytes]] = chain([first], self._stream.frames())
        self._output = self._follow()

    def read(self) -> bytes:
        return next(self._output, b"")

    def _follow(self) -> Iterator[bytes]:
        """Yield the log. After a broken connection, it goes on from where it was."""
        while not self._is_killed:
            with closing(self._stream), suppress(ApiError):
                yield from self._read_stream()
                if self.reports.get("log-size") == str(self._received):
                    return
            if self._is_killed or self._pod.released.wait(0.2):
                return
            try:
                if self._has_died_unheard():
                    return
                following = relay_command("follow", self._number, str(self._received))
                self._stream = self._pod.execute(RELAY, following)
                self._frames = self._stream.frames()
            except MachineError as error:
                self._failure = error
                return

    def _read_stream(self) -> Iterator[bytes]:
        self._stream.allow_silence(SILENT_SECONDS)
        self.reports = Reports()
        said = bytearray()
        idle_after_end = 0
        for channel, data in self._frames:
            if channel == STDOUT:
                self._received += len(data)
                yield data
            elif said or data.strip():
                said += data
            else:
                idle_after_end += self._has_died_unheard()
                if self._pod.loss or idle_after_end > 1:
                    return
        self.reports.add(said)

    def _has_died_unheard(self) -> bool:
        """Whether its container has ended with no output, perhaps before it took the job."""
        return not self._received and "terminated" in state_of(self._pod.latest, CELL)

    def stop(self) -> None:
        def send() -> None:
            with suppress(MachineError):
                self._pod.relay("stop")

        self._is_stopping = True
        threading.Thread(target=send, daemon=True).start()

    def kill(self) -> None:
        """Stop listening. Its processes go with the Job, which is deleted next."""
        self._is_killed = True
        self._stream.close()

    def processes(self) -> list[ProcessInfo]:
        return inside.parse_processes(self._in_cell(inside.LIST_PROCESSES))

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        self._in_cell(inside.signal_script(pids, names))

    def _in_cell(self, script: str) -> bytes:
        with suppress(MachineError):
            return self._pod.run(CELL, ["sh", "-c", f"{script}; true"])
        return b""

    def wait(self) -> Exit:
        """Return the supervisor's own word. No state of the pod's can pass for it."""
        if self._failure:
            raise self._failure
        reports = self.reports
        if problem := reports.get("problem"):
            return Exit(None, problem=problem)
        status = reports.get("exit")
        if status is not None and (self._is_stopping or reports.get("stopped") is None):
            out_of_memory = reports.get("oom_kill") not in (None, "0")
            return Exit(int(status), out_of_memory, seconds=reports.timestamps.seconds)
        problem = f"the pod {self._pod.name} ended before its script did"
        error = self._pod.explain(MachineError(problem, cause="kubernetes", transient=True))
        # The kernel may kill all of a container's processes at once.
        if state_of(self._pod.latest, CELL).get("terminated", {}).get("reason") == "OOMKilled":
            return Exit(137, out_of_memory=True)
        raise error


class PodSandbox(Sandbox):
    def __init__(self, pod: Pod, job: Job, program: Program) -> None:
        self._pod = pod
        self._job = job
        self._program = program
        self._started = PodProcess(pod, program(job, ())) if job.script else None

    @property
    def process(self) -> PodProcess:
        assert self._started
        return self._started

    def close(self) -> None:
        if self._started:
            self._started.kill()

    def collect(self, writer: ArtifactWriter, folder: Folder = "artifacts") -> None:
        inside.extract_artifacts(self._archive(folder), writer, folder)

    def output(self) -> Iterator[bytes]:
        return self._archive("output")

    def _archive(self, folder: Folder) -> Iterator[bytes]:
        reports = self.process.reports
        # The supervisor names each folder that is not empty.
        if reports.get("exit") is not None and reports.get(folder) is None:
            return
        end = b""
        for chunk in self._pod.output_of(RELAY, relay_command("pack", folder)):
            end = (end + chunk)[-len(_END_OF_ARCHIVE) :]
            yield chunk
        # Some clusters drop the last output of a command.
        if end != _END_OF_ARCHIVE:
            raise MachineError(
                f"the {folder} arrived incomplete", cause="kubernetes", transient=True
            )

    def report(self) -> list[str]:
        return self.process.reports.lines

    @contextmanager
    def shell(self, request: ShellRequest) -> Iterator[Shell]:
        job = replace(self._job, script=request.script, env={**request.env, **self._job.env})
        keeper = PodProcess(self._pod, self._program(job, payload.WAIT_FOR_SHELL))
        try:
            inside.await_shell(keeper)
            command = payload.shell_command(request.script)
            running = self._pod.execute(CELL, command, tty=request.terminal is not None)
            with closing(running):
                yield _PodShell(running, request)
        finally:
            keeper.stop()
            while keeper.read():
                pass


class _PodShell(Shell):
    def __init__(self, running: Exec, request: ShellRequest) -> None:
        self.script_command = payload.script_command(request.script)
        self._running = running
        running.allow_silence(None)
        if request.terminal:
            self.resize(request.terminal)
        self.write(b"\n")

    def read(self) -> bytes:
        with suppress(ApiError):
            for _, data in self._running.frames():
                return data
        return b""

    def write(self, data: bytes) -> None:
        with suppress(ApiError):
            self._running.send(data)

    def end_input(self) -> None:
        with suppress(ApiError):
            self._running.send_all(())

    def resize(self, size: os.terminal_size) -> None:
        with suppress(ApiError):
            self._running.send(
                json.dumps({"Width": size.columns, "Height": size.lines}).encode(), RESIZE
            )

    def status(self) -> int:
        if self._running.exit_code is None:
            raise MachineError("the connection to the shell broke", cause="kubernetes")
        return self._running.exit_code
