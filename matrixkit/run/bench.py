"""The parts that one run works with, put together once."""

from __future__ import annotations

import getpass
import itertools
import math
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial

from matrixkit.agent.ledger import Ledger
from matrixkit.agent.locks import SharedFolder, lock_folder_path
from matrixkit.config.lock import read_lock
from matrixkit.executors.protocol import Snapshot
from matrixkit.machines.local import Held, LocalMachine, Needs
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.events import Emit
from matrixkit.model.settings import Settings
from matrixkit.plan.project import Home
from matrixkit.prepare.bases import Bases, Once, open_executor
from matrixkit.prepare.builder import Builder
from matrixkit.prepare.models import Models
from matrixkit.prepare.sources import Sources
from matrixkit.prepare.surroundings import Surroundings
from matrixkit.prepare.tasks import Tasks
from matrixkit.record.writer import RecordWriter
from matrixkit.run.options import RunOptions
from matrixkit.run.strangers import Strangers
from matrixkit.run.waitlist import Claim, Waitlist
from matrixkit.run.workers import TICK, Workers, in_thread
from matrixkit.source.revision import Repositories
from matrixkit.source.tree import Tree, work_tree


def open_ledger() -> tuple[SharedFolder, Ledger]:
    user = f"user {os.getuid()}"
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    try:
        folder = SharedFolder(lock_folder_path())
        return folder, Ledger(folder, f"{user}, process {os.getpid()}")
    except OSError as error:
        raise lock_folder_fault(error) from None


def lock_folder_fault(error: OSError) -> MachineError:
    return MachineError(
        f"cannot keep leases in {lock_folder_path()}: {error.strerror}",
        "let every user write there, or point MATRIXKIT_LOCK_DIR at a folder that they all can",
        cause="lease",
    )


class Bench:
    def __init__(
        self,
        home: Home,
        options: RunOptions,
        surroundings: Surroundings,
        record: RecordWriter,
        emit: Emit,
        cancel: threading.Event,
    ) -> None:
        self.home, self.options, self.surroundings = home, options, surroundings
        self.record, self.emit, self.cancel = record, emit, cancel
        self.machine = LocalMachine(home.pools)
        self.workers = Workers()
        self.tasks = Tasks(record, emit, cancel)
        opener = partial(open_executor, home.root, home.state, record.plan.run_id)
        self._open_engine = partial(opener, containers=True)
        self._sweeping: set[str] = set()
        lock = options.replay.pins if options.replay else read_lock(home.root)
        self.sources = Sources(Repositories(home.root, home.state / "git"), self._own_tree)
        self.models = Models(surroundings, lock, self.tasks)
        self.bases = Bases(
            opener, self.tasks, lock, fresh=options.fresh, clear=options.clear_caches
        )
        locks, self.ledger = open_ledger()
        self.waitlist = Waitlist(self.ledger, Strangers(self.machine.strangers), emit)
        self.builder = Builder(
            machine=self.machine,
            surroundings=surroundings,
            tasks=self.tasks,
            locks=locks,
            lease=self._lease_for_step,
            protect=self._protect,
            fresh=options.fresh,
            once=Once(),
        )
        self._step_numbers = itertools.count(1)

    def _own_tree(self) -> Tree:
        if self.options.replay:
            return self.options.replay.tree
        assert self.home.source
        return work_tree(self.home.source)

    def sweep_after_dead_runs(self) -> None:
        """A container that is paused, or whose engine is slow, outlives a killed run's grace.

        Where the engine is out of this user's reach, the grace is all that there is to go by.
        """
        if runs := self.ledger.unswept - self._sweeping:
            self._sweeping |= runs
            sweep = in_thread(lambda: self._open_engine().sweep())
            sweep.add_done_callback(lambda _: self.workers.post(partial(self.ledger.swept, runs)))

    def _protect(self, snapshot: Snapshot) -> None:
        self.workers.post(partial(self.ledger.use_snapshot, snapshot.id))

    @contextmanager
    def _lease_for_step(self, title: str, needs: Needs, settings: Settings) -> Iterator[Held]:
        """A worker waits here while the scheduler's thread asks on its behalf."""
        granted: Future[Held] = Future()
        name = self.record.hidden.mask_text(f"{title} ({next(self._step_numbers)})")
        claim = Claim(
            name=name,
            needs=needs,
            line=name,
            can_start=lambda: True,
            start=granted.set_result,
            give_up=granted.set_exception,
            # Cells are waiting for it.
            weight=math.inf,
            busy_timeout=settings.busy_timeout,
        )
        self.workers.post(partial(self.waitlist.add, claim))
        try:
            while not wait([granted], TICK).done:
                if self.cancel.is_set():
                    raise StoppedError
            yield granted.result()
        finally:
            self.workers.post(partial(self.waitlist.remove, claim))
            self.workers.post(partial(self.ledger.release, name))
