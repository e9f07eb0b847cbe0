"""Building an image with the engine's own BuildKit, and saying whose fault a failure is."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from matrixkit.executors.docker import build_context, buildx, dockerfile
from matrixkit.executors.docker.build import BuildRequest, platform_arguments, proxy_arguments
from matrixkit.executors.docker.buildkit_progress import BuildKitProgress
from matrixkit.executors.docker.dockerfile import Obstacle, Source
from matrixkit.executors.docker.engine import LABEL, Engine, engine_error
from matrixkit.executors.docker.images import pull, pull_error
from matrixkit.executors.host.trees import write_files
from matrixkit.executors.protocol import Task
from matrixkit.model.errors import BuildError, MachineError, MatrixkitError
from matrixkit.model.settings import Build
from matrixkit.model.text import duration, one_line
from matrixkit.source.frozen import Files

# A name that is not like this is the Dockerfile's fault, which BuildKit says better than a pull.
_REFERENCE = re.compile(
    r"(?:[\w.-]+(?::\d+)?/)?[a-z0-9]+(?:[._/-]+[a-z0-9]+)*(?::\w[\w.-]*)?(?:@sha256:[0-9a-f]{64})?"
)
# Steps that fetch an image.
_FRONT_END = re.compile(
    r"(?:resolve image config for |(?=docker-image://))(?:docker-image://)?(\S+)"
)
_BASE = re.compile(r"\[internal\] load metadata for (\S+)|(?:\[[^\]]*\] )?FROM (\S+)")
_POSITION = re.compile(r"\[[^\]]*\] +")
_EXIT_CODE = re.compile(r"exit code: (\d+)$")
# These hold ids that differ from build to build, and say nothing.
_NOISE = re.compile(
    r"failed to compute cache key: |failed to calculate checksum of ref \S+: "
    r"|rpc error: code = Unknown desc = |failed to solve with frontend \S+: "
)
_LOST_CONNECTION = re.compile(
    r"code = (?:Unavailable|Canceled|DeadlineExceeded)|error reading from server|no active session"
    r"|failed to receive status|context canceled"
)
_METADATA = "metadata.json"
# That of Docker 23, whose BuildKit was the first to know heredocs by itself.
_FIRST_API_WITH_HEREDOCS = (1, 42)


class NotStartedError(Exception):
    """buildx could not hand the build to the engine, so the legacy builder may still do it."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class _FrontEndError(MachineError):
    """The image that `# syntax` names could not be pulled."""


def build(engine: Engine, request: BuildRequest, task: Task) -> str:
    """Build the image, and return its id. With no change, BuildKit's cache makes this quick."""
    text = request.text
    check_age(engine, text)
    _pull_bases(engine, request, task)
    if may_have_triggers(engine, text, request.build):
        context = build_context.visible(request.source, request.build)
    else:
        context = build_context.used(request.source, request.build)
    try:
        return _solve(engine, request, text, context, task)
    except _FrontEndError as error:
        # Most files name it out of habit, and the legacy builder never needed a network for that.
        if dockerfile.other_syntax(text) or _lacks_heredocs_for(engine, text):
            raise
        task.log.note(f"{error.problem}; trying the engine's own front end")
        try:
            return _solve(engine, request, dockerfile.without_syntax(text), context, task)
        except BuildError as failure:
            if re.search(r"parse error|unsupported modifier", failure.detail):
                raise error from None
            raise


def check_age(engine: Engine, text: str) -> None:
    """Refuse heredocs where BuildKit would take their lines for instructions."""
    if "syntax" not in dockerfile.directives(text)[0] and _lacks_heredocs_for(engine, text):
        why = f"that of Docker {engine.version['Version']} is too old for it"
        fix = "start the Dockerfile with '# syntax=docker/dockerfile:1', or use Docker 23 or later"
        raise Obstacle(why, fix).error("the Dockerfile uses a heredoc")


def _lacks_heredocs_for(engine: Engine, text: str) -> bool:
    api = tuple(map(int, engine.version["ApiVersion"].split(".")))
    has_heredocs = any(each.heredocs for each in dockerfile.instructions(text))
    return has_heredocs and api < _FIRST_API_WITH_HEREDOCS


def may_have_triggers(engine: Engine, text: str, build: Build) -> bool:
    """Whether a base's ONBUILD instructions may read files. In doubt, as for an absent one, yes."""
    bases = _known_bases(engine, text, build)
    found = [engine.image(each.reference) for each in bases or ()]
    return bases is None or any(not it or (it.get("Config") or {}).get("OnBuild") for it in found)


def _known_bases(engine: Engine, text: str, build: Build) -> list[Source] | None:
    """List the images that the build needs. None if only the builder can tell."""
    stages = dockerfile.stages_for(text, build, platform_arguments(engine))
    is_resolved = all(source.is_resolved for stage in stages for source in stage.sources)
    if not is_resolved or dockerfile.other_syntax(text):
        return None
    return dockerfile.images_in(stages)


def _pull_bases(engine: Engine, request: BuildRequest, task: Task) -> None:
    """Pull them as any image. The engine could not name the digests of BuildKit's own pulls."""
    native = ("", platform_arguments(engine)["TARGETPLATFORM"])
    bases = _known_bases(engine, request.text, request.build) or ()
    names = dict.fromkeys(each.reference for each in bases if each.platform in native)
    for name in filter(_REFERENCE.fullmatch, names):
        pull(engine, name, lambda _: nullcontext(task), request.limit, fresh=request.fresh)


