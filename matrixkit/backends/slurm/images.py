"""Images as Apptainer's files. They are pulled here, since compute nodes often have no network."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from matrixkit.agent.files import read_chunks, sha256
from matrixkit.agent.log import tail
from matrixkit.agent.supervise import Limits, Monitor, Stop, supervise
from matrixkit.backends.slurm.node.request import Image
from matrixkit.backends.slurm.node.tree import run
from matrixkit.executors.host import trees
from matrixkit.executors.host.system import HostProcess
from matrixkit.executors.protocol import Snapshot, Task
from matrixkit.model.errors import MachineError, StoppedError, UnavailableError
from matrixkit.model.text import digest, one_line

# As with Docker, a registry on this machine may do without TLS.
_LOOPBACK = re.compile(r"(?:localhost|127\.\d+\.\d+\.\d+)(?::\d+)?/")
_TRANSIENT_ERRORS = re.compile(
    r"toomanyrequests|\b(?:429|50[0234]) [A-Z]|EOF|connection reset", re.I
)
_EXPORT = re.compile(r'^export (BASH_ENV|PIP_CONSTRAINT|UV_CONSTRAINT)="\$\{\w+:-"(.*)"\}"$', re.M)


def apptainer() -> str:
    found = shutil.which("apptainer")
    if found is None:
        fix = "install it or load its module, or remove image to run without a container"
        raise UnavailableError("apptainer is not on PATH", fix, cause="slurm")
    return os.path.abspath(found)


class Images:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, reference: str) -> Snapshot | None:
        found = _pointed_at(self._pointer(reference))
        return found if found and self.path(found.id).exists() else None

    def with_id(self, image_id: str) -> Snapshot:
        """Find the image that a repro names. An id says nothing about where to pull from."""
        if not self.path(image_id).exists():
            problem = f"the cluster has no image {image_id}"
            raise UnavailableError(problem, "name one that is in a registry", cause="pull")
        for pointer in self.folder.glob("*.latest"):
            pulled = _pointed_at(pointer)
            if pulled and pulled.id == image_id:
                return self._base(image_id, pulled.pullable)
        return self._base(image_id, None)

    def path(self, image_id: str) -> Path:
        return self.folder / f"{image_id.removeprefix('sha256:')}.sif"

    def image(self, image_id: str) -> Image:
        sif = self.path(image_id)
        return Image(apptainer(), sif, json.loads(sif.with_suffix(".env").read_text()))

    def pull(self, reference: str, task: Task, limit: float | None) -> Snapshot:
        self.folder.mkdir(parents=True, exist_ok=True)
        name, _, pin = reference.partition("@")
        repository = re.sub(r":[^:/]+$", "", name)
        # Apptainer refuses a tag beside a digest.
        source = f"docker://{repository}@{pin}" if pin else f"docker://{name}"
        draft = self.folder / f"{secrets.token_hex(8)}.draft"
        try:
            insecure = ["--no-https"] if _LOOPBACK.match(name) else []
            _run_pull([apptainer(), "pull", *insecure, str(draft), source], task, limit)
            about = json.loads(run(apptainer(), "inspect", "--all", draft))["data"]["attributes"]
            # Apptainer does not say which digest a tag stood for.
            image_id = pin or f"sha256:{sha256(read_chunks(draft))}"
            env = dict(_EXPORT.findall("\n".join(about["environment"].values())))
            self.path(image_id).with_suffix(".env").write_text(json.dumps(env))
            # Jobs may be running from the one that is there, which is the same.
            if not self.path(image_id).exists():
                draft.rename(self.path(image_id))
        finally:
            trees.remove(draft)
        base = self._base(image_id, f"{repository}@{pin}" if pin else None)
        # Earlier releases read this file too, and take no field that they do not know.
        stored = {"id": base.id, "created": base.created, "pullable": base.pullable}
        self._pointer(reference).write_text(json.dumps(stored))
        return base

    def remove_all_but(self, image_ids: Iterable[str], *, dry_run: bool) -> list[str]:
        """Remove the other images, and the drafts of failed pulls. Returns the images' names."""
        unused = sorted(set(self.folder.glob("*.sif")) - set(map(self.path, image_ids)))
        if not dry_run:
            for path in (*unused, *self.folder.glob("*.draft")):
                path.unlink()
                for note in (path.with_suffix(".env"), *self.folder.glob(f"{path.stem}.*.names")):
                    note.unlink(missing_ok=True)
        return [f"image {path.stem[:12]}" for path in unused]

    def _base(self, image_id: str, pullable: str | None) -> Snapshot:
        return Snapshot(image_id, created=self.path(image_id).stat().st_mtime, pullable=pullable)

    def _pointer(self, reference: str) -> Path:
        return self.folder / f"{digest(reference)}.latest"


def _pointed_at(pointer: Path) -> Snapshot | None:
    try:
        return Snapshot(**json.loads(pointer.read_text()))
    except (OSError, ValueError):
        return None


def _run_pull(command: list[str], task: Task, limit: float | None) -> None:
    scratch = Path(tempfile.mkdtemp(prefix="matrixkit-"))
    process = HostProcess(command, scratch, {**os.environ, "TMPDIR": str(scratch)}, scratch, ())
    try:
        stop = supervise(Monitor(process, task.log, Limits(limit), task.cancel, str))
        if stop is Stop.CANCELLED:
            raise StoppedError
        if stop:
            raise MachineError("the pull did not end in time", "raise setup_timeout", cause="pull")
        if process.wait().code == 0:
            return
    finally:
        process.close()
    said = one_line(tail(task.log.path, 2000).rpartition("FATAL:")[2], 500)
    problem = f"cannot pull {command[-1].removeprefix('docker://')}: {said}"
    if _TRANSIENT_ERRORS.search(said):
        raise MachineError(problem, cause="pull", transient=True)
    fix = "check the name; the image must be in a registry, which may need apptainer registry login"
    raise UnavailableError(problem, fix, cause="pull")
