"""A cell as one `docker run` to paste into a shell. Making it needs no engine."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from docker.types import Mount

from matrixkit.agent.system import System
from matrixkit.backends.devices.hardware import Hardware
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.config.lock import LOCK_FILE, read_lock
from matrixkit.executors.docker import options
from matrixkit.executors.docker.caches import MANIFEST_VOLUME, MANIFESTS, manifest_path
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.payload import (
    ARTIFACTS,
    HUB_CACHE,
    RUN_FOLDER,
    cache_paths,
    folder_path,
)
from matrixkit.executors.docker.snapshots import OWNER
from matrixkit.executors.environment import job_environment
from matrixkit.executors.file_times import tracked_caches
from matrixkit.executors.protocol import Job, Snapshot
from matrixkit.model.cell import Cell
from matrixkit.model.errors import MachineError, UsageError
from matrixkit.model.sequence import cell_script, is_sequence, script_parts
from matrixkit.model.shell import Script
from matrixkit.model.workers import Master, worker_variables
from matrixkit.plan.project import Project
from matrixkit.prepare.host_environment import HUB_TOKEN, HostEnvironment
from matrixkit.prepare.recipe import helper_script, variables_named
from matrixkit.show.docker_flags import flags
from matrixkit.show.packages import install_commands
from matrixkit.source.git import in_git
from matrixkit.source.index import WorkTreeTexts
from matrixkit.source.listing import TOOL_FOLDERS

# Most images' user is root, and only the engine could say otherwise.
_HOME = "/root"
_PROLOGUE = (
    # Where the image's user may not write to the usual place.
    'mkdir -p "$MATRIXKIT_WORKSPACE" 2>/dev/null && test -w "$MATRIXKIT_WORKSPACE" ||',
    "  MATRIXKIT_WORKSPACE=$(mktemp -d)",
    "exec 3<&0 </dev/null; unset CUDA_VISIBLE_DEVICES",
    f"command -v python >/dev/null || {{ PATH=$PATH:{RUN_FOLDER}; "
    f'ln -s "$(command -v python3 || echo python3)" {RUN_FOLDER}/python; }}',
)


class _OfflineEngine(Engine):
    """An engine that is never contacted, and is taken to be on this machine."""

    def __init__(self) -> None:
        self.info = {}
        if sys.platform != "win32":
            self.info["MemTotal"] = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class DockerRun:
    def __init__(self, project: Project, cell: Cell, host_environment: HostEnvironment) -> None:
        self._project, self._cell, self._settings = project, cell, cell.settings
        self._host_environment = host_environment
        self._hardware = Hardware(project.config.accelerators, System())
        self._caches = cache_paths(cell.settings, _HOME)
        # How it differs from the cell.
        self.notes = ["It has no time limit, retries or checks of its output, and masks nothing."]
        self.notes.append(f"It leaves any files that the image has in {cell.settings.workspace}.")
        self._gpu_count: str | None = None
        self._resources = self._find_resources()
        self._allocation = Allocation(
            cell.id, self._resources, self._resources.choices[: self._resources.count]
        )
        self.command = self._command()

    def _command(self) -> str:
        job = self._job()
        body = "\n".join(self._lines(job))
        end = "EOF"
        while re.search(f"^{end}", body, re.MULTILINE):
            end += "_"
        # The image's entry point is given the shell as its command.
        image = self._image()
        shell = f"{image} sh" if self._settings.entrypoint else f"--entrypoint sh {image}"
        words = [
            f"(cd {self._quote(str(self._project.root))} && {self._source()}) |\n"
            "docker run --rm --interactive --init",
            *(" ".join(map(self._quote, flag)) for flag in self._flags(job)),
            f"{shell} -ec \"$(cat <<'{end}'\n{body}\n{end}\n)\"",
        ]
        return " \\\n  ".join(words)

    def _quote(self, word: str) -> str:
        """Mask and quote a word. Control characters are spelt out, or a terminal would act."""
        quoted = shlex.quote(self._host_environment.hidden.mask_text(word))
        return re.sub("[\x01-\x09\x0b-\x1f\x7f-\x9f\udc80-\udcff]", _as_printf, quoted)

    def _find_resources(self) -> Resources:
        settings = self._settings
        try:
            resources = self._hardware.resolve(settings)
        except MachineError as error:
            self.notes.append(f"Its hardware is not here: {error.problem}.")
            if settings.pool == "gpu":
                self._gpu_count = str(settings.devices)
            return Resources(count=1 if settings.devices == "all" else settings.devices)
        if resources.names:
            self.notes.append("It takes no lease, so see that nothing else is using the hardware.")
        return resources

    def _job(self) -> Job:
        settings, host_inputs = self._settings, self._host_environment.host_inputs
        env = {
            **self._hardware.variables(self._allocation, settings),
            **(worker_variables(0, 1, Master()) if settings.has_nodes else {}),
            **{name: text for name, text in settings.env.items() if name not in settings.secrets},
            **self._cell.variables,
            "MATRIXKIT_ATTEMPT": "1",
            **({"HF_HUB_OFFLINE": "1"} if settings.offline else {}),
        }
        if settings.workers > 1:
            self.notes.append(f"It runs as the only worker, where the cell has {settings.workers}.")
        if settings.models:
            self.notes.append("It does not fetch models first, or hold them to their revisions.")
        if any(path.startswith("~/") for path in settings.caches.values()):
            self.notes.append(f"It takes ~ in caches to be {_HOME}.")
        return Job(
            Snapshot(""),
            settings,
            cell_script(settings),
            env=env,
            attachment=self._hardware.attachment(self._allocation.devices),
            # Passed by name instead, as a proxy's address may hold a password.
            host_inputs=replace(host_inputs, env={}, hub_read_only=settings.offline),
        )

    def _flags(self, job: Job) -> list[tuple[str, ...]]:
        try:
            found, unknown = flags(self._options(job))
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise UsageError(
                f"docker-py does not take what is under docker: {error}",
                "use the arguments of docker-py's containers.create",
            ) from None
        self.notes += [f"It leaves out docker.{name}." for name in unknown]
        if self._gpu_count:
            found.append(("--gpus", self._gpu_count))
        settings = self._settings
        passed = (*settings.pass_env, *(name for step in settings.setup for name in step.pass_env))
        names = (
            *self._host_environment.host_inputs.env,
            *self._host_environment.passed(passed),
            *(HUB_TOKEN, *settings.all_secrets),
        )
        return [*found, *(("--env", name) for name in dict.fromkeys(names))]

    def _options(self, job: Job) -> dict[str, Any]:
        wanted = options.for_job(
            job,
            _OfflineEngine(),
            {OWNER: ""},
            root=self._project.root,
            uid=0,
            caches=self._caches,
            hub_as_volume=False,
        )
        # No run owns a pasted command's container.
        del wanted["labels"][OWNER]
        if tracked_caches(self._settings.caches):
            wanted["mounts"].append(Mount(MANIFESTS, MANIFEST_VOLUME))
        wanted["tmpfs"][ARTIFACTS] = "mode=1777"
        wanted["tmpfs"][folder_path("output")] = "mode=1777"
        if self._cell.needs:
            self.notes.append("It has no $MATRIXKIT_INPUTS; 'matrixkit run --shell' has them.")
        if is_sequence(self._settings):
            wanted["tmpfs"][folder_path("results")] = "mode=1777"
        if self._gpu_count:
            del wanted["environment"]["NVIDIA_VISIBLE_DEVICES"]
        bundles: dict[str, str] = {}
        for name, path in job.host_inputs.ca_files.items():
            target = bundles.setdefault(str(path), f"/matrixkit/ca-{len(bundles)}.pem")
            wanted["environment"][name] = target
        wanted["mounts"] += [Mount(target, path, "bind", True) for path, target in bundles.items()]
        return wanted

    def _image(self) -> str:
        lock = read_lock(self._project.root)
        if (build := self._settings.image_build) is None:
            return self._quote(lock.pinned(str(self._settings.image)))
        if lock.images:
            self.notes.append(f"It does not hold the Dockerfile's images to {LOCK_FILE}.")
        words = ["--file", str(self._project.root / build.file)] if build.file else []
        if build.target:
            words += ["--target", build.target]
        for name, value in build.args.items():
            words += ["--build-arg", f"{name}={value}"]
        words.append(str(self._project.root / build.dir))
        return f'"$(docker build --quiet {" ".join(map(self._quote, words))})"'

    def _source(self) -> str:
        """A command that prints the source as a tar archive."""
        settings, root = self._settings, self._project.root
        ref = self._quote(settings.ref or "HEAD")
        if settings.repo or (settings.ref and settings.git):
            return (
                f'c=$(mktemp -d) && git clone -q -- {self._quote(settings.repo or ".")} "$c" && '
                f'git -C "$c" checkout -q {ref} && git -C "$c" submodule -q update --init '
                '--recursive && tar -C "$c" -cf - .; rm -rf "$c"'
            )
        if settings.ref:
            self.notes.append("It leaves out submodules, and files marked export-ignore.")
            return f"git archive {ref}"
        if not in_git(root):
            return f"tar -cf - {' '.join(f'--exclude={name}' for name in sorted(TOOL_FOLDERS))} ."
        if settings.git:
            self.notes.append("It copies .git as it is, with any credentials in it.")
        history = " .git" if settings.git else ""
        return f"git ls-files -zco --exclude-standard | tar -cf - --null -T -{history}"

    def _lines(self, job: Job) -> Iterator[str]:
        assert job.script
        settings = self._settings
        hub = HUB_CACHE if job.host_inputs.hub_cache else None
        env = job_environment(job, workspace="", artifacts=ARTIFACTS, hub_cache=hub, caches={})
        shared = job_environment(
            replace(job, env={}, attachment=self._hardware.attachment(())),
            workspace=settings.workspace,
            artifacts=ARTIFACTS,
            hub_cache=hub,
            caches=self._caches,
        )
        yield from self._exports(shared)
        yield from _PROLOGUE
        # With -m the files are newer than all that a cache holds.
        new_times = "m" if tracked_caches(settings.caches) else ""
        yield f'cd "$MATRIXKIT_WORKSPACE"; tar -x{new_times}of - <&3; exec 3<&-'
        for name in tracked_caches(settings.caches):
            # The next cell must not trust what this command builds there.
            yield f"rm -f {manifest_path(options.cache_volume(name))} || :"
        if settings.pipefail:
            yield f"export BASH_ENV={RUN_FOLDER}/bash-env; echo 'set -o pipefail' >\"$BASH_ENV\""
            self.notes.append("It turns on bash's pipefail, which judges some pipes differently.")
        variables = {**self._cell.variables, "MATRIXKIT_DEVICES": str(self._resources.count)}
        if settings.setup:
            self.notes.append("It repeats set-up, with the cell's network, devices and secrets.")
        for step in settings.setup:
            seen = {**step.env, **variables_named(step.run, variables)}
            yield self._call(helper_script(step.run, settings), seen)
        del env["MATRIXKIT_WORKSPACE"]
        yield from self._exports({k: v for k, v in env.items() if shared.get(k) != v})
        if any(settings.packages):
            self.notes.append("It installs packages in a simpler way, and does not check them.")
            source = WorkTreeTexts(self._project.source)
            yield from install_commands(settings, self._cell.variables, source, self._quote)
        if settings.workdir != ".":
            yield f"cd {self._quote(posixpath.join('.', settings.workdir))}"
        if settings.preflight:
            yield self._call(helper_script(settings.preflight, settings), {})
        if settings.services:
            yield from self._service_logs()
        yield self._call(job.script, {})

    def _service_logs(self) -> Iterator[str]:
        """Point each service's log at standard error, as its file would go with the container."""
        self.notes.append("Its services print to standard error.")
        yield "exec 4>&2"
        for part in script_parts(self._settings):
            if part.kind == "service":
                yield f"ln -s /dev/fd/4 {folder_path('results')}/{part.key}.log"

    def _exports(self, env: Mapping[str, str]) -> Iterator[str]:
        return (f"export {name}={self._quote(value)}" for name, value in env.items())

    def _call(self, call: Script, env: Mapping[str, str]) -> str:
        before = [f"{name}={self._quote(value)}" for name, value in env.items()]
        texts = {name: self._quote(text.rstrip("\n")) for name, text in call.all_files.items()}
        program, args = (list(map(self._quote, words)) for words in (call.program, call.args))
        if call.program[0] == "bash" and not call.files:
            text = texts[call.file_name]
            return " ".join([*before, *program, "-c", text, *([program[0], *args] if args else [])])
        lines = [f"printf '%s\\n' {text} >{RUN_FOLDER}/{name}" for name, text in texts.items()]
        lines.append(" ".join([*before, *program, f"{RUN_FOLDER}/{call.file_name}", *args]))
        return "\n".join(lines)


def _as_printf(character: re.Match[str]) -> str:
    octal = "".join(f"\\{byte:03o}" for byte in os.fsencode(character[0]))
    return f"'\"$(printf '{octal}')\"'"
