"""A job with an image. Apptainer runs the same supervisor that a Docker container has.

The image's file is never changed. Each set-up step leaves a read-only layer on it, and each job
writes to a folder of its own on top of those.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import os
import posixpath
import secrets
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from matrixkit.backends.slurm.node import tree
from matrixkit.backends.slurm.node.request import Image, LaunchRequest
from matrixkit.backends.slurm.store import LAYER
from matrixkit.executors import image_files
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.docker import payload
from matrixkit.executors.docker.payload import APPTAINER_LIBRARIES, APPTAINER_RUNSCRIPT
from matrixkit.executors.environment import interactive_program
from matrixkit.executors.file_times import inside
from matrixkit.executors.host import trees, workspace
from matrixkit.executors.host.caches import JobCaches
from matrixkit.executors.host.downloads import using_downloads
from matrixkit.executors.host.launch import collect_folder
from matrixkit.executors.host.posix import HostProcess, open_shell
from matrixkit.executors.outputs import pack_output
from matrixkit.executors.protocol import (
    FOLDERS,
    Exit,
    Folder,
    Job,
    Sandbox,
    Shell,
    ShellRequest,
    Snapshot,
)
from matrixkit.executors.running import Reports
from matrixkit.model.errors import MachineError
from matrixkit.model.text import digest

_HOME = "/root"
# The supervisor takes standard input, so a shell's own input waits on another descriptor.
_REDIRECTED = ("sh", "-c", 'exec "$@" 7<&0 <"$0/input" 2>"$0/reports"')
# Apptainer's PROMPT_COMMAND would replace the prompt that names the cell. Without bash, a shell
# fails as it gives the terminal back to a process outside the container. So another takes it first.
_ENTER_SHELL = """unset PROMPT_COMMAND; exec <&7 7<&-
if [ ! -t 0 ] || command -v bash >/dev/null; then exec "$@"; fi
exit "$(sh -mc '"$@" >&2; echo $?; exec 2>/dev/null' sh "$@")"
"""
# Root in a namespace that has no other user. Files of subordinate ids could not be removed
# afterwards. The node's fakeroot program would become process 1, and fails in images with another
# C library.
_AS_ROOT = ("--fakeroot", "--ignore-subuid", "--ignore-fakeroot-command")
_ISOLATED = ("--cleanenv", "--no-eval", "--no-mount=home,cwd,tmp,hostfs", "--pwd=/")


class _Container(HostProcess):
    """One start of Apptainer. `folder` is its own, and lies in that of the sandbox."""

    def __init__(
        self,
        command: Sequence[str],
        program: bytes,
        folder: Path,
        locks: Sequence[int],
        streams: Sequence[int] = (),
    ) -> None:
        self._folder = folder
        (folder / "tmp").mkdir(parents=True)
        # Variables arrive on standard input, so that they are in no file and on no command line.
        os.mkfifo(folder / "input")
        self._supervisor = os.open(folder / "input", os.O_RDWR)
        path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(command[0])])
        env = {"PATH": path, "HOME": str(Path.home()), "APPTAINER_TMPDIR": str(folder / "tmp")}
        redirected = [*_REDIRECTED, folder.name, *command, *payload.BOOTSTRAP]
        super().__init__(redirected, folder.parent, env, folder / "tmp", locks, streams)
        threading.Thread(target=self._send, args=(program,), daemon=True).start()

    def _send(self, data: bytes) -> None:
        with suppress(OSError):
            while data:
                data = data[os.write(self._supervisor, data) :]

    def stop(self) -> None:
        # Not a signal to all, which would end the processes that serve the image's files too.
        threading.Thread(target=self._send, args=(b"\n",), daemon=True).start()

    def kill(self) -> None:
        HostProcess.stop(self)

    def close(self) -> None:
        self.kill()
        super().close()
        os.close(self._supervisor)

    def wait(self) -> Exit:
        outside = super().wait()
        inside = self.read_reports()
        if problem := inside.get("problem"):
            return Exit(None, problem=problem)
        status = inside.get("exit")
        if status is not None:
            return replace(outside, code=int(status))
        if outside.out_of_memory:
            return outside
        raise MachineError(
            f"Apptainer ended without a result: {str(inside) or outside.problem or outside.code}",
            "the nodes must let users have user namespaces and /dev/fuse, and the image needs sh",
            cause="slurm",
        )

    def read_reports(self) -> Reports:
        reports = Reports()
        with suppress(FileNotFoundError):
            reports.add((self._folder / "reports").read_bytes())
        return reports


class _ApptainerSandbox(Sandbox):
    def __init__(
        self,
        request: LaunchRequest,
        image: Image,
        folder: Path,
        volumes: dict[str, Path],
        job_caches: JobCaches,
    ) -> None:
        self._job_caches = job_caches
        self._warnings = [
            *_image_warnings(request, image),
            *workspace.warning_lines(folder / "live"),
        ]
        self._request = request
        self._image = image
        self._folder = folder
        for name in ("overlay", "run", *FOLDERS):
            (folder / name).mkdir()
        self._command = _command(request, image, folder, volumes)
        self._started: _Container | None = None
        if request.job.script is not None:
            self._started = self._start("job", self._program(request.job))

    @property
    def process(self) -> _Container:
        assert self._started
        return self._started

    def close(self) -> None:
        if self._started:
            self._started.close()

    @contextmanager
    def shell(self, request: ShellRequest) -> Iterator[Shell]:
        """Start the container again, on the files that the script left."""
        # Docker's is in memory, and so is empty at each start.
        trees.remove(self._folder / "run")
        (self._folder / "run").mkdir()
        env = {**request.env, **self._request.job.env}
        job = replace(self._request.job, script=request.script, env=env, epilogue=(), junit=())
        command = ("/bin/sh", "-c", _ENTER_SHELL, "sh", *interactive_program(request.script))
        program = self._program(job, command)
        start = partial(self._start, "shell", program)
        with open_shell(start, request.terminal, payload.script_command(request.script)) as shell:
            yield shell

    def _start(self, name: str, program: bytes, streams: Sequence[int] = ()) -> _Container:
        folder = self._folder / name
        return _Container(self._command, program, folder, self._job_caches.locks, streams)

    def _program(self, job: Job, instead: Sequence[str] = ()) -> bytes:
        variables = {"HOME": _HOME, **job.env}
        if "LD_LIBRARY_PATH" in variables:
            variables["LD_LIBRARY_PATH"] = _with_driver_libraries(variables["LD_LIBRARY_PATH"])
        # So that an index on loopback counts as within reach. A step's settings do not say `slurm`.
        attachment = replace(job.attachment, host_network=True)
        return payload.for_job(
            replace(job, env=variables, attachment=attachment),
            self._image.env,
            payload.cache_paths(job.settings, _HOME),
            (),
            entrypoint=[APPTAINER_RUNSCRIPT] if job.settings.entrypoint else [],
            instead=instead,
        )

    def collect(self, writer: ArtifactWriter, folder: Folder = "artifacts") -> None:
        collect_folder(self._folder / folder, writer)

    def output(self) -> Iterator[bytes]:
        return pack_output(self._folder / "output")

    def report(self) -> list[str]:
        return [*self._warnings, *self.process.read_reports().lines]

    def commit(self, key: str, seconds: float) -> Snapshot:
        draft = self._request.draft
        changes = self._folder / "overlay/upper"
        # Out here we are not root: we cannot read everything, and our id means nothing inside.
        tree.run("chmod", "-R", "u+rX", changes, self._folder / "live")
        self._job_caches.record_step(self._folder / "live", key, seconds)
        tree.pack(self._folder, draft, "live")
        options = ("-all-root", "-exit-on-error", "-no-progress")
        tree.run(_mksquashfs(self._image), changes, draft / LAYER, *options)
        return self._request.job.snapshot


@contextmanager
def launch(request: LaunchRequest, image: Image, folder: Path) -> Iterator[Sandbox]:
    job = request.job
    paths = payload.cache_paths(request.job.settings, _HOME)
    with ExitStack() as stack:
        job_caches = stack.enter_context(closing(JobCaches(request.caches, job)))
        caches = {name: job_caches.take_instance(name, "volume") for name in sorted(paths)}
        volumes = {paths[name]: caches[name] for name in paths}
        if downloads := stack.enter_context(using_downloads(request.caches, job)):
            volumes[payload.DOWNLOADS] = downloads
        times = job_caches.choose_times(())
        tree.unpack(request, folder)
        built_in = [caches[name] for name in paths if inside(job.settings.workspace, [paths[name]])]
        workspace.set_times(times, folder / "live/workspace", built_in)
        stack.enter_context(trees.restoring_ownership(job.host_inputs.hub_cache))
        sandbox = _ApptainerSandbox(request, image, folder, volumes, job_caches)
        yield stack.enter_context(closing(sandbox))


def _image_warnings(request: LaunchRequest, image: Image) -> list[str]:
    """Warn of the image's files that the workspace hides. Only its first job has to look."""
    folder = request.job.settings.workspace
    listing = image.sif.with_suffix(f".{digest(folder)}.names")
    with suppress(OSError, MachineError):
        if not listing.exists():
            command = [image.apptainer, "--quiet", "exec", "--userns", *_ISOLATED, str(image.sif)]
            output = tree.run(*command, "sh", "-c", image_files.LISTING_SCRIPT, "sh", folder)
            draft = listing.with_suffix(f".{secrets.token_hex(8)}.draft")
            draft.write_bytes(output)
            draft.replace(listing)
        if names := image_files.names_in(listing.read_bytes()):
            return [f"warning {image_files.warning(folder, names)}"]
    return []


