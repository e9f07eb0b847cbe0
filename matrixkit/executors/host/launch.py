"""Running one job in a slot."""

from __future__ import annotations

import getpass
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.environment import constraint_variables, job_environment, pipefail_startup
from matrixkit.executors.host import trees
from matrixkit.executors.host.caches import Caches, lies_in
from matrixkit.executors.host.process import HostProcess
from matrixkit.executors.host.slot import Slot
from matrixkit.executors.protocol import Job, Running, Snapshot
from matrixkit.model.errors import MachineError


class _RunningOnHost(HostProcess):
    def __init__(self, slot: Slot, job: Job, caches: Caches, scratch: Path) -> None:
        assert job.script is not None
        assert slot.lock is not None
        self._slot = slot
        # The job's own, until it is committed.
        self.snapshot = job.snapshot
        self._artifacts = slot.folder / "artifacts"
        self._caches = {
            name: caches.attach(name, path, slot.live)
            for name, path in sorted(job.settings.caches.items(), key=lambda cache: cache[1])
        }
        trees.remove(self._artifacts)
        self._artifacts.mkdir()
        workspace = slot.live / "workspace"
        hub_cache = job.ambient.hub_cache
        env = {
            **_basic_environment(slot, job, scratch),
            **job_environment(
                job,
                workspace=str(workspace),
                artifacts=str(self._artifacts),
                hub_cache=str(hub_cache) if hub_cache else None,
                caches={name: str(path) for name, path in self._caches.items()},
            ),
            "CUDA_VISIBLE_DEVICES": ",".join(job.attachment.gpus),
            **job.attachment.env,
        }
        script, startup = slot.folder / "script", slot.folder / "bash-env"
        script.write_text(job.script.text, encoding="utf-8", errors="surrogateescape")
        if job.script.pipefail:
            startup.write_text(pipefail_startup(env.get("BASH_ENV")), encoding="utf-8")
            env["BASH_ENV"] = str(startup)
        if job.settings.constraints:
            (scratch / "constraints.txt").write_text("\n".join(job.settings.constraints))
            env |= constraint_variables(str(scratch / "constraints.txt"), env)
        command = [*job.script.program, str(script), *job.script.args]
        super().__init__(command, workspace / job.workdir, env, scratch, (slot.lock, *job.locks))

    def collect(self, artifacts: ArtifactWriter) -> None:
        for parent, folders, files in os.walk(self._artifacts):
            for path in sorted(Path(parent, name) for name in (*folders, *files)):
                name = path.relative_to(self._artifacts).as_posix()
                if path.is_symlink() or not (path.is_file() or path.is_dir()):
                    artifacts.leave_out(name)
                elif not os.access(path, os.R_OK):
                    artifacts.leave_out(name, "it cannot be read")
                elif path.is_file():
                    with path.open("rb") as content:
                        artifacts.add(name, content)

    def site_listing(self) -> list[str]:
        lines = []
        live = self._slot.live
        for venv in ("workspace/.venv", "venv"):
            for path in sorted(live.glob(f"{venv}/lib/python*/site-packages/*.*-info")):
                # What came with the virtual environment is as old as the base.
                is_seed = (self._slot.base_tree / path.relative_to(live)).exists()
                lines.append(f"package {int(not is_seed)} {path.name}")
                with suppress(OSError, ValueError):
                    lines.append(f"direct {path.name} {(path / 'direct_url.json').read_text()}")
        return lines

    def commit(self, key: str, seconds: float) -> Snapshot:
        for path in self._caches.values():
            if path.is_symlink() and lies_in(path, self._slot.live):
                path.unlink()
        self.snapshot = self._slot.save(key, self.snapshot, seconds)
        return self.snapshot


@contextmanager
def launch(slot: Slot, job: Job, caches: Caches) -> Iterator[Running]:
    slot.begin(job.snapshot)
    if job.files is not None:
        trees.lay(job.files, slot.live / "workspace")
    with ExitStack() as stack:
        # Outside the slot, whose path is too long for the sockets that multiprocessing puts here.
        scratch = Path(tempfile.mkdtemp(prefix="matrixkit-"))
        stack.callback(trees.remove, scratch)
        stack.callback(trees.remove, slot.folder / "artifacts")
        running = _RunningOnHost(slot, job, caches, scratch)
        stack.callback(_clear_up, slot, running, job.ambient.hub_cache)
        stack.callback(running.close)
        yield running


def _clear_up(slot: Slot, running: _RunningOnHost, hub_cache: Path | None) -> None:
    """A job may have left checkpoints, a saved token, or folders that resist `rm -rf`."""
    # The next job's `begin` tries again, and reports what is wrong.
    with suppress(OSError, MachineError):
        slot.restore(running.snapshot)
    if hub_cache is not None and os.geteuid() == 0:
        with suppress(OSError):
            trees.give_to_owner(hub_cache)


def _basic_environment(slot: Slot, job: Job, scratch: Path) -> dict[str, str]:
    """What an image would provide."""
    venv = slot.live / "venv"
    # A tool from the user's own environment would import the user's own copy of the code.
    others = {os.environ.get("VIRTUAL_ENV"), sys.prefix if sys.prefix != sys.base_prefix else None}
    hidden = {os.path.join(prefix, "bin") for prefix in others if prefix}
    path = [
        folder for folder in os.get_exec_path() if folder not in hidden and os.path.isabs(folder)
    ]
    user = str(os.getuid())
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    inherited = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "SSL_CERT_DIR")
    return {
        "LANG": "C.UTF-8",
        **{name: os.environ[name] for name in inherited if name in os.environ},
        **{name: str(bundle) for name, bundle in job.ambient.ca_files.items()},
        "PATH": os.pathsep.join([str(venv / "bin"), *path]),
        "VIRTUAL_ENV": str(venv),
        "HOME": str(slot.live / "home"),
        "TMPDIR": str(scratch),
        "USER": user,
        "LOGNAME": user,
        # The slot lies inside the user's checkout, which git must not find from the copy.
        "GIT_CEILING_DIRECTORIES": str(slot.folder),
    }
