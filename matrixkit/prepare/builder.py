"""Building the layers of a recipe that a site does not have yet."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from matrixkit.agent.supervise import Limits
from matrixkit.backends.protocol import Machine, Queueing
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.backends.tpu import CPU_ONLY
from matrixkit.executors.file_times import Inputs, step_name
from matrixkit.executors.protocol import Job, Site, Snapshot
from matrixkit.executors.reports import warnings_in
from matrixkit.executors.running import run_to_completion
from matrixkit.judge.outcome import JobContext, judge_step
from matrixkit.model.errors import StoppedError
from matrixkit.model.result import SetupError, Status
from matrixkit.model.settings import Settings
from matrixkit.model.text import digest
from matrixkit.prepare.bases import Once
from matrixkit.prepare.cache_checks import Built, RenewingSite, launch_when_free
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.recipe import Layer, Recipe, emptying, source_key
from matrixkit.prepare.tasks import Tasks
from matrixkit.source.frozen import Files

TakeLease = Callable[[str, Resources, Settings], AbstractContextManager[Allocation]]
# Those of a cell's variables that come with its lease.
_LEASE_VARIABLES = ("MATRIXKIT_DEVICES", "MASTER_ADDR", "MASTER_PORT", "PET_MASTER_PORT")


@dataclass(frozen=True)
class Seat:
    """Where a recipe's cells can run."""

    site: Site
    snapshot: Snapshot
    # What the snapshot lacks of the source, and each attempt has laid on.
    overlay: Files | None


