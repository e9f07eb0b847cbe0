"""Base images: pulling them, following a pull, push or build, and what is known of an image."""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from datetime import datetime
from typing import Any, NamedTuple

import docker
from docker.errors import APIError

from matrixkit.agent.threads import in_thread
from matrixkit.executors.docker import credentials
from matrixkit.executors.docker.engine import Engine, engine_error, hang_up
from matrixkit.executors.protocol import Snapshot, StartTask, Task
from matrixkit.model.errors import MachineError, MatrixkitError, StoppedError, UnavailableError
from matrixkit.model.text import digest, duration, one_line

# What a set-up step gets from its base image, or a snapshot keeps of it.
_INHERITED_CONFIG = ("Env", "User", "WorkingDir", "Entrypoint", "Volumes", "Labels")
# These change no step. But two images with one key would keep taking the tag from each other.
_OTHER_CONFIG = ("Cmd", "ExposedPorts", "StopSignal", "Healthcheck")
# The registry is there but unwell, which is no reason to move on to another runtime.
_REGISTRY_TROUBLE = re.compile(
    r"toomanyrequests|\b(?:429|50[0234]) [A-Z]|unexpected EOF|connection reset", re.IGNORECASE
)
_DAY = 24 * 3600
Message = dict[str, Any]
_DOCKER_STEP = re.compile(r"Step \d+/\d+ : (.*)")
# Podman skips unused stages, and so says which one this is.
_PODMAN_STEP = re.compile(r"(?:\[(\d+)/\d+\] )?STEP \d+/\d+: (.*)")


def pull(
    engine: Engine, reference: str, start: StartTask, limit: float | None, *, fresh: bool
) -> str:
    """Get an image, and return its id. A local copy is used, unless `fresh` can renew it."""
    local = engine.image(reference)
    if local and not (fresh and is_pulled_tag(reference, local)):
        return str(local["Id"])
    try:
        with start(f"pull {reference}") as task:
            progress = Progress(task)
            login = credentials.login_for(engine, reference)
            failure = follow(
                engine,
                lambda api: api.pull(reference, stream=True, decode=True, auth_config=login),
                progress,
                task.cancel,
                limit,
            )
            if failure is not None:
                task.log.note(failure.text)
                raise pull_error(reference, failure.text, transient=failure.timed_out)
    except UnavailableError as error:
        if not local:
            raise
        if not engine.gives_all_images_digests:
            raise MachineError(error.problem, error.fix, cause=error.cause) from None
    if (pulled := engine.image(reference)) is None:
        raise pull_error(reference, "the pull ended early: unexpected EOF", transient=True)
    return str(pulled["Id"])


def is_pulled_tag(reference: str, image: dict[str, Any]) -> bool:
    """Whether the tag came from a registry. `docker tag` keeps another repository's digests."""

    def repository(name: str) -> str:
        short = re.sub(r"^(?:(?:index\.)?docker\.io/)?(?:library/)?", "", name)
        return repository_of(short)

    sources = map(repository, image.get("RepoDigests") or ())
    return not re.search(r"sha256:\w+$", reference) and repository(reference) in sources


def repository_of(reference: str) -> str:
    """Strip any tag and digest."""
    return re.sub(r":[^:/]*$", "", reference.partition("@")[0])


def pull_error(reference: str, failure: str, *, transient: bool) -> MatrixkitError:
    """Explain a failed pull. With `transient`, the caller knows that another may succeed."""
    if "no space left on device" in failure.lower():
        return engine_error(f"pull {reference}", failure)
    problem = f"cannot pull {reference}: {one_line(failure)}"
    if transient or _REGISTRY_TROUBLE.search(failure):
        return MachineError(problem, "try again later", cause="pull", transient=True)
    if "invalid reference format" in failure:
        # No machine has it, so it is no reason to move on to another runtime.
        return MachineError(problem, "correct the image's name", cause="pull")
    fix = "check the name, the network and 'docker login', or build or load the image here"
    return UnavailableError(problem, fix, cause="pull")


def as_base(engine: Engine, image: str, reference: str) -> Snapshot:
    if (about := engine.image(image)) is None:
        return Snapshot(image)
    name, _, wanted = reference.partition("@")
    repository = repository_of(name)
    # One image may have come from several repositories, and under several digests.
    # Podman files the images that it builds or loads under localhost/.
    digests = (each for each in about.get("RepoDigests") or () if not each.startswith("localhost/"))
    pullable = max(
        digests,
        key=lambda each: (each.partition("@")[0] == repository, each.partition("@")[2] == wanted),
        default=None,
    )
    created = timestamp(about.get("Created") or "")
    return Snapshot(about["Id"], created=created, pullable=pullable, key=content_key(about))


def content_key(image: dict[str, Any]) -> str:
    """Name an image by its files, platform and settings. Its id differs from engine to engine."""
    config = image.get("Config") or {}
    # Engines write a setting that is unset as absent, null or empty.
    settings = {
        name: config[name] for name in (*_INHERITED_CONFIG, *_OTHER_CONFIG) if config.get(name)
    }
    # These are digests of the unpacked layers, so no registry's compression changes them.
    layers = image["RootFS"].get("Layers") or []
    return digest(image["Os"], image["Architecture"], layers, json.dumps(settings, sort_keys=True))


