"""Pulling and building base images."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from datetime import datetime
from typing import Any

import docker
from docker.errors import APIError
from docker.types.daemon import CancellableStream
from docker.utils import parse_repository_tag
from docker.utils.build import PatternMatcher

from matrixkit.executors.docker import dockerfile
from matrixkit.executors.docker.engine import ENGINE_ERRORS, LABEL, Engine, refusal
from matrixkit.executors.protocol import Snapshot, StartTask, Task
from matrixkit.model.errors import (
    BuildError,
    MachineError,
    MatrixkitError,
    StoppedError,
    UnavailableError,
)
from matrixkit.model.text import duration, one_line
from matrixkit.source.frozen import Files

Message = dict[str, Any]
# The engine gives these build arguments to RUN, and keeps them out of the image and its cache.
_PROXIES = [
    spell(f"{kind}_proxy") for kind in ("http", "https", "ftp", "no") for spell in (str, str.upper)
]
# The registry is there but unwell, which is no reason to move on to another runtime.
_REGISTRY_TROUBLE = re.compile(
    r"toomanyrequests|\b(?:429|50[0234]) [A-Z]|unexpected EOF|connection reset", re.IGNORECASE
)
# A build fails when anyone removes an image that it has made, or even one that it only passes in
# the cache, as it does every snapshot of the same base.
_VANISHED = re.compile(
    r"(?:unable to find image|No such image:|unknown parent image ID|failed to get digest)"
    r' "?sha256:(\w+)'
)


def pull(
    engine: Engine, reference: str, start: StartTask, limit: float | None, *, fresh: bool
) -> str:
    """The image's id. A copy that is already here is used, unless `fresh` can renew it."""
    local = engine.image(reference)
    if local and not (fresh and _is_pulled_tag(reference, local)):
        return str(local["Id"])
    try:
        with start(f"pull {reference}") as task:
            progress = _Progress(task)
            failure = _follow(
                engine,
                lambda api: api.pull(reference, stream=True, decode=True),
                progress,
                task.cancel,
                limit,
            )
            if failure is not None:
                task.log.note(failure)
                raise _pull_error(reference, failure)
    except UnavailableError as error:
        if not local:
            raise
        # The containerd store gives RepoDigests even to images that no registry knows.
        if "io.containerd.snapshotter" not in str(engine.info.get("DriverStatus")):
            raise MachineError(error.problem, error.fix, cause=error.cause) from None
    if (pulled := engine.image(reference)) is None:
        raise _pull_error(reference, "the pull ended early: unexpected EOF")
    return str(pulled["Id"])


def build(
    engine: Engine, context: Files, tag: str, task: Task, limit: float | None, **options: Any
) -> str:
    """The engine's own cache makes this quick when nothing has changed."""
    text = dockerfile.text_in(context, ".")
    # The engine's own `pull` option fails on a base that no registry has.
    for name in dockerfile.bases(text) if options["nocache"] else ():
        pull(engine, name, lambda _: nullcontext(task), limit, fresh=True)
    progress = _Progress(task)
    failure = _follow(
        engine,
        lambda api: api.build(
            fileobj=_without_ignored(context).archive(),  # type: ignore[arg-type]
            custom_context=True,
            tag=tag,
            labels={LABEL: "build"},
            buildargs={name: os.environ[name] for name in _PROXIES if name in os.environ},
            rm=True,
            forcerm=True,
            decode=True,
            **options,
        ),
        progress,
        task.cancel,
        limit,
    )
    if failure is None and progress.image_id:
        return progress.image_id
    failure = failure or "the build ended early"
    task.log.note(failure)
    raise build_error(failure, progress.instruction, text)


def build_error(failure: str, instruction: str, dockerfile_text: str) -> MatrixkitError:
    """Whose fault it is: the engine's, the registry's or the Dockerfile's."""
    vanished = None if failure.startswith("The command '") else _VANISHED.search(failure)
    if vanished and vanished[1] not in dockerfile_text:
        problem = f"the engine gave up the build, as some image was removed: {one_line(failure)}"
        fix = "run it again, or raise infra_retries"
        return MachineError(problem, fix, cause="daemon", transient=True)
    if base := re.match(r"FROM\s+(?:--\S+\s+)*(\S+)", instruction, re.IGNORECASE):
        return _pull_error(base[1], failure)
    if "no space left on device" in failure.lower():
        return refusal("build the image", failure)
    buildkit = "build it with docker buildx, and name it under image"
    return BuildError(
        f"the image build failed: {one_line(failure)}", buildkit if "BuildKit" in failure else None
    )


def as_base(engine: Engine, image: str, reference: str) -> Snapshot:
    if (about := engine.image(image)) is None:
        return Snapshot(image)
    name, _, wanted = reference.partition("@")
    repository = parse_repository_tag(name)[0]
    # One image may have come from several repositories, and under several digests.
    pullable = max(
        about.get("RepoDigests") or (),
        key=lambda each: (each.partition("@")[0] == repository, each.partition("@")[2] == wanted),
        default=None,
    )
    return Snapshot(about["Id"], created=timestamp(about.get("Created") or ""), pullable=pullable)


def timestamp(written: str) -> float:
    """The engine's times have more digits than Python 3.10 reads."""
    if not (parts := re.fullmatch(r"(.*?)(\.\d+)?(Z|[+-]\d\d:\d\d)", written)):
        return 0.0
    moment = datetime.fromisoformat(parts[1] + parts[3].replace("Z", "+00:00"))
    return max(0.0, moment.timestamp() + float(parts[2] or 0))


