"""Building the layers of a recipe that a slot does not have yet."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from matrixkit.agent.supervise import Limits
from matrixkit.backends.devices.tpu import CPU_ONLY
from matrixkit.backends.protocol import AttachedDevices, Machine
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.executors.downloads import size_warning
from matrixkit.executors.file_times import Inputs, step_name
from matrixkit.executors.multi_node.executor import PerWorkerAttachment, attachment_of
from matrixkit.executors.protocol import Executor, Job, Pulled, Sandbox, Slot, Snapshot, Task
from matrixkit.executors.running import run_to_completion, warnings_in
from matrixkit.judge.context import JobContext
from matrixkit.model.errors import StoppedError
from matrixkit.model.result import SetupError, Status
from matrixkit.model.settings import Settings
from matrixkit.model.text import counted, digest
from matrixkit.prepare.bases import Once
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.packages.targets import uses_uv_project
from matrixkit.prepare.prepared_slot import Built, PreparedSlot, open_when_caches_are_free
from matrixkit.prepare.recipe import Layer, Recipe, emptying_layer, source_key
from matrixkit.prepare.sharing import has_image_snapshots, shareable
from matrixkit.prepare.tasks import Tasks
from matrixkit.source.index import source_index

# Those of a cell's variables that come with its allocation.
_ALLOCATION_VARIABLES = ("MATRIXKIT_DEVICES", "MASTER_ADDR", "MASTER_PORT", "PET_MASTER_PORT")
_step_numbers = itertools.count(1)


@dataclass(frozen=True)
class BuildContext:
    """What all of one run's builds on one machine share."""

    machine: Machine
    host_environment: HostEnvironment
    tasks: Tasks
    # Waits for a step's devices, and holds them for a block.
    allocate: Callable[[str, Resources, Settings], AbstractContextManager[Allocation]]
    fresh: bool
    # Whether to ask the registry for a snapshot before building it.
    pulls: bool = False
    once: Once = field(default_factory=Once)
    # By the keys up to the step and its conditions, so that no other slot tries it again.
    failures: dict[tuple[str, ...], SetupError] = field(default_factory=dict)