def timestamp(written: str) -> float:
    """Parse one of the engine's times, which have more digits than Python 3.10 reads."""
    if not (parts := re.fullmatch(r"(.*?)(\.\d+)?(Z|[+-]\d\d:\d\d)", written)):
        return 0.0
    moment = datetime.fromisoformat(parts[1] + parts[3].replace("Z", "+00:00"))
    return max(0.0, moment.timestamp() + float(parts[2] or 0))


def last_tagged(engine: Engine, image_id: str, created: float) -> float:
    """Not every engine says when an image was tagged. The time at which it was made stands in."""
    metadata = (engine.image(image_id) or {}).get("Metadata") or {}
    return max(created, timestamp(metadata.get("LastTagTime") or ""))


def registry_digest(engine: Engine, reference: str, *, may_be_local: bool) -> str | None:
    """Ask the registry what a tag stands for. None for an image that only this engine has."""
    with engine.doing(f"look up {reference}"):
        try:
            login = credentials.login_for(engine, reference)
            found = engine.api.inspect_distribution(reference, auth_config=login)
            return str(found["Descriptor"]["digest"])
        except APIError as error:
            failure = str(error.explanation or error)
    local = engine.image(reference) if may_be_local else None
    # The containerd store gives RepoDigests even to images that no registry knows.
    unknown_there = re.search(r"denied|not found|unknown|unauthorized", failure, re.IGNORECASE)
    in_containerd = engine.has_containerd_store
    if local and (not is_pulled_tag(reference, local) or (in_containerd and unknown_there)):
        return None
    if engine.podman_version:
        raise MachineError(
            f"cannot look up {reference}: Podman's API has no way to ask a registry about a tag",
            "use a Docker engine for this, or write the digest after the tag, as @sha256:...",
            cause="pull",
        )
    raise MachineError(
        f"cannot look up {reference}: {one_line(failure)}",
        "check the name, the network and 'docker login'",
        cause="pull",
    )


class Failure(NamedTuple):
    """Why a pull, push or build did not succeed."""

    text: str
    timed_out: bool = False


class Progress:
    """Turns the engine's messages into a log and one line of progress."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._layers: dict[str, tuple[int, int]] = {}
        self._stages_begun = 0
        # The position of the stage whose FROM is the step under way.
        self.stage_starting: int | None = None
        self.image_id: str | None = None

    def __call__(self, message: Message) -> None:
        self.image_id = (message.get("aux") or {}).get("ID", self.image_id)
        if text := message.get("stream"):
            self._task.log.write(text.encode(errors="replace"))
            if step := _DOCKER_STEP.match(text):
                self._begin_step(text, step[1], self._stages_begun)
            elif step := _PODMAN_STEP.match(text):
                self._begin_step(text, step[2], int(step[1] or 1) - 1)
            return
        layer, status = message.get("id", ""), message.get("status")
        detail = message.get("progressDetail") or {}
        if status in ("Downloading", "Pushing") and detail.get("total"):
            self._layers[layer] = (detail.get("current", 0), detail["total"])
        elif status in ("Download complete", "Pushed") and layer in self._layers:
            self._layers[layer] = (self._layers[layer][1],) * 2
        if status and not detail:
            self._task.log.note(f"{layer}: {status}" if layer else status)
        if self._layers:
            done, total = (sum(sizes) / 1e6 for sizes in zip(*self._layers.values(), strict=True))
            self._task.progress(f"{done:.0f} of {total:.0f} MB")

    def _begin_step(self, text: str, instruction: str, stage: int) -> None:
        self._task.progress(one_line(text, 100))
        self.stage_starting = None
        if instruction.upper().split()[:1] == ["FROM"]:
            self.stage_starting = stage
            self._stages_begun += 1


def follow(
    engine: Engine,
    request: Callable[[docker.APIClient], Iterable[Message]],
    handle: Callable[[Message], None],
    cancel: threading.Event,
    limit: float | None,
    why_give_up: Callable[[], str | None] = lambda: None,
) -> Failure | None:
    """Read a pull, push or build to its end, and return its failure.

    `handle` is called on another thread, and `why_give_up` again and again on this one.
    """
    responses: list[Any] = []
    given_up = threading.Event()

    def read() -> Failure | None:
        # A client of its own, so that the hook sees only this request.
        with engine.doing("connect"), engine.connect().api as api:
            # The limits are ours. docker-py would give up on a push after a minute of silence.
            api.timeout = _DAY
            api.hooks["response"].append(lambda response, **_: responses.append(response))
            try:
                for message in request(api):
                    # Once progress has begun, a failure comes inside an HTTP 200.
                    if "error" in message or "errorDetail" in message:
                        text = message.get("error") or message["errorDetail"].get("message")
                        return Failure(str(text))
                    # For a connection that `hang_up` cannot end, or that had no response yet.
                    if given_up.is_set():
                        raise StoppedError
                    handle(message)
            except APIError as error:
                return Failure(str(error.explanation or error))
            finally:
                for response in responses:
                    response.close()
        return None

    reading = in_thread(read)
    started = time.monotonic()
    while wait([reading], 0.05).not_done:
        reason = why_give_up()
        if limit is not None and time.monotonic() - started > limit:
            reason = f"not finished within setup_timeout ({duration(limit)})"
        if reason or cancel.is_set():
            given_up.set()
            # The engine gives up the work, and removes its container, once the connection closes.
            for response in responses:
                hang_up(response)
            if cancel.is_set():
                raise StoppedError
            return Failure(str(reason), timed_out=True)
    return reading.result()
