"""Bringing a cell's inputs to its machine, before it asks for devices."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from matrixkit.executors.protocol import Executor
from matrixkit.run.context import RunContext
from matrixkit.run.progress import cells_of_task
from matrixkit.run.scheduled_cell import ScheduledCell

# For this long no cell starts, so that a chain keeps its devices when it hands on little.
_HOLD_SECONDS = 0.5


@dataclass
class _Transfer:
    cells: list[ScheduledCell]
    started: float = field(default_factory=time.monotonic)


@dataclass
class Staging:
    """Use it from the scheduler's thread. Cells with the same inputs share a transfer."""

    context: RunContext
    on_end: Callable[[ScheduledCell, BaseException | None], None]
    _transfers: dict[tuple[int, tuple[str, ...]], _Transfer] = field(default_factory=dict)

    @property
    def is_about_to_end(self) -> bool:
        now = time.monotonic()
        return any(now - each.started < _HOLD_SECONDS for each in self._transfers.values())

    def start(self, cell: ScheduledCell) -> None:
        executor = cell.preparation.executor
        assert executor
        key = (id(executor), cell.placement.cell.needs)
        if key in self._transfers:
            self._transfers[key].cells.append(cell)
            return
        transfer = self._transfers[key] = _Transfer([cell])

        def ended(future: Future[None]) -> None:
            for each in self._transfers.pop(key).cells:
                self.on_end(each, future.exception())

        self.context.workers.start(partial(self._stage, executor, transfer), ended)

    def _stage(self, executor: Executor, transfer: _Transfer) -> None:
        context, placement = self.context, transfer.cells[0].placement
        cells_of_task.set(lambda _: tuple(cell.id for cell in list(transfer.cells)))

        def stage() -> None:
            executor.stage(context.outputs.inputs(placement.cell.needs), context.tasks.start)

        context.tasks.with_retries(stage, placement.settings.infra_retries)
