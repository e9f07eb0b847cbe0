"""Following a pull or a build: its log, its progress, its time limit and its end."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from typing import Any, NamedTuple

import docker
from docker.errors import APIError

from matrixkit.agent.threads import in_thread
from matrixkit.executors.docker.engine import Engine, hang_up
from matrixkit.executors.protocol import Task
from matrixkit.model.errors import StoppedError
from matrixkit.model.text import duration, one_line

Message = dict[str, Any]
_DOCKER_STEP = re.compile(r"Step \d+/\d+ : (.*)")
# Podman skips unused stages, and so says which one this is.
_PODMAN_STEP = re.compile(r"(?:\[(\d+)/\d+\] )?STEP \d+/\d+: (.*)")


class Failure(NamedTuple):
    """Why a pull or a build did not succeed."""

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
        if status == "Downloading" and detail.get("total"):
            self._layers[layer] = (detail.get("current", 0), detail["total"])
        elif status == "Download complete" and layer in self._layers:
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
) -> Failure | None:
    """Read a pull or build to its end, and return its failure. docker-py sets these no limit."""
    responses: list[Any] = []
    given_up = threading.Event()

    def read() -> Failure | None:
        # A client of its own, so that the hook sees only this request.
        with engine.doing("connect"), engine.connect().api as api:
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
        is_late = limit is not None and time.monotonic() - started > limit
        if is_late or cancel.is_set():
            given_up.set()
            # The engine gives up the work, and removes its container, once the connection closes.
            for response in responses:
                hang_up(response)
            if cancel.is_set():
                raise StoppedError
            text = f"not finished within setup_timeout ({duration(limit or 0)})"
            return Failure(text, timed_out=True)
    return reading.result()