@dataclass(frozen=True)
class Builder:
    machine: Machine
    host_environment: HostEnvironment
    tasks: Tasks
    lease: TakeLease
    # Keeps other runs' retention from removing a snapshot.
    protect: Callable[[Snapshot], None]
    fresh: bool
    once: Once
    # By the base and the keys up to the step, so that it is not tried again at another site.
    _failures: dict[tuple[str, ...], SetupError] = field(default_factory=dict)

    def built(self, recipe: Recipe, site: Site, base: Snapshot) -> list[Snapshot]:
        """The leading layers that the site already has."""
        found = [base]
        for layer in recipe.layers:
            if (snapshot := self._find(layer, site, found[-1])) is None:
                break
            found.append(snapshot)
        return found[1:]

    def build(self, recipe: Recipe, site: Site, base: Snapshot) -> Seat:
        built = self._build(recipe, site, base)
        renew = partial(self._build_again, recipe, site, base)
        return Seat(RenewingSite(site, built, renew, self.tasks), built.snapshot, built.overlay)

    def _build(self, recipe: Recipe, site: Site, base: Snapshot) -> Built:
        snapshot, inputs = base, _inputs_of(recipe, site, base)
        path: tuple[str, ...] = (base.id,)
        for layer in _layers_of(recipe):
            path += (layer.key,)
            if path in self._failures and self._find(layer, site, snapshot) is None:
                raise self._failures[path]
            patiently = partial(self.tasks.with_retries, most=layer.settings.infra_retries)
            if built := patiently(partial(self._patched, layer, site, snapshot, inputs)):
                return built
            work = partial(patiently, partial(self._find_or_make, layer, site, snapshot, inputs))
            try:
                snapshot = self.once.get((site.name, layer.key, snapshot.id), work)
            except SetupError as error:
                self._failures[path] = error
                raise
            if layer.earlier and layer.files:
                layer.earlier.remember(layer.files)
            inputs = _with_layer(inputs, layer, snapshot)
        return Built(snapshot, recipe.overlay, inputs)

    def _build_again(
        self, recipe: Recipe, site: Site, base: Snapshot, outdated: str, cell: Job
    ) -> Built:
        """From the step of that name on, with the caches and the lease of a cell that waits."""
        snapshot, inputs = base, _inputs_of(recipe, site, base)
        for layer in _layers_of(recipe):
            with self.machine.turn(_turn(layer, site, snapshot), self.tasks.cancel) as our_turn:
                if not our_turn:
                    raise StoppedError
                found = site.find(layer.key, snapshot)
                if found is None or step_name(layer.key, found.seconds) == outdated:
                    found = self._make(layer, site, snapshot, inputs, cell)
            snapshot = self._used(site, found)
            inputs = _with_layer(inputs, layer, snapshot)
        return Built(snapshot, recipe.overlay, inputs)

    def is_building(self, recipe: Recipe, site: Site, built: list[Snapshot]) -> bool:
        """Whether any process is making the layer that follows `built`, which has the base too."""
        following = recipe.layers[len(built) - 1 :]
        return bool(following) and self.machine.is_taken(_turn(following[0], site, built[-1]))

    def _find(self, layer: Layer, site: Site, parent: Snapshot) -> Snapshot | None:
        if self.fresh:
            made = self.once.peek((site.name, layer.key, parent.id))
            return made if isinstance(made, Snapshot) else None
        return site.find(layer.key, parent)

    def _patched(self, layer: Layer, site: Site, parent: Snapshot, inputs: Inputs) -> Built | None:
        if not (layer.earlier and layer.files) or self.fresh or self._find(layer, site, parent):
            return None
        for source_digest, patch in layer.earlier.patches(layer.files):
            if snapshot := site.find(source_key(source_digest, layer.settings), parent):
                return Built(self._used(site, snapshot), patch, inputs)
        return None

    def _used(self, site: Site, snapshot: Snapshot) -> Snapshot:
        # A base that had nothing in its workspace stands for the layer that would empty it.
        if snapshot.parent is not None:
            self.protect(snapshot)
            site.touch(snapshot)
        return snapshot

    def _find_or_make(self, layer: Layer, site: Site, parent: Snapshot, inputs: Inputs) -> Snapshot:
        if (snapshot := self._find(layer, site, parent)) is None:
            with self.machine.turn(_turn(layer, site, parent), self.tasks.cancel) as our_turn:
                if not our_turn or self.tasks.cancel.is_set():
                    raise StoppedError
                # Another process may have built it while we waited.
                snapshot = self._find(layer, site, parent)
                snapshot = snapshot or self._make(layer, site, parent, inputs)
        return self._used(site, snapshot)

    def _make(
        self, layer: Layer, site: Site, parent: Snapshot, inputs: Inputs, cell: Job | None = None
    ) -> Snapshot:
        job = Job(parent, layer.settings, layer.script, layer.files, empties=layer.empties)
        job = replace(job, follows_step=bool(inputs.steps))
        if layer.step is None:
            with site.launch(job) as running:
                return running.commit(layer.key, 0.0)
        title, hardware = f"set-up: {layer.title}", self.machine.hardware
        with ExitStack() as stack:
            resources, held, lease = Resources(), Allocation(), stack.enter_context(ExitStack())
            env = {**layer.env, **self.host_environment.secrets(layer.step.secrets)}
            if layer.step.devices and not cell:
                resources = hardware.resolve(layer.settings, layer.step.devices)
                held = lease.enter_context(self.lease(title, resources, layer.settings))
            task = stack.enter_context(self.tasks.start(title))
            if isinstance(self.machine, Queueing) and not cell:
                limit = layer.settings.setup_timeout
                queued = self.machine.allocate(
                    title, resources, layer.settings, limit, task.progress
                )
                held = stack.enter_context(queued)
                task.progress("")
            job = self._step_job(job, layer, held, resources, cell)
            job = replace(job, env={**job.env, **env}, source_follows=layer.given is not None)
            started = time.monotonic()
            inputs = replace(inputs, is_step=True, given=layer.given)
            running = stack.enter_context(launch_when_free(site, job, inputs, self.tasks))
            limits = Limits(layer.settings.setup_timeout, clock=self.machine.clock)
            state = partial(hardware.state, held.devices)
            ending = run_to_completion(running, task.log, limits, task.cancel, state)
            around = JobContext(layer.settings, limits, has_devices=bool(held.devices))
            outcome = judge_step(ending, around, title)
            if outcome.status is Status.CANCELLED or task.cancel.is_set():
                raise StoppedError
            if not outcome.status.is_pass:
                # No cell will run to report them, and one may name the cause.
                for warning in warnings_in(running.site_listing()):
                    self.tasks.note(f"warning: {warning}")
                raise SetupError(outcome)
            # Saving a large layer takes minutes, in which the devices would idle.
            lease.close()
            task.progress("saving the snapshot")
            return running.commit(layer.key, time.monotonic() - started)

    def _step_job(
        self, job: Job, layer: Layer, held: Allocation, resources: Resources, cell: Job | None
    ) -> Job:
        """The job with its devices: those that are `held`, or those of the cell that waits."""
        assert layer.step
        hardware = self.machine.hardware
        job = replace(job, host_inputs=self.host_environment.host_inputs, locks=held.locks)
        if cell:
            settings = structs.replace(job.settings, caches=cell.settings.caches)
            job = replace(job, settings=settings, locks=cell.locks)
            if layer.step.devices:
                env = {name: cell.env[name] for name in _LEASE_VARIABLES if name in cell.env}
                return replace(job, env=env, attachment=cell.attachment)
        variables = hardware.variables(held, resources, layer.settings)
        if not layer.step.devices:
            # A step with no device is told only to keep off the machine's TPU.
            variables = {name: variables[name] for name in CPU_ONLY if name in variables}
        return replace(job, env=variables, attachment=hardware.attachment(held.devices))


def _layers_of(recipe: Recipe) -> tuple[Layer, ...]:
    # Apptainer mounts the workspace, which hides the image's files.
    if recipe.settings.in_container and not recipe.settings.slurm:
        return (emptying(recipe), *recipe.layers)
    return recipe.layers


def _inputs_of(recipe: Recipe, site: Site, base: Snapshot) -> Inputs:
    commands = [layer.command_key for layer in recipe.layers if layer.step]
    setup = digest(base.id, commands, recipe.settings.workspace)
    files = recipe.source.files
    if recipe.settings.git:
        files = tuple(file for file in files if not file.path.startswith(".git/"))
    slot = site.name if commands and not site.shared else ""
    return Inputs(setup, recipe.source.digest, files, slot=slot)


def _with_layer(inputs: Inputs, layer: Layer, snapshot: Snapshot) -> Inputs:
    if layer.step is None:
        return inputs
    step = (step_name(layer.key, snapshot.seconds), layer.given)
    return replace(inputs, steps=(*inputs.steps, step))


def _turn(layer: Layer, site: Site, parent: Snapshot) -> str:
    return f"build-{digest(site.name, layer.key, parent.id)}"
