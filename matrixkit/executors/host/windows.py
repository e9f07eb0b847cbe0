"""Host jobs on Windows, where a Job Object does the work of the host supervisor."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import os
import re
import stat
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from matrixkit.agent.processes import ProcessInfo
from matrixkit.agent.windows import JobObject, program_of
from matrixkit.executors.protocol import Exit, Shell
from matrixkit.model.errors import UsageError

SCRIPTS, SITE_PACKAGES = "Scripts", "Lib/site-packages"
# Without these, programs cannot load their libraries, open a socket or find a compiler.
_OF_THE_SYSTEM = re.compile(
    r"SYSTEM(ROOT|DRIVE)|WINDIR|COMSPEC|PATHEXT|OS|(COMMON)?PROGRAM(FILES(\(\w+\))?|W6432|DATA)"
    r"|ALLUSERSPROFILE|PROCESSOR_[A-Z0-9]+|NUMBER_OF_PROCESSORS|USER(NAME|DOMAIN)|COMPUTERNAME"
)


class HostProcess:
    def __init__(
        self,
        command: Sequence[str],
        workdir: Path,
        env: Mapping[str, str],
        scratch: Path,
        locks: Sequence[int],
        *,
        leftovers: Sequence[Path] = (),
    ) -> None:
        """Its locks and scratch folder stay with us, as the job cannot outlive this process.

        Nothing else does either, so after a kill the `leftovers` wait for the next run.
        """
        self._job = JobObject()
        self._leader: subprocess.Popen[bytes] | None = None
        self._problem: str | None = None
        # Names have no case, and of two that are alike the later must count.
        env = {name.upper(): value for name, value in env.items()}
        if not workdir.is_dir():
            self._problem = f"the workdir {workdir} does not exist"
        elif not (program := _find(command[0], env["PATH"])):
            self._problem = f"there is no {command[0]} on PATH; install it, or set shell"
        else:
            self._start([program, *command[1:]], workdir, env)

    def _start(self, command: list[str], workdir: Path, env: Mapping[str, str]) -> None:
        self._leader = subprocess.Popen(
            command,
            cwd=workdir,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            # With a hidden console of its own, it is out of reach of our Ctrl-C.
            creationflags=JobObject.SUSPENDED | subprocess.CREATE_NO_WINDOW,
        )
        try:
            self._job.adopt(self._leader.pid)
        except OSError:
            self._leader.kill()
            raise
        self._watcher = threading.Thread(target=self._end_with, args=[self._leader], daemon=True)
        self._watcher.start()

    def _end_with(self, leader: subprocess.Popen[bytes]) -> None:
        leader.wait()
        # Output may still be on its way through a filter.
        deadline = time.monotonic() + 2
        while self._job.pids() and time.monotonic() < deadline:
            time.sleep(0.02)
        self._job.terminate()

    def read(self) -> bytes:
        output = self._leader and self._leader.stdout
        return output.read(1 << 16) if output else b""

    def stop(self) -> None:
        """Kill the job. Windows has no request to stop that every program understands."""
        self._job.terminate()

    kill = stop

    def processes(self) -> list[ProcessInfo]:
        programs = {pid: program_of(pid) for pid in self._job.pids()}
        return [ProcessInfo(pid, 0, "R", program, "") for pid, program in programs.items()]

    def send_signal(self, pids: Sequence[int], *names: str) -> None:
        """Do nothing: only Python processes are signalled, and `processes` marks none as such."""

    def wait(self) -> Exit:
        return Exit(self._leader.wait()) if self._leader else Exit(None, problem=self._problem)

    def close(self) -> None:
        """End the job, and wait until its last process has ended."""
        self.stop()
        if self._leader and self._leader.stdout:
            self._watcher.join()
            while self._job.pids():
                time.sleep(0.02)
            self._leader.stdout.close()
        self._job.close()


def _find(name: str, path: str) -> str | None:
    """Search the job's PATH. Windows would search ours, and look beside our Python first."""
    folders = [Path(folder) for folder in path.split(os.pathsep) if folder]
    if name in ("bash", "sh"):
        # Git's goes first, as the bash in System32 starts a Linux machine.
        gits = [folder.parent / "bin" for folder in folders if (folder / "git.exe").exists()]
        folders = [*gits, *folders]
    candidates = (folder / f"{name}.exe" for folder in folders)
    return next((str(each) for each in candidates if os.path.lexists(each)), None)


def user_environment(home: Path, scratch: Path) -> dict[str, str]:
    data = {"APPDATA": home / "AppData/Roaming", "LOCALAPPDATA": home / "AppData/Local"}
    for folder in data.values():
        folder.mkdir(parents=True, exist_ok=True)
    return {
        **{name: value for name, value in os.environ.items() if _OF_THE_SYSTEM.fullmatch(name)},
        **{name: str(folder) for name, folder in data.items()},
        **dict.fromkeys(("HOME", "USERPROFILE"), str(home)),
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch)),
        # Logs are UTF-8, where Python would write the ANSI code page to a pipe.
        "PYTHONIOENCODING": "utf-8",
    }


def detached(locks: Sequence[int]) -> dict[str, Any]:
    """Return Popen's options. A lock belongs to one process here, and cannot be handed on."""
    return {"creationflags": subprocess.CREATE_NO_WINDOW}


def link_folder(link: Path, folder: Path) -> None:
    """Make a junction, as a symbolic link takes a privilege."""
    _winapi.CreateJunction(str(folder), str(link))


def remove_file(path: str | Path) -> None:
    try:
        os.unlink(path)
    except PermissionError:
        # Git's objects, for one, are read-only.
        os.chmod(path, stat.S_IWRITE)
        os.unlink(path)


def open_shell(*_: object) -> AbstractContextManager[Shell]:
    raise UsageError("a shell cannot be opened on Windows")
