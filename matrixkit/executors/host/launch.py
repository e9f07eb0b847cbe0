"""Running one job in a host slot."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.environment import (
    constraint_variables,
    host_defaults,
    interactive_program,
    job_environment,
    pipefail_startup,
)
from matrixkit.executors.file_times import has_uv_cache, inside
from matrixkit.executors.host import trees, workspace
from matrixkit.executors.host.caches import JobCaches, attach, lies_in, path_in
from matrixkit.executors.host.downloads import JobDownloads, using_downloads
from matrixkit.executors.host.results import JUnitFiles, add_python_hooks
from matrixkit.executors.host.slot import HOOKS_FOLDER, HostSlot
from matrixkit.executors.host.system import (
    SCRIPTS,
    SITE_PACKAGES,
    HostProcess,
    open_shell,
    user_environment,
)
from matrixkit.executors.host.uv import for_uv
from matrixkit.executors.outputs import pack_output, read_only_copy
from matrixkit.executors.protocol import (
    INPUTS_FOLDER,
    Folder,
    Job,
    Sandbox,
    Shell,
    ShellRequest,
    Snapshot,
)
from matrixkit.executors.python_hooks import python_path
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import MachineError
from matrixkit.model.shell import Script
from matrixkit.model.variables import TOOLCHAIN_VARIABLES

_EPILOGUE_SECONDS = 60
_FAILED_COMMANDS = "failed-commands"


class _HostSandbox(Sandbox):
    def __init__(
        self,
        slot: HostSlot,
        job: Job,
        caches: JobCaches,
        downloads: JobDownloads,
        scratch: Path,
        locks: tuple[int, ...],
    ) -> None:
        assert slot.lock is not None
        self._slot, self._job, self._scratch = slot, job, scratch
        self._locks = (slot.lock, *locks, *caches.locks)
        self._caches = caches
        self._downloads = downloads
        self._workdir = slot.live / "workspace" / job.workdir
        # The job's own, until it is committed.
        self.snapshot = job.snapshot
        self._artifacts = slot.folder / "artifacts"
        self._cache_paths = _cache_paths(slot, job)
        for folder in slot.job_folders:
            trees.remove(folder)
            folder.mkdir()
        self._remove_watch_files()
        if job.needed_outputs:
            read_only_copy(job.needed_outputs, slot.folder / INPUTS_FOLDER)
        if job.python_hooks:
            add_python_hooks(slot, job.python_hooks, job.workdir)
        self._junit = JUnitFiles(slot.live / "workspace", job.junit)
        self._started: HostProcess | None = None
        if job.script is not None:
            command, env = self._write_script(job.script), self._environment(job)
            env |= downloads.lend(job, env)
            self._started = HostProcess(
                command, self._workdir, env, scratch, self._locks, leftovers=slot.leftovers
            )

    @property
    def process(self) -> HostProcess:
        assert self._started
        return self._started

    def close(self) -> None:
        if self._started:
            self._started.close()
        self._downloads.keep()
        self._remove_watch_files()

    def _remove_watch_files(self) -> None:
        """Remove what the traps in pipes/ wrote. A shell that is killed cannot."""
        folder = self._slot.folder
        for path in (folder / _FAILED_COMMANDS, *folder.glob("pipe-*")):
            with suppress(OSError):
                path.unlink()

    @contextmanager
    def shell(self, request: ShellRequest) -> Iterator[Shell]:
        job = replace(self._job, script=request.script, env={**request.env, **self._job.env})
        program, env = interactive_program(request.script), self._environment(job)
        env |= self._downloads.lend(job, env)
        start = partial(HostProcess, program, self._workdir, env, self._scratch, self._locks)
        with open_shell(start, request.terminal, self._write_script(request.script)) as shell:
            yield shell

    def _write_script(self, script: Script) -> list[str]:
        """Write the script, and return the command that runs it."""
        folder = self._slot.folder
        for name, text in script.all_files.items():
            # As bytes, because bash takes no Windows line endings.
            (folder / name).write_bytes(text.encode(errors="surrogateescape"))
        return [*script.program, str(folder / script.file_name), *script.args]

    def _environment(self, job: Job) -> dict[str, str]:
        hub_cache = job.host_inputs.hub_cache
        env = {
            **_basic_environment(self._slot, job, self._scratch),
            **job_environment(
                job,
                workspace=str(self._slot.live / "workspace"),
                artifacts=str(self._artifacts),
                hub_cache=str(hub_cache) if hub_cache else None,
                caches={name: str(path) for name, path in self._cache_paths.items()},
            ),
            "CUDA_VISIBLE_DEVICES": ",".join(job.attachment.gpus),
            **job.attachment.host_env,
            **job.attachment.env,
        }
        if job.script and job.script.pipefail:
            startup = self._slot.folder / "bash-env"
            startup.write_bytes(pipefail_startup(env.get("BASH_ENV")).encode())
            env["BASH_ENV"] = str(startup)
        if job.python_hooks and not job.keeps_python_path:
            hooks = str(self._slot.folder / HOOKS_FOLDER)
            env["PYTHONPATH"] = python_path(hooks, env.get("PYTHONPATH"), os.pathsep)
        if job.settings.constraints:
            pins = self._scratch / "constraints.txt"
            pins.write_text("\n".join(job.settings.constraints))
            env |= constraint_variables(str(pins), env)
        return for_uv(job, env | host_defaults(job, env))

    def collect(self, writer: ArtifactWriter, folder: Folder = "artifacts") -> None:
        if folder == "results":
            self._junit.copy_new_ones(self._slot.folder / folder)
        collect_folder(self._slot.folder / folder, writer)

    def output(self) -> Iterator[bytes]:
        return pack_output(self._slot.folder / "output")

    def report(self) -> list[str]:
        live = self._slot.live
        lines = workspace.warning_lines(live)
        with suppress(OSError):
            recorded = (self._slot.folder / _FAILED_COMMANDS).read_text(errors="replace")
            lines += [f"command {line}" for line in recorded.splitlines()]
        for venv in ("workspace/.venv", "venv"):
            for path in sorted(live.glob(f"{venv}/{SITE_PACKAGES}/*.*-info")):
                # What came with the virtual environment is as old as the base.
                is_seed = self._slot.came_with_base(path)
                lines.append(f"package {int(not is_seed)} {path.name}")
                with suppress(OSError, ValueError):
                    lines.append(f"direct {path.name} {(path / 'direct_url.json').read_text()}")
        if self._job.is_step:
            lines += self._downloads.report()
        if self._job.epilogue:
            lines += self._run_epilogue()
        return lines

    def _run_epilogue(self) -> list[str]:
        """Return the lines that the job's own Python prints for the epilogue's arguments."""
        env = self._environment(self._job)
        python = "Scripts/python.exe" if os.name == "nt" else "bin/python"
        venv = env.get("VIRTUAL_ENV") or self._slot.live / "venv"
        try:
            done = subprocess.run(
                [os.path.join(venv, python), *self._job.epilogue],
                cwd=self._workdir,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_EPILOGUE_SECONDS,
                check=False,
            )
        # The job may have removed its Python or its workdir.
        except (OSError, subprocess.TimeoutExpired):
            return []
        return done.stdout.decode(errors="replace").splitlines()

    def commit(self, key: str, seconds: float) -> Snapshot:
        self._downloads.keep()
        for path in self._cache_paths.values():
            if trees.is_link(path) and lies_in(path, self._slot.live):
                path.unlink()
        self._caches.record_step(self._slot.live, key, seconds)
        self.snapshot = self._slot.save(key, self.snapshot, seconds)
        return self.snapshot


def collect_folder(folder: Path, artifacts: ArtifactWriter) -> None:
    if trees.is_link(folder):
        artifacts.leave_out("folder", "a link has taken its place")
        return
    for parent, folders, files in os.walk(folder):
        for path in sorted(Path(parent, name) for name in (*folders, *files)):
            name = path.relative_to(folder).as_posix()
            if trees.is_link(path) or not (path.is_file() or path.is_dir()):
                artifacts.leave_out(name)
                folders[:] = [each for each in folders if each != path.name]
            elif not os.access(path, os.R_OK):
                artifacts.leave_out(name, "it cannot be read")
            elif path.is_file():
                with path.open("rb") as content:
                    artifacts.add(name, content)


@contextmanager
def launch(
    slot: HostSlot,
    job: Job,
    cache_root: Path,
    locks: tuple[int, ...] = (),
    note: Callable[[str], None] = lambda _: None,
) -> Iterator[Sandbox]:
    """Start the job. Its processes inherit the descriptors `locks`, and so keep those locked."""
    with ExitStack() as stack:
        caches = stack.enter_context(closing(JobCaches(cache_root, job)))
        _populate(slot, job, caches)
        scratch = slot.new_scratch()
        for folder in (scratch, *slot.job_folders):
            stack.callback(_clean_or_warn, folder, partial(trees.remove, folder), note)
        stack.enter_context(trees.restoring_ownership(job.host_inputs.hub_cache))
        shared = stack.enter_context(using_downloads(cache_root, job))
        downloads = JobDownloads(shared, slot.live, scratch)
        sandbox = _HostSandbox(slot, job, caches, downloads, scratch, locks)
        # A job may have left checkpoints, a saved token, or folders that resist `rm -rf`.
        stack.callback(_clean_or_warn, slot.live, lambda: slot.restore(sandbox.snapshot), note)
        stack.callback(sandbox.close)
        yield sandbox


def _populate(slot: HostSlot, job: Job, caches: JobCaches) -> None:
    """Put the job's snapshot, files and caches into the slot."""
    copy = slot.live / "workspace"
    paths = _cache_paths(slot, job)
    folders = {name: caches.take(name, slot.live) for name in sorted(paths)}
    in_workspace = inside(copy.as_posix(), (path.as_posix() for path in paths.values()))
    times = caches.choose_times(in_workspace)
    slot.python = job.settings.python
    slot.begin(job.snapshot)
    if job.files is not None:
        workspace.copy_source(job.files, slot.live)
    # A cache that lies inside another comes after it.
    for name in sorted(paths, key=lambda name: job.settings.caches[name]):
        attach(paths[name], folders[name], slot.live)
    workspace.set_times(times, copy, [copy / path for path in in_workspace])
    if has_uv_cache(job.settings.caches):
        workspace.renew_project_files(copy)


