"""Building an image from a Dockerfile, and saying whose fault a failure is."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import docker

from matrixkit.executors.docker import credentials, dockerfile
from matrixkit.executors.docker.engine import LABEL, Engine, engine_error
from matrixkit.executors.docker.images import Failure, Message, Progress, follow, pull, pull_error
from matrixkit.executors.protocol import Task
from matrixkit.model.errors import BuildError, MachineError, MatrixkitError, UnavailableError
from matrixkit.model.text import one_line
from matrixkit.source.frozen import Files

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
# The first that exists counts.
_IGNORE_FILES = ("Dockerfile.dockerignore", ".dockerignore")
_IGNORE_TOKEN = re.compile(r"\*\*/?|\\.|\[(?:\\.|[^\]\\])+\]|.", re.DOTALL)


def build(
    engine: Engine, context: Files, tag: str, task: Task, limit: float | None, **options: Any
) -> str:
    """Build the image, and return its id. With no change, the engine's cache makes this quick."""
    text = dockerfile.text_in(context, ".")
    arguments = {name: os.environ[name] for name in _PROXIES if name in os.environ}
    dockerfile.check_buildable(text, engine.podman_version)
    sent = text
    if dockerfile.uses_platform(text):
        with engine.doing("describe itself"):
            machine = engine.info.get("Architecture", "")
        os_name, architecture = engine.version["Os"], engine.version["Arch"]
        platform = dockerfile.platform_values(os_name, architecture, machine)
        bare = dockerfile.build_arguments(text, platform)
        text = dockerfile.with_platform(text, platform)
        # Podman declares them itself, and refuses a second declaration.
        if not engine.podman_version:
            arguments |= bare
            sent = text
    # Also in place of a link, so that the engine builds nothing but the text that was checked.
    is_link = any(file.link is not None for file in context.only(["Dockerfile"]).files)
    if is_link or sent != dockerfile.text_in(context, "."):
        context = context.with_content("Dockerfile", sent.encode(errors="surrogateescape"))
    context = _without_ignored(context)
    bases = dockerfile.bases(text)
    # The engine's own `pull` option fails on a base that no registry has.
    for name in bases:
        if options["nocache"] and engine.image(name):
            pull(engine, name, lambda _: nullcontext(task), limit, fresh=True)
    logins = credentials.for_build(engine, (name for name in bases if not engine.image(name)))

    def request(api: docker.APIClient) -> Iterable[Message]:
        if logins is not None:
            credentials.use_for_builds(api, logins)
        return api.build(
            fileobj=context.archive(),  # type: ignore[arg-type]
            custom_context=True,
            tag=tag,
            labels={LABEL: "build"},
            buildargs=arguments,
            rm=True,
            forcerm=True,
            decode=True,
            **options,
        )

    progress = Progress(task)
    failure = follow(engine, request, progress, task.cancel, limit)
    if failure is None and progress.image_id:
        _check_triggers(engine, bases)
        return progress.image_id
    failure = failure or Failure("the build ended early")
    task.log.note(failure.text)
    stage = progress.stage_starting
    raise build_error(failure.text, stage, text, engine.image, timed_out=failure.timed_out)


def build_error(
    failure: str,
    stage: int | None,
    dockerfile_text: str,
    is_here: Callable[[str], object],
    *,
    timed_out: bool = False,
) -> MatrixkitError:
    """Explain a failed build: as the engine's fault, the registry's or the Dockerfile's.

    `stage` is the position of the stage at whose FROM the build failed, if it failed at one.
    """
    vanished = None if failure.startswith("The command '") else _VANISHED.search(failure)
    if vanished and vanished[1] not in dockerfile_text:
        problem = f"the engine gave up the build, as some image was removed: {one_line(failure)}"
        fix = "run it again, or raise infra_retries"
        return MachineError(problem, fix, cause="daemon", transient=True)
    if "no space left on device" in failure.lower():
        return engine_error("build the image", failure)
    detail = one_line(failure)
    problem = f"the image build failed: {detail}"
    stages = dockerfile.stages(dockerfile_text)
    if stage is not None and stage < len(stages) and not _BAD_FROM.search(failure):
        base = stages[stage].base
        if base.is_image and not is_here(base.reference):
            error = pull_error(base.reference, failure, transient=timed_out)
            if stage in dockerfile.needed_stages(stages) or type(error) is not UnavailableError:
                return error
            fix = "the legacy builder runs unused stages too: remove this one, or "
            return BuildError(problem, fix + dockerfile.USE_BUILDKIT, detail=detail)
    needs_buildkit = re.search(r"BuildKit|Unknown flag|unsupported modifier", failure)
    return BuildError(problem, dockerfile.USE_BUILDKIT if needs_buildkit else None, detail=detail)


def _check_triggers(engine: Engine, bases: Iterable[str]) -> None:
    """Check the bases' ONBUILD instructions. Only after the build is a base sure to be here."""
    for name in bases:
        config = (engine.image(name) or {}).get("Config") or {}
        for trigger in config.get("OnBuild") or ():
            dockerfile.check_buildable(trigger, engine.podman_version, f"an ONBUILD of {name}")


def _without_ignored(context: Files) -> Files:
    paths = {file.path for file in context.files}
    present = [name for name in _IGNORE_FILES if name in paths]
    if not present:
        return context
    name = present[0]
    text = dockerfile.read(context, name).removeprefix("\ufeff")
    lines = (line.strip() for line in text.splitlines() if not line.startswith("#"))
    rules = [_ignore_rule(line, name) for line in lines if line]

    def is_ignored(path: str) -> bool:
        for pattern, ignores in reversed(rules):
            if pattern.match(path):
                return ignores
        return False

    # The engine needs these, and itself keeps them out of the image if .dockerignore says so.
    kept = ("Dockerfile", name)
    return context.only(path for path in paths if path in kept or not is_ignored(path))


def _ignore_rule(line: str, file_name: str) -> tuple[re.Pattern[str], bool]:
    """Compile a line to the paths that it matches, and say whether it ignores or keeps them."""
    pattern = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
    tokens = _IGNORE_TOKEN.findall(pattern)
    parts = [_translated(token) for token in tokens]
    if tokens[-1:] == ["**"]:
        parts[-1] = ".*"
    elif tokens[:1] == ["**"] and not re.search(r"[*?\[\]\\]", pattern[2:]):
        # Docker takes a plain text after it for an ending.
        parts[0] = ".*"
    try:
        return re.compile("".join(parts) + r"(?:/|\Z)", re.DOTALL), not line.startswith("!")
    except re.error as error:
        raise BuildError(f"{file_name} has the bad pattern {line!r}: {error.msg}") from None


def _translated(token: str) -> str:
    if token.startswith("**"):
        return "(?:.*/)?"
    if token == "*":
        return "[^/]*"
    if token == "?":
        return "[^/]"
    if token.startswith("["):
        return token
    return re.escape(token[-1])
