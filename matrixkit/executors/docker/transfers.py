"""Pulls and pushes of one repository's tags, which give up on a registry that has gone silent."""

from __future__ import annotations

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

import docker
from docker.errors import NotFound
from msgspec import Struct

from matrixkit.executors.docker import credentials
from matrixkit.executors.docker.engine import ENGINE_ERRORS, Engine, removed_meanwhile
from matrixkit.executors.docker.images import Message, Progress, follow
from matrixkit.executors.protocol import StartTask, Task
from matrixkit.model.errors import MachineError
from matrixkit.model.text import duration, one_line

# Left to itself, an engine tries each layer for most of a minute, and waits for ever for a byte.
PULL_SILENCE_SECONDS = 20.0
# A registry may take long to store a large layer.
_PUSH_SILENCE_SECONDS = 120.0
# While the layers wait behind another pull's, or are being unpacked.
_ENGINE_SILENCE_SECONDS = 600.0
_WAITS_FOR_REGISTRY = ("Pulling fs layer", "Downloading", "Preparing", "Pushing", "Retrying")
_DENIED = re.compile(
    r"denied|unauthorized|forbidden|no basic auth|authentication required|insufficient_scope",
    re.IGNORECASE,
)
# A web server that is no registry says "page not found".
_ABSENT = re.compile(r"(?:manifest|name) unknown|(?<!page )not found", re.IGNORECASE)
# Another run on the engine may remove a tag between our setting it and the start of the push.
_UNTAGGED = re.compile(r"tag does not exist|does not exist locally|image not known")
_TAGGING_TRIES = 10
_DIGEST = re.compile(r"[Dd]igest: (sha256:[0-9a-f]{64})")


class RegistryError(MachineError):
    """A pull or a push did not succeed."""

    def __init__(self, problem: str, *, cause: str) -> None:
        self.is_denied = bool(_DENIED.search(problem))
        fix = "check the name and the network"
        if self.is_denied:
            fix = "run 'docker login' with an account that may use it"
        super().__init__(problem, fix, cause=cause, transient=not self.is_denied)


class Transferred(Struct, frozen=True):
    # Of the manifest. Not every engine says.
    digest: str | None


class Repository(Struct, frozen=True):
    engine: Engine
    name: str
    cancel: threading.Event

    def reference(self, tag: str) -> str:
        return f"{self.name}:{tag}"

    def pull(self, tag: str, start: StartTask | None, limit: float | None) -> Transferred | None:
        """Returns None if the registry has no such tag. A task is started only if it has."""
        reference = self.reference(tag)
        login = credentials.login_for(self.engine, reference)

        def request(api: docker.APIClient) -> Iterable[Message]:
            yield from api.pull(reference, stream=True, decode=True, auth_config=login)

        with ExitStack() as stack:

            def open_task() -> Task | None:
                return stack.enter_context(start(f"pull {reference}")) if start else None

            watch = _Watch(open_task, PULL_SILENCE_SECONDS)
            failure = self._follow(request, watch, limit)
            if failure is None:
                return Transferred(watch.digest)
            if _ABSENT.search(failure) and not _DENIED.search(failure):
                return None
            raise RegistryError(f"cannot pull from {self.name}: {failure}", cause="pull")

    def push(self, image_id: str, tag: str, task: Task, limit: float | None) -> Transferred:
        reference = self.reference(tag)
        login = credentials.login_for(self.engine, reference)

        def request(api: docker.APIClient) -> Iterable[Message]:
            yield from api.push(self.name, tag, stream=True, decode=True, auth_config=login)

        for _ in range(_TAGGING_TRIES):
            self.tag(image_id, tag)
            watch = _Watch(lambda: task, _PUSH_SILENCE_SECONDS)
            failure = self._follow(request, watch, limit)
            if not (failure and _UNTAGGED.search(failure)):
                break
        if failure:
            raise RegistryError(f"cannot push to {self.name}: {failure}", cause="push")
        return Transferred(watch.digest)

    def tag(self, image_id: str, tag: str) -> None:
        with self.engine.doing("tag an image"):
            try:
                self.engine.api.tag(image_id, self.name, tag)
            except NotFound:
                raise removed_meanwhile() from None

    def untag(self, tag: str) -> None:
        """Remove the engine's tag, and with it an image that nothing else needs."""
        with suppress(*ENGINE_ERRORS):
            self.engine.api.remove_image(self.reference(tag), noprune=True)

    def _follow(
        self,
        request: Callable[[docker.APIClient], Iterable[Message]],
        watch: _Watch,
        limit: float | None,
    ) -> str | None:
        failure = follow(self.engine, request, watch.messages.append, self.cancel, limit, watch)
        watch.read_messages()
        if failure is None:
            return None
        if watch.task:
            watch.task.log.note(failure.text)
        return one_line(failure.text)


class _Watch:
    """Shows a transfer's messages, and notices when they tell of no more progress."""

    def __init__(self, open_task: Callable[[], Task | None], silence_seconds: float) -> None:
        # Another thread adds to them.
        self.messages: deque[Message] = deque()
        self.digest: str | None = None
        self.task: Task | None = None
        self._open_task = open_task
        self._silence_seconds = silence_seconds
        self._progress: Progress | None = None
        # By layer: its status, and how many bytes that has got through.
        self._layers: dict[str, tuple[str, int]] = {}
        self._moved_at = time.monotonic()

    def __call__(self) -> str | None:
        """Say why to give up, if it is time to."""
        self.read_messages()
        statuses = [status for status, _ in self._layers.values()]
        if not statuses or any(each.startswith(_WAITS_FOR_REGISTRY) for each in statuses):
            who, limit = "the registry", self._silence_seconds
        else:
            who, limit = "the engine", _ENGINE_SILENCE_SECONDS
        if time.monotonic() - self._moved_at > limit:
            return f"{who} has been silent for {duration(limit)}"
        return None

    def read_messages(self) -> None:
        while self.messages:
            message = self.messages.popleft()
            self._note_progress(message)
            if self.task is None and (task := self._open_task()):
                self.task, self._progress = task, Progress(task)
            if self._progress:
                self._progress(message)

    def _note_progress(self, message: Message) -> None:
        status = message.get("status") or ""
        if found := _DIGEST.search(status):
            self.digest = found[1]
        if "progressDetail" not in message or "id" not in message:
            return
        state = (status, (message["progressDetail"] or {}).get("current", 0))
        # Some engines repeat a message, and a count-down to the next try is no progress either.
        if state != self._layers.get(message["id"]) and not status.startswith("Retrying"):
            self._moved_at = time.monotonic()
        self._layers[message["id"]] = state