def is_here(image_id: str) -> bool:
    return Engine().image(image_id) is not None


def registry_digest(engine: Engine, reference: str, *, may_be_local: bool) -> str | None:
    """What the tag stands for in its registry now. None for an image that only this engine has."""
    with engine.doing(f"look up {reference}"):
        try:
            return str(engine.api.inspect_distribution(reference)["Descriptor"]["digest"])
        except APIError as error:
            failure = str(error.explanation or error)
    local = engine.image(reference) if may_be_local else None
    # The containerd store gives RepoDigests even to images that no registry knows.
    unknown_there = re.search(r"denied|not found|unknown|unauthorized", failure, re.IGNORECASE)
    in_containerd = "io.containerd.snapshotter" in str(engine.info.get("DriverStatus"))
    if local and (not _is_pulled_tag(reference, local) or (in_containerd and unknown_there)):
        return None
    raise MachineError(
        f"cannot look up {reference}: {one_line(failure)}",
        "check the name, the network and 'docker login'",
        cause="pull",
    )


def _is_pulled_tag(reference: str, image: Message) -> bool:
    """An image that `docker tag` gave a new name has digests, but of another repository."""

    def repository(name: str) -> str:
        short = re.sub(r"^(?:(?:index\.)?docker\.io/)?(?:library/)?", "", name)
        return str(parse_repository_tag(short)[0])

    sources = map(repository, image.get("RepoDigests") or ())
    return not re.search(r"sha256:\w+$", reference) and repository(reference) in sources


def _without_ignored(context: Files) -> Files:
    listed = next((file for file in context.files if file.path == ".dockerignore"), None)
    if listed is None:
        return context
    lines = b"".join(context.content(listed)).decode(errors="replace").splitlines()
    patterns = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
    ignored = PatternMatcher([*patterns, "!Dockerfile"])
    return context.only(file.path for file in context.files if not ignored.matches(file.path))  # type: ignore[arg-type]


def _pull_error(reference: str, failure: str) -> MatrixkitError:
    if "no space left on device" in failure.lower():
        return refusal(f"pull {reference}", failure)
    problem = f"cannot pull {reference}: {one_line(failure)}"
    if _REGISTRY_TROUBLE.search(failure) or failure.startswith("not finished"):
        return MachineError(problem, "try again later", cause="pull", transient=True)
    fix = "check the name, the network and 'docker login', or build or load the image here"
    return UnavailableError(problem, fix, cause="pull")


class _Progress:
    """Turns the engine's messages into a log and one line of progress."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._layers: dict[str, tuple[int, int]] = {}
        self.instruction = ""
        self.image_id: str | None = None

    def __call__(self, message: Message) -> None:
        self.image_id = (message.get("aux") or {}).get("ID", self.image_id)
        if text := message.get("stream"):
            self._task.log.write(text.encode(errors="replace"))
            if step := re.match(r"Step \d+/\d+ : (.*)", text):
                self.instruction = step[1]
                self._task.progress(one_line(text, 100))
            return
        layer, status = message.get("id", ""), message.get("status")
        detail = message.get("progressDetail") or {}
        if status == "Downloading" and detail.get("total"):
            self._layers[layer] = (detail.get("current", 0), detail["total"])
        elif status == "Download complete" and layer in self._layers:
            self._layers[layer] = (self._layers[layer][1],) * 2
        if status and not detail:
            self._task.log.note(f"{layer}: {status}" if layer else status)
        if self._layers:
            done, total = (sum(sizes) / 1e6 for sizes in zip(*self._layers.values(), strict=True))
            self._task.progress(f"{done:.0f} of {total:.0f} MB")


def _follow(
    engine: Engine,
    request: Callable[[docker.APIClient], Iterable[Message]],
    handle: Callable[[Message], None],
    cancel: threading.Event,
    limit: float | None,
) -> str | None:
    """Read a pull or build to its end, and return its failure. docker-py sets these no limit."""
    endings: list[str | Exception | None] = []
    responses: list[Any] = []

    def read() -> None:
        try:
            # A client of its own, so that the hook sees only this request.
            with engine.doing("connect"), engine.connect().api as api:
                api.hooks["response"].append(lambda response, **_: responses.append(response))
                endings.append(_first_failure(lambda: request(api), handle))
        except Exception as error:
            endings.append(error)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    started = time.monotonic()
    while reader.is_alive():
        reader.join(0.05)
        late = limit is not None and time.monotonic() - started > limit
        if not endings and (late or cancel.is_set()):
            # The engine gives up the work, and removes its container, once the connection closes.
            for response in responses:
                with suppress(*ENGINE_ERRORS, AttributeError):
                    CancellableStream(iter(()), response).close()
            if cancel.is_set():
                raise StoppedError
            return f"not finished within setup_timeout ({duration(limit or 0)})"
    if isinstance(endings[0], Exception):
        raise endings[0]
    return endings[0]


def _first_failure(
    messages: Callable[[], Iterable[Message]], handle: Callable[[Message], None]
) -> str | None:
    try:
        for message in messages():
            # Once progress has begun, a failure comes inside an HTTP 200.
            if "error" in message or "errorDetail" in message:
                return str(message.get("error") or message["errorDetail"].get("message"))
            handle(message)
    except APIError as error:
        return str(error.explanation or error)
    return None
