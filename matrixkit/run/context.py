"""The parts that one run works with, put together once."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial

from matrixkit.backends.protocol import AllocationRequest, BackendContext, Machine
from matrixkit.backends.registry import Backends
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.config.lock import read_lock
from matrixkit.executors import running
from matrixkit.executors.protocol import Registry
from matrixkit.model.cell import Cell
from matrixkit.model.errors import StoppedError
from matrixkit.model.events import Emit
from matrixkit.model.settings import Settings
from matrixkit.plan.project import ProjectContext
from matrixkit.prepare.bases import Bases
from matrixkit.prepare.builder import BuildContext
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.models import Models
from matrixkit.prepare.runtimes import Placement, RuntimeSelector
from matrixkit.prepare.shared_limits import with_highest_limits
from matrixkit.prepare.sources import Sources
from matrixkit.prepare.tasks import Tasks
from matrixkit.record.writer import RecordWriter
from matrixkit.run.device_queue import DeviceQueue, QueuedJob
from matrixkit.run.options import RunOptions
from matrixkit.run.outputs import RunOutputs
from matrixkit.run.snapshot_builds import Preparation, SnapshotBuilds
from matrixkit.run.workers import TICK, Workers
from matrixkit.source.revision import Repositories, Tree, work_tree


class RunContext:
    def __init__(
        self,
        project: ProjectContext,
        options: RunOptions,
        host_environment: HostEnvironment,
        record: RecordWriter,
        outputs: RunOutputs,
        emit: Emit,
        cancel: threading.Event,
    ) -> None:
        self.project = project
        self.options = options
        self.host_environment = host_environment
        self.record = record
        self.outputs = outputs
        cells = record.plan.own_cells
        self.cell_ids = {cell.id for cell in cells}
        # The cells that others need.
        self.needed = {need for cell in cells for need in cell.needs}
        self.emit = emit
        self.cancel = cancel
        host_environment.project_root = project.root
        self.workers = Workers()
        self.tasks = Tasks(record, emit, cancel)
        self.registry = self._registry()
        context = BackendContext(
            root=project.root,
            state=project.state,
            run_id=record.plan.run_id,
            pools=project.pools,
            cancel=cancel,
            note=self.tasks.note,
            with_retries=self.tasks.with_retries,
            wake=partial(self.workers.post, lambda: None),
            record=record.folder,
            registry=self.registry,
        )
        self.backends = Backends(context)
        # This opens the lock folder. One that cannot be used stops the run before it has a record.
        self.backends.local.poll([])
        self.machine_states: dict[Machine, MachineState] = {}
        # By image, the settings with which a list of runtimes looks for it.
        self._base_settings: dict[tuple[object, ...], Settings] = {}
        self.pins = options.replay.pins if options.replay else read_lock(project.root)
        self.sources = Sources(Repositories(project.root, project.state / "git"), self._own_tree)
        self.models = Models(host_environment, self.pins, self.tasks)

    def _registry(self) -> Registry | None:
        options = self.options
        if self.project.registry is None:
            return None
        # `prepare --push` is where the one fresh build is made.
        takes_fresh = bool(options.fresh_id) and not options.pushes
        return Registry(
            self.project.registry,
            self.cancel,
            self.host_environment.kept_out_of_images,
            # An older build may differ in something unrecorded, and mislead a search.
            takes=not options.is_trial and (takes_fresh or not options.fresh),
            fresh_id=options.fresh_id,
            is_trial=options.is_trial,
        )

    def place(self, cells: Sequence[Cell], *, strict: bool) -> dict[str, Placement]:
        """Choose each cell's runtime. With `strict`, that is the first of its list."""
        find_base = partial(self._look_for_base, cells)
        selector = RuntimeSelector(self.backends.machine, find_base, self.tasks.note, strict)
        return selector.place(cells)

    def _look_for_base(self, cells: Sequence[Cell], settings: Settings) -> None:
        """Raise UnavailableError if the engine or the image cannot be had."""
        bases = self.machine_state(settings).bases
        if self.backends[settings.backend].on_demand:
            # Waiting here for the machine itself would hold up every cell.
            bases.executor(settings)
            return
        image = settings.image_source
        if image not in self._base_settings:
            variants = [each for cell in cells for each in cell.variants]
            sharing = [each for each in variants if each.image_source == image]
            self._base_settings[image] = with_highest_limits(settings, sharing)
        bases.base(self._base_settings[image], self.sources.own.files)

    def _own_tree(self) -> Tree:
        if self.options.replay:
            return self.options.replay.tree
        assert self.project.source
        with self.tasks.chore("copy the source") as progress:
            return work_tree(self.project.source, self.record.plan.origin.commit, progress)

    def machine_state(self, settings: Settings) -> MachineState:
        machine = self.backends.machine(settings)
        if machine not in self.machine_states:
            self.machine_states[machine] = MachineState(machine, self)
        return self.machine_states[machine]

    def snapshot_builds(
        self,
        machine_state: MachineState,
        *,
        lacks_only_a_slot: Callable[[Preparation], bool],
        on_prepared: Callable[[Preparation], None],
        on_failed: Callable[[Preparation, BaseException], None],
    ) -> SnapshotBuilds:
        return SnapshotBuilds(
            machine_state.bases,
            self.models,
            machine_state.build_context,
            self.sources.own.files,
            self.workers,
            lacks_only_a_slot,
            on_prepared,
            on_failed,
        )


class MachineState:
    """A machine, and what one run keeps for it: its queue, its executors and its base images."""

    def __init__(self, machine: Machine, run: RunContext) -> None:
        self.machine = machine
        self._workers = run.workers
        self._cancel = run.cancel
        fresh = run.options.fresh
        self.bases = Bases(
            machine, run.tasks, run.pins, fresh=fresh, clear=run.options.clear_caches
        )
        self.queue = DeviceQueue(machine, run.emit)
        self.build_context = BuildContext(
            machine,
            run.host_environment,
            run.tasks,
            self._allocate_for_step,
            fresh=fresh,
            pulls=bool(run.registry and run.registry.takes),
        )
        # After a fault of its engine, no container is started until then.
        self.engine_rests_until = 0.0

    @contextmanager
    def _allocate_for_step(
        self, name: str, resources: Resources, settings: Settings
    ) -> Iterator[Allocation]:
        """Hold devices for a set-up step. A worker waits here while the scheduler asks for them."""
        granted: Future[Allocation] = Future()
        request = AllocationRequest(
            name,
            resources,
            group=name,
            busy_timeout=settings.busy_timeout,
            in_container=settings.in_container,
        )
        job = QueuedJob(
            request,
            # First of all, as cells are waiting for it.
            rank=(-math.inf, 0),
            can_start=lambda: True,
            start=granted.set_result,
            refuse=granted.set_exception,
        )
        left: list[running.Orphan] = []
        self._workers.post(partial(self.queue.add, job))
        try:
            while not wait([granted], TICK).done:
                if self._cancel.is_set():
                    raise StoppedError
            with running.collecting_orphans(left):
                yield granted.result()
        finally:
            self._workers.post(partial(self.queue.withdraw, name))
            self._workers.post(partial(self.queue.release, name, left))