def _solve(engine: Engine, request: BuildRequest, text: str, context: Files, task: Task) -> str:
    progress = BuildKitProgress(task)
    with buildx.scratch_folder() as scratch:
        _write_context(context, scratch / "context")
        _write_dockerfile(request, text, scratch / "dockerfile")
        words = _command(engine, request, scratch)
        with buildx.running(engine, words, scratch, progress, task.cancel, request.limit) as ending:
            if ending is None:
                raise _timed_out(progress, request, task)
            if ending.code == 0:
                return _image_id(engine, json.loads((scratch / _METADATA).read_bytes()))
    with engine.doing("build the image"):
        engine.api.ping()
    if not progress.has_begun:
        raise NotStartedError(buildx.refused(progress.summary))
    raise _failure(progress, task)


def _image_id(engine: Engine, metadata: Mapping[str, str]) -> str:
    """Find the image, but not by its tag, which another run in this checkout may have taken."""
    # The containerd store knows an image by its manifest, and the older one by its config.
    for key in ("containerimage.digest", "containerimage.config.digest"):
        if key in metadata and (image := engine.image(metadata[key])):
            return str(image["Id"])
    problem = f"the engine at {engine.address} does not have the image that buildx just built"
    fix = "run it again, or set DOCKER_BUILDKIT=0"
    raise MachineError(problem, fix, cause="daemon", transient=True)


def _write_context(context: Files, folder: Path) -> None:
    # BuildKit takes a file for the one it got last time if their size and time are the same. And
    # a cache mount may hold what was built from a later version of it.
    now = time.time()
    folder.mkdir()
    write_files(replace(context, files=tuple(replace(f, mtime=now) for f in context.files)), folder)
    # Or the image would depend on the umask.
    for name in (".", *context.folders):
        (folder / name).chmod(0o755)


def _write_dockerfile(request: BuildRequest, text: str, folder: Path) -> None:
    name = build_context.ignore_file(request.source, request.build)
    rules = dockerfile.read(request.source, name) if name else ""
    folder.mkdir()
    (folder / "Dockerfile").write_bytes(text.encode(errors="surrogateescape"))
    # Never empty, so that it overrules any .dockerignore in the context.
    (folder / "Dockerfile.dockerignore").write_bytes(f"{rules}\n".encode(errors="surrogateescape"))


def _command(engine: Engine, request: BuildRequest, scratch: Path) -> list[str]:
    words = ["build", str(scratch / "context"), f"--file={scratch / 'dockerfile/Dockerfile'}"]
    words += ["--progress=plain", f"--metadata-file={scratch / _METADATA}"]
    words += [f"--tag={request.tag}", f"--label={LABEL}=build"]
    if request.build.target:
        words.append(f"--target={request.build.target}")
    if request.network == "host":
        words.append("--network=host")
    if request.fresh:
        words.append("--no-cache")
    # By name alone, as a proxy's address may hold a password.
    words += [f"--build-arg={name}" for name in proxy_arguments()]
    # In older versions, a bare ARG before the first stage empties a platform argument.
    bare = dockerfile.build_arguments(request.text, platform_arguments(engine))
    arguments = bare | request.build.args
    return words + [f"--build-arg={name}={value}" for name, value in arguments.items()]


def _timed_out(progress: BuildKitProgress, request: BuildRequest, task: Task) -> MatrixkitError:
    late = f"not finished within setup_timeout ({duration(request.limit or 0)})"
    task.log.note(late)
    name = task.log.secrets.mask_text(progress.current.name) if progress.current else ""
    if image := _FRONT_END.match(name) or _BASE.match(name):
        return pull_error(image[image.lastindex or 0], late, transient=True)
    at = f" at {one_line(_POSITION.sub('', name, 1), 100)}" if name else ""
    return BuildError(f"the image build failed{at}: {late}", "raise setup_timeout", detail=late)


def _failure(progress: BuildKitProgress, task: Task) -> MatrixkitError:
    mask = task.log.secrets.mask_text
    step = progress.failed
    said = mask(_NOISE.sub("", (step and step.error) or progress.summary))
    exited = _EXIT_CODE.search(said) if step else None
    if not exited and "no space left on device" in said.lower():
        return engine_error("build the image", said)
    if not exited and (_LOST_CONNECTION.search(said) or not progress.has_summary):
        problem = f"docker buildx ended before the image was built: {one_line(said)}"
        return MachineError(problem, "check the engine's own log", cause="daemon", transient=True)
    if step is None:
        return BuildError(f"the image build failed: {one_line(said)}", detail=one_line(said))
    if front_end := _FRONT_END.match(step.name):
        error = pull_error(front_end[1], said, transient=False)
        is_transient = isinstance(error, MachineError) and error.transient
        return _FrontEndError(error.problem, error.fix, cause="pull", transient=is_transient)
    if base := _BASE.match(step.name):
        return pull_error(base[1] or base[2], said, transient=False)
    if step.name.startswith(("exporting ", "[internal] ")):
        return engine_error("build the image", said)
    instruction = one_line(mask(_POSITION.sub("", step.name, 1)), 100)
    detail = f"{instruction}: {f'exit code {exited[1]}' if exited else one_line(said)}"
    output = mask("\n".join(step.lines))
    return BuildError(f"the image build failed at {detail}", detail=detail, output=output)
