"""The parts that one run works with, put together once."""

from __future__ import annotations

import threading
from functools import partial

from matrixkit.backends.protocol import BackendContext, Machine
from matrixkit.backends.registry import Backends
from matrixkit.config.lock import read_lock
from matrixkit.model.events import Emit
from matrixkit.model.settings import Settings
from matrixkit.plan.project import ProjectContext
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.models import Models
from matrixkit.prepare.sources import Sources
from matrixkit.prepare.tasks import Tasks
from matrixkit.record.writer import RecordWriter
from matrixkit.run.machine_state import MachineState
from matrixkit.run.options import RunOptions
from matrixkit.run.workers import Workers
from matrixkit.source.revision import Repositories
from matrixkit.source.tree import Tree, work_tree


class RunContext:
    def __init__(
        self,
        project: ProjectContext,
        options: RunOptions,
        host_environment: HostEnvironment,
        record: RecordWriter,
        emit: Emit,
        cancel: threading.Event,
    ) -> None:
        self.project = project
        self.options = options
        self.host_environment = host_environment
        self.record = record
        self.emit = emit
        self.cancel = cancel
        host_environment.project_root = project.root
        self.workers = Workers()
        self.tasks = Tasks(record, emit, cancel)
        context = BackendContext(
            root=project.root,
            state=project.state,
            run_id=record.plan.run_id,
            pools=project.pools,
            cancel=cancel,
            note=self.tasks.note,
            with_retries=self.tasks.with_retries,
            wake=partial(self.workers.post, lambda: None),
        )
        self.backends = Backends(context)
        # This opens the lock folder. One that cannot be used stops the run before it has a record.
        self.backends.local.pinned()
        self.machine_states: dict[Machine, MachineState] = {}
        self._lock = options.replay.pins if options.replay else read_lock(project.root)
        self.sources = Sources(Repositories(project.root, project.state / "git"), self._own_tree)
        self.models = Models(host_environment, self._lock, self.tasks)

    def _own_tree(self) -> Tree:
        if self.options.replay:
            return self.options.replay.tree
        assert self.project.source
        return work_tree(self.project.source, self.record.plan.origin.commit)

    def machine_state(self, settings: Settings) -> MachineState:
        machine = self.backends.machine(settings)
        if machine not in self.machine_states:
            self.machine_states[machine] = MachineState(
                machine,
                self.options,
                self._lock,
                self.host_environment,
                self.tasks,
                self.workers,
                self.emit,
            )
        return self.machine_states[machine]
