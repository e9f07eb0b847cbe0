"""Another machine's Hub cache, as seen from here."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from matrixkit.agent.files import read_chunks
from matrixkit.agent.rpc import Channel, ChannelClosedError, Client
from matrixkit.backends.hub_cache import CachedFile, CachedModel
from matrixkit.backends.hub_view import Ref
from matrixkit.backends.protocol import BackendContext, HubCache
from matrixkit.executors.protocol import StartTask, Task
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.text import counted, duration

_PROGRESS_SECONDS = 0.5


@dataclass(eq=False)
class RemoteHubCache(HubCache):
    machine: str
    connect: Callable[[], Client]
    context: BackendContext

    def add(self, model: CachedModel, source: Path, start: StartTask, limit: float | None) -> None:
        began = time.monotonic()

        def check() -> None:
            if self.context.cancel.is_set():
                raise StoppedError
            if limit is not None and time.monotonic() - began > limit:
                raise MachineError(
                    f"{model.name} was not copied to {self.machine} within {duration(limit)}",
                    "raise setup_timeout, or name fewer files",
                    cause="hub",
                )

        with ExitStack() as stack:
            channel = stack.enter_context(self.connect().stream("hub.receive", model))
            title = f"copy {model.name} to {self.machine}"
            # Another run may be copying the same.
            while not channel.readable_within(0.1):
                check()
            with self._cache_errors(f"take {model.name}"):
                missing: list[CachedFile] = channel.receive()
            if missing:
                task = stack.enter_context(start(title))
                # If the machine stops listening, as when its disk is full, its answer says why.
                with suppress(ChannelClosedError):
                    _send(channel, [model.path_in(source, file) for file in missing], task, check)
            with self._cache_errors(f"take {model.name}"):
                channel.receive()

    def make_view(self, refs: Sequence[Ref]) -> str:
        rpc = self.connect()
        with self._cache_errors("be set up for offline"):
            return str(rpc.call("hub.make_view", list(refs)))

    @contextmanager
    def _cache_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            why = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
            raise MachineError(
                f"the Hub cache on {self.machine} cannot {what}: {why}",
                "check its permissions and free space, or point HF_HOME there at another folder",
                cause="hub",
            ) from None


def _send(channel: Channel, paths: list[Path], task: Task, check: Callable[[], None]) -> None:
    total = sum(path.stat().st_size for path in paths)
    done = 0
    shown_at = 0.0
    for path in paths:
        for chunk in read_chunks(path):
            check()
            channel.send(chunk)
            done += len(chunk)
            if time.monotonic() - shown_at > _PROGRESS_SECONDS:
                shown_at = time.monotonic()
                task.progress(f"{done / 1e6:.0f} of {total / 1e6:.0f} MB")
        channel.send(b"")
    task.log.note(f"sent {counted(len(paths), 'file')}, {total} bytes")