def _with_driver_libraries(search_path: str) -> str:
    """Add what Apptainer adds to the image's LD_LIBRARY_PATH, which the job's own replaces."""
    if APPTAINER_LIBRARIES in search_path.split(":"):
        return search_path
    return f"{search_path}:{APPTAINER_LIBRARIES}" if search_path else APPTAINER_LIBRARIES


def _command(
    request: LaunchRequest, image: Image, folder: Path, volumes: dict[str, Path]
) -> list[str]:
    job = request.job
    # The supervisor is process 1, and root, as under Docker.
    options = ["--pid", "--no-init", "--ipc", *(_AS_ROOT if os.geteuid() else ["--userns"])]
    options += _ISOLATED
    if job.attachment.gpus:
        options.append("--rocm" if os.path.exists("/dev/kfd") else "--nv")
    if job.settings.network == "none":
        options += ["--net", "--network=none"]
    # Of the read-only layers, the one that is named last lies on top.
    layers = [each / LAYER for each in request.snapshots if (each / LAYER).exists()]
    for number, layer in enumerate(layers):
        # By a short name, since Apptainer would split a path at each comma and colon.
        (folder / f"layer-{number}").symlink_to(layer)
        options.append(f"--overlay=layer-{number}:ro")
    options.append("--overlay=overlay")
    for source, target, read_only in _binds(request, folder, volumes):
        fields = ["type=bind", f"source={source}", f"destination={target}"]
        if read_only:
            fields.append("ro")
        quoted = ['"' + field.replace('"', '""') + '"' for field in fields]
        options.append("--mount=" + ",".join(quoted))
    return [image.apptainer, "--quiet", "exec", *options, str(image.sif)]


