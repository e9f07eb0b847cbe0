"""Building an image through the engine's API, and saying whose fault a failure is.

That is Docker's legacy builder, or Podman's own.
"""

from __future__ import annotations

import os
import re
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property

import docker
from msgspec import Struct

from matrixkit.executors.docker import build_context, credentials, dockerfile
from matrixkit.executors.docker.dockerfile import Obstacle
from matrixkit.executors.docker.engine import LABEL, Engine, engine_error
from matrixkit.executors.docker.images import Failure, Message, Progress, follow, pull, pull_error
from matrixkit.executors.protocol import Task
from matrixkit.model.errors import (
    BuildError,
    MachineError,
    MatrixkitError,
    UnavailableError,
)
from matrixkit.model.settings import Build
from matrixkit.model.text import one_line
from matrixkit.model.waiting import holding
from matrixkit.source.frozen import File, Files

# The engine gives these build arguments to RUN, and keeps them out of the image and its cache.
_PROXIES: tuple[str, ...] = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy")
_PROXIES += tuple(name.upper() for name in _PROXIES)
# A build fails when anyone removes an image that it has made, or even one that it only passes in
# the cache, as it does every snapshot of the same base.
_VANISHED = re.compile(
    r"(?:unable to find image|No such image:|unknown parent image ID|failed to get digest)"
    r' "?sha256:(\w+)'
)
# The FROM line itself is at fault, whether or not its image can be had.
_BAD_FROM = re.compile(
    r"failed to process|(?:parse|parsing) platform|already used|invalid reference format"
    r"|should not be blank|substitution|unsupported modifier",
    re.IGNORECASE,
)
_NEEDS_BUILDKIT = re.compile(r"BuildKit|Unknown flag|unsupported modifier")
# The failure quotes a command's own text, in Docker's words or in Podman's.
_COMMAND_FAILED = re.compile(r"The command '|.*while running runtime: exit status", re.DOTALL)
_STEP_LINE = re.compile(r"Step \d+/\d+ : |(?:\[\d+/\d+\] )?STEP \d+/\d+: ")
_BUILDERS_LINE = re.compile(r" ?-+> |Removing intermediate container ")
_KEPT_MESSAGES = 400
# The engine reads a Dockerfile only from the context, so one from elsewhere is added as this.
_ADDED_DOCKERFILE = ".matrixkit-Dockerfile"
_turns: dict[Hashable, threading.Lock] = {}


class BuildRequest(Struct, frozen=True, dict=True):
    build: Build
    # The whole project.
    source: Files
    tag: str
    network: str | None
    limit: float | None
    fresh: bool

    @cached_property
    def text(self) -> str:
        return dockerfile.read(self.source, self.build.dockerfile)


def proxy_arguments() -> dict[str, str]:
    return {name: os.environ[name] for name in _PROXIES if name in os.environ}


def platform_arguments(engine: Engine) -> dict[str, str]:
    with engine.doing("describe itself"):
        machine = engine.info.get("Architecture", "")
    return dockerfile.platform_values(engine.version["Os"], engine.version["Arch"], machine)


def build_without_buildkit(
    engine: Engine, request: BuildRequest, task: Task, obstacle: Obstacle
) -> str:
    """Build the image, and return its id. With no change, the engine's cache makes this quick."""
    build, text = request.build, request.text
    arguments = proxy_arguments()
    dockerfile.check_buildable(text, engine.podman_version, obstacle)
    sent = text
    if dockerfile.uses_platform(text):
        platform = platform_arguments(engine)
        bare = dockerfile.build_arguments(text, platform)
        text = dockerfile.with_platform(text, platform)
        # Podman declares them itself, and refuses a second declaration.
        if not engine.podman_version:
            arguments |= bare
            sent = text
    context, name_in_context = _context(request, sent)
    bases = dockerfile.bases_to_pin(text, build)
    # The engine's own `pull` option fails on a base that no registry has.
    for name in bases:
        if request.fresh and engine.image(name):
            pull(engine, name, lambda _: nullcontext(task), request.limit, fresh=True)
    absent = (name for name in dockerfile.bases(text, build.args) if not engine.image(name))
    logins = credentials.for_build(engine, absent)

    def send(api: docker.APIClient) -> Iterable[Message]:
        if logins is not None:
            credentials.use_for_builds(api, logins)
        return api.build(
            fileobj=context.archive(),  # type: ignore[arg-type]
            custom_context=True,
            dockerfile=name_in_context,
            target=build.target,
            tag=request.tag,
            labels={LABEL: "build"},
            buildargs=arguments | build.args,
            nocache=request.fresh,
            network_mode=request.network,
            rm=True,
            forcerm=True,
            decode=True,
        )

    progress = Progress(task)
    printed: deque[str] = deque(maxlen=_KEPT_MESSAGES)

    def handle(message: Message) -> None:
        progress(message)
        stream = message.get("stream") or ""
        if _STEP_LINE.match(stream):
            printed.clear()
        elif not _BUILDERS_LINE.match(stream):
            printed.append(stream)

    with _turn((engine, build.dockerfile, *dockerfile.bases(text, build.args)[:1]), task):
        failure = follow(engine, send, handle, task.cancel, request.limit)
    if failure is None and progress.image_id:
        _check_triggers(engine, bases, obstacle)
        return progress.image_id
    failure = failure or Failure("the build ended early")
    task.log.note(failure.text)
    ran_command = _COMMAND_FAILED.match(failure.text)
    if not ran_command and _NEEDS_BUILDKIT.search(failure.text):
        raise obstacle.error(f"the Dockerfile met '{one_line(failure.text)}'")
    stage = progress.stage_starting
    error = build_error(failure.text, stage, text, engine.image, build, timed_out=failure.timed_out)
    if ran_command and isinstance(error, BuildError):
        error.output = task.log.secrets.mask_text("".join(printed))
    raise error