def _cache_paths(slot: HostSlot, job: Job) -> dict[str, Path]:
    return {name: path_in(slot.live, path) for name, path in job.settings.caches.items()}


def _clean_or_warn(folder: Path, clean: Callable[[], None], note: Callable[[str], None]) -> None:
    """Remove a job's files from a folder. A failure is no reason to doubt the job's result."""
    try:
        with file_errors():
            clean()
    except MachineError as error:
        note(f"warning: a job's files are left in {folder}: {error.problem}")


def _basic_environment(slot: HostSlot, job: Job, scratch: Path) -> dict[str, str]:
    """Return the variables that an image would provide."""
    venv = slot.live / "venv"
    # A tool from the user's own environment would import the user's own copy of the code.
    others = [os.environ.get("VIRTUAL_ENV")]
    if sys.prefix != sys.base_prefix:
        others.append(sys.prefix)
    hidden = {os.path.join(prefix, SCRIPTS) for prefix in others if prefix}
    path = [
        folder for folder in os.get_exec_path() if folder not in hidden and os.path.isabs(folder)
    ]
    inherited = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "SSL_CERT_DIR", *TOOLCHAIN_VARIABLES)
    return {
        "LANG": "C.UTF-8",
        **{name: os.environ[name] for name in inherited if name in os.environ},
        **{name: str(bundle) for name, bundle in job.host_inputs.ca_files.items()},
        "PATH": os.pathsep.join([str(venv / SCRIPTS), *path]),
        "VIRTUAL_ENV": str(venv),
        **user_environment(slot.live / "home", scratch),
        # The slot lies inside the user's checkout, which git must not find from the copy.
        "GIT_CEILING_DIRECTORIES": str(slot.folder),
    }