def _binds(
    request: LaunchRequest, folder: Path, volumes: dict[str, Path]
) -> list[tuple[Path, str, bool]]:
    """`volumes` are the folders of its caches, by where the job sees them."""
    copy = folder / "live/workspace"
    host_inputs = request.job.host_inputs
    seen_at = request.job.settings.workspace
    binds = [
        (copy, seen_at, False),
        *((folder / name, payload.folder_path(name), False) for name in FOLDERS),
        (folder / "run", payload.RUN_FOLDER, False),
        *((source, target, False) for target, source in volumes.items()),
    ]
    for mount in request.job.settings.mounts:
        source = request.root / os.path.expanduser(mount.source)
        if not source.exists():
            fix = "create it, on a file system that the nodes share"
            raise MachineError(f"the mount {source} does not exist on the node", fix, cause="slurm")
        binds.append((source, mount.target, mount.read_only))
    if request.job.needed_outputs:
        binds.append((request.job.needed_outputs, payload.INPUTS, True))
    if host_inputs.hub_cache:
        binds.append((host_inputs.hub_cache, payload.HUB_CACHE, host_inputs.hub_read_only))
        for token in host_inputs.hub_tokens:
            binds.append((Path(os.devnull), f"{payload.HUB_CACHE}/{token}", True))
    for source, target, _ in binds[1:]:
        if target.startswith(f"{seen_at}/"):
            point = copy / posixpath.relpath(target, seen_at)
            point_folder = point if source.is_dir() else point.parent
            point_folder.mkdir(parents=True, exist_ok=True)
            point.touch()
    return sorted(binds, key=lambda bind: bind[1])


def _mksquashfs(image: Image) -> str:
    """Find mksquashfs where Apptainer looks for it, since Apptainer cannot pull without it."""
    prefix = Path(image.apptainer).resolve().parents[1]
    places = [prefix / "libexec/apptainer/bin", prefix / "bin", *os.get_exec_path(), "/usr/sbin"]
    return shutil.which("mksquashfs", path=os.pathsep.join(map(str, places))) or "mksquashfs"