class Builder:
    """Builds one recipe in one slot."""

    def __init__(
        self, context: BuildContext, recipe: Recipe, executor: Executor, slot: Slot, base: Snapshot
    ) -> None:
        self._context = context
        self._machine = context.machine
        self._tasks = context.tasks
        self._recipe = recipe
        self._executor = executor
        self._slot = slot
        self._base = base

    def existing(self) -> list[Snapshot]:
        """Find the leading layers that the slot already has."""
        found = [self._base]
        for layer in self._recipe.layers:
            snapshot = self._find(layer, found[-1])
            if snapshot is None:
                break
            found.append(snapshot)
        return found[1:]

    def is_under_way(self, existing: list[Snapshot]) -> bool:
        """Whether any process is making the layer that follows the `existing` ones."""
        if len(existing) == len(self._recipe.layers):
            return False
        parent = existing[-1] if existing else self._base
        return self._machine.is_locked(self._lock_name(self._recipe.layers[len(existing)], parent))

    def build(self) -> PreparedSlot:
        """Make what the slot lacks. The caller has reserved it."""
        return PreparedSlot(self._executor, self._slot, self._build(), self._rebuild, self._tasks)

    def _build(self) -> Built:
        failures = self._context.failures
        snapshot, inputs = self._base, self._first_inputs()
        path: tuple[str, ...] = (self._base.id,)
        pending = list(self._layers())
        while pending:
            if pulled := self._pull(pending, snapshot):
                snapshot = self._use(pulled.snapshot)
                for seconds in pulled.seconds:
                    layer = pending.pop(0)
                    path += (layer.key,)
                    inputs = _with_layer(inputs, layer, seconds)
                continue
            layer = pending.pop(0)
            path += (layer.key,)
            attempted = (*path, layer.conditions)
            if attempted in failures and self._find(layer, snapshot) is None:
                raise failures[attempted]
            retrying = partial(self._tasks.with_retries, most=layer.settings.infra_retries)
            if patched := retrying(partial(self._patched, layer, snapshot, inputs)):
                return patched
            work = partial(retrying, partial(self._find_or_make, layer, snapshot, inputs))
            try:
                snapshot = self._context.once.get(
                    self._lock_name(layer, snapshot), work, layer.conditions
                )
            except SetupError as error:
                failures[attempted] = error
                raise
            if layer.earlier and layer.files:
                layer.earlier.remember(layer.files)
            snapshot = _titled(snapshot, layer)
            inputs = _with_layer(inputs, layer, snapshot.seconds)
        return Built(snapshot, self._recipe.overlay, inputs)

    def _pull(self, pending: Sequence[Layer], parent: Snapshot) -> Pulled | None:
        """Take the first of the layers from the registry, if that spares a set-up step."""
        settings = self._recipe.settings
        if not (self._context.pulls and has_image_snapshots(settings)):
            return None
        # Whether that layer makes a snapshot decides the keys of all others.
        if pending[0].empties is not None:
            return None
        done = len(self._recipe.layers) - len(pending)
        layers = shareable(self._recipe)[done:]
        if not any(layer.step for layer in layers) or self._find(layers[0], parent):
            return None
        keys, store = [layer.key for layer in layers], self._executor.snapshots
        return store.pull(keys, parent, self._tasks.start, settings.setup_timeout)

    def _rebuild(self, outdated: str, cell_job: Job) -> Built:
        """Build again from the step of that name on, with the caches and devices of a cell."""
        snapshot, inputs = self._base, self._first_inputs()
        for layer in self._layers():
            with self._locked(layer, snapshot):
                found = self._executor.snapshots.find(self._slot, layer.key, snapshot)
                if found is None or step_name(layer.key, found.seconds) == outdated:
                    found = self._make(layer, snapshot, inputs, cell_job)
            snapshot = _titled(self._use(found), layer)
            inputs = _with_layer(inputs, layer, snapshot.seconds)
        return Built(snapshot, self._recipe.overlay, inputs)

    def _find(self, layer: Layer, parent: Snapshot) -> Snapshot | None:
        if not self._context.fresh:
            return self._executor.snapshots.find(self._slot, layer.key, parent)
        made: Snapshot | None = self._context.once.peek(self._lock_name(layer, parent))
        return made

    def _patched(self, layer: Layer, parent: Snapshot, inputs: Inputs) -> Built | None:
        """Find a snapshot of an earlier source, on which the edited files can be laid."""
        if self._context.fresh or not layer.earlier or not layer.files:
            return None
        if self._find(layer, parent):
            return None
        for source_digest, patch in layer.earlier.patches(layer.files):
            key = source_key(source_digest, layer.settings)
            if snapshot := self._executor.snapshots.find(self._slot, key, parent):
                return Built(self._use(snapshot), patch, inputs)
        return None

    def _use(self, snapshot: Snapshot) -> Snapshot:
        # A base that had nothing in its workspace stands for the layer that would empty it.
        if snapshot.parent is not None:
            self._machine.pin(snapshot.id)
            self._executor.snapshots.touch(snapshot)
        return snapshot

    def _find_or_make(self, layer: Layer, parent: Snapshot, inputs: Inputs) -> Snapshot:
        snapshot = self._find(layer, parent)
        if snapshot is None:
            with self._locked(layer, parent):
                # Another process may have built it while we waited.
                snapshot = self._find(layer, parent) or self._make(layer, parent, inputs)
        return self._use(snapshot)

    @contextmanager
    def _locked(self, layer: Layer, parent: Snapshot) -> Iterator[None]:
        lock = self._machine.lock(self._lock_name(layer, parent), self._tasks.cancel)
        with ExitStack() as stack:
            with self._tasks.chore("wait for the same set-up in another run"):
                is_ours = stack.enter_context(lock)
            if not is_ours or self._tasks.cancel.is_set():
                raise StoppedError
            yield

    def _lock_name(self, layer: Layer, parent: Snapshot) -> str:
        return f"build-{digest(self._slot.name, layer.key, parent.id)}"

    def _make(
        self, layer: Layer, parent: Snapshot, inputs: Inputs, cell_job: Job | None = None
    ) -> Snapshot:
        job = Job(
            parent,
            layer.settings,
            layer.script,
            layer.files,
            follows_step=bool(inputs.steps),
            source_follows=layer.given is not None,
            empties=layer.empties,
            is_step=layer.step is not None,
            # No volume of this machine's reaches a pod.
            saves_caches=self._recipe.settings.kubernetes is not None,
        )
        if layer.step:
            return self._run_step(
                layer, job, replace(inputs, is_step=True, given=layer.given), cell_job
            )
        with self._tasks.chore(_copying(layer)), self._executor.open(self._slot, job) as sandbox:
            return sandbox.commit(layer.key, 0.0)

    def _run_step(self, layer: Layer, job: Job, inputs: Inputs, cell_job: Job | None) -> Snapshot:
        assert layer.step
        settings, title = layer.settings, f"set-up: {layer.title}"
        name = self._context.host_environment.hidden.mask_text(f"{title} ({next(_step_numbers)})")
        with ExitStack() as stack:
            lease = stack.enter_context(ExitStack())
            allocation = Allocation(cell_job.allocation if cell_job else name)
            if layer.step.devices and not cell_job:
                resources = self._machine.resolve(settings, layer.step.devices)
                allocation = lease.enter_context(self._context.allocate(name, resources, settings))
            task = stack.enter_context(self._tasks.start(title))
            attached = stack.enter_context(
                self._machine.attach(allocation, settings, settings.setup_timeout, task.progress)
            )
            job = self._step_job(
                layer, replace(job, allocation=allocation.name), attached, cell_job
            )
            started = time.monotonic()
            sandbox = stack.enter_context(
                open_when_caches_are_free(self._executor, self._slot, job, inputs, self._tasks)
            )
            self._watch_step(sandbox, settings, attached, task, title, layer.step.run)
            # Saving a large layer takes minutes, in which the devices would idle.
            lease.close()
            if warning := size_warning(sandbox.report()):
                self._tasks.note(warning)
            task.progress("saving the snapshot")
            return sandbox.commit(layer.key, time.monotonic() - started)

    def _step_job(
        self, layer: Layer, job: Job, attached: AttachedDevices, cell_job: Job | None
    ) -> Job:
        """Give the job its variables and devices: the `attached` ones, or those of the cell."""
        assert layer.step
        env, attachment = dict(attached.env), attached.attachment
        if not layer.step.devices:
            # A step with no device is told only to keep off the machine's TPU.
            env = {name: env[name] for name in CPU_ONLY if name in env}
        elif cell_job:
            env = {
                name: cell_job.env[name] for name in _ALLOCATION_VARIABLES if name in cell_job.env
            }
            # Set-up runs once for all workers, unless each has snapshots of its own.
            is_once = not isinstance(attachment, PerWorkerAttachment)
            attachment = attachment_of(0, cell_job.attachment) if is_once else cell_job.attachment
        if cell_job:
            job = replace(
                job, settings=structs.replace(job.settings, caches=cell_job.settings.caches)
            )
        host = self._context.host_environment
        env.update(layer.env)
        env.update(host.secrets(layer.step.secrets))
        if not job.settings.in_container:
            source = source_index(self._recipe.source)
            job = replace(job, uses_uv_project=uses_uv_project([layer.step.run], ".", source))
        # A step that reads PYTHONPATH may save it, or test whether it is empty.
        if not any("PYTHONPATH" in command for command in layer.step.run):
            job = replace(job, python_hooks="set-up")
        return replace(job, env=env, attachment=attachment, host_inputs=host.host_inputs)

    def _watch_step(
        self,
        sandbox: Sandbox,
        settings: Settings,
        attached: AttachedDevices,
        task: Task,
        title: str,
        commands: Sequence[str],
    ) -> None:
        """Run the step to its end. Raises SetupError unless it passes."""
        from matrixkit.judge.outcome import judge_step

        limits = Limits(settings.setup_timeout, clock=self._machine.clock)
        ending = run_to_completion(sandbox, task.log, limits, task.cancel, attached.describe)
        around = JobContext(settings, limits, has_devices=bool(attached.devices))
        outcome = judge_step(ending, around, title, commands, sandbox)
        if outcome.status is Status.CANCELLED or task.cancel.is_set():
            raise StoppedError
        if not outcome.status.is_pass:
            # No cell will run to report them, and one may name the cause.
            for warning in warnings_in(sandbox.report()):
                self._tasks.note(f"warning: {warning}")
            raise SetupError(outcome)

    def _layers(self) -> tuple[Layer, ...]:
        recipe = self._recipe
        # Apptainer mounts the workspace, which hides the image's files.
        if has_image_snapshots(recipe.settings):
            return (emptying_layer(recipe), *recipe.layers)
        return recipe.layers

    def _first_inputs(self) -> Inputs:
        recipe = self._recipe
        commands = [layer.command_key for layer in recipe.layers if layer.step]
        setup = digest(self._base.id, commands, recipe.settings.workspace)
        files = recipe.source.files
        if recipe.settings.git:
            files = tuple(file for file in files if not file.path.startswith(".git/"))
        slot = self._slot.name if commands and self._slot.exclusive else ""
        return Inputs(setup, recipe.source.digest, files, slot=slot)


def _copying(layer: Layer) -> str:
    if not layer.files:
        return "make the workspace"
    size = f"{counted(len(layer.files.files), 'file')}, {layer.files.size / 1e6:.0f} MB"
    return f"copy the source into the workspace ({size})"


def _titled(snapshot: Snapshot, layer: Layer) -> Snapshot:
    return replace(snapshot, title=layer.title) if layer.step else snapshot


def _with_layer(inputs: Inputs, layer: Layer, seconds: float) -> Inputs:
    if layer.step is None:
        return inputs
    step = (step_name(layer.key, seconds), layer.given)
    return replace(inputs, steps=(*inputs.steps, step))