@contextmanager
def _turn(start: Hashable, task: Task) -> Iterator[None]:
    """Let variants that start alike build one after another.

    Side by side, each would make its own copy of the layers that they share. The next run's cache
    would find only one of those, and build the other variants again.
    """
    with holding(_turns.setdefault(start, threading.Lock()), task.cancel):
        yield


def _context(request: BuildRequest, text: str) -> tuple[Files, str | None]:
    """Return the files to send, and the Dockerfile's name among them if it is not the usual one."""
    build, source = request.build, request.source
    content = text.encode(errors="surrogateescape")
    if build.file:
        context = _with_file(build_context.visible(source, build), _ADDED_DOCKERFILE, content)
        # The user's own rules have been applied. These keep the two files out of the image.
        rules = f".dockerignore\n{_ADDED_DOCKERFILE}\n".encode()
        return _with_file(context, ".dockerignore", rules), _ADDED_DOCKERFILE
    # The engine needs these, and itself keeps them out of the image if .dockerignore says so.
    kept = ("Dockerfile", os.path.basename(build_context.ignore_file(source, build) or ""))
    context = build_context.visible(source, build, kept)
    # Also in place of a link, so that the engine builds nothing but the text that was checked.
    is_link = any(file.link is not None for file in context.only(["Dockerfile"]).files)
    if is_link or text != request.text:
        context = context.with_content("Dockerfile", content)
    return context, None


def _with_file(files: Files, path: str, content: bytes) -> Files:
    others = files.without([path]).files
    return replace(files, files=(*others, File(path, "", 0))).with_content(path, content)


def build_error(
    failure: str,
    stage: int | None,
    dockerfile_text: str,
    is_here: Callable[[str], object],
    build: Build | None = None,
    *,
    timed_out: bool = False,
) -> MatrixkitError:
    """Explain a failed build: as the engine's fault, the registry's or the Dockerfile's.

    `stage` is the position of the stage at whose FROM the build failed, if it failed at one.
    """
    build = build or Build()
    vanished = None if failure.startswith("The command '") else _VANISHED.search(failure)
    if vanished and vanished[1] not in dockerfile_text:
        problem = f"the engine gave up the build, as some image was removed: {one_line(failure)}"
        fix = "run it again, or raise infra_retries"
        return MachineError(problem, fix, cause="daemon", transient=True)
    if "no space left on device" in failure.lower():
        return engine_error("build the image", failure)
    detail = one_line(failure)
    problem = f"the image build failed: {detail}"
    stages = dockerfile.stages(dockerfile_text, build.args)
    if stage is not None and stage < len(stages) and not _BAD_FROM.search(failure):
        base = stages[stage].base
        if base.is_image and not is_here(base.reference):
            error = pull_error(base.reference, failure, transient=timed_out)
            is_needed = stage in dockerfile.needed_stages(stages, build.target)
            if is_needed or type(error) is not UnavailableError:
                return error
            fix = "the legacy builder runs unused stages too: remove this one, or install buildx"
            return BuildError(problem, fix, detail=detail)
    return BuildError(problem, detail=detail)


def _check_triggers(engine: Engine, bases: Iterable[str], obstacle: Obstacle) -> None:
    """Check the bases' ONBUILD instructions. Only after the build is a base sure to be here."""
    for name in bases:
        config = (engine.image(name) or {}).get("Config") or {}
        for trigger in config.get("OnBuild") or ():
            where = f"an ONBUILD of {name}"
            dockerfile.check_buildable(trigger, engine.podman_version, obstacle, where)
