"""Building the layers of a recipe that a site does not have yet."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial

from matrixkit.agent.supervise import Limits
from matrixkit.executors.protocol import Job, Site, Snapshot
from matrixkit.executors.running import see_through
from matrixkit.judge.outcome import Circumstances, judge_step
from matrixkit.machines.needs import Held, Needs
from matrixkit.machines.protocol import Machine, Queueing
from matrixkit.machines.tpu import CPU_ONLY
from matrixkit.model.errors import StoppedError
from matrixkit.model.result import SetupError, Status
from matrixkit.model.settings import Settings
from matrixkit.model.text import digest
from matrixkit.prepare.bases import Once
from matrixkit.prepare.recipe import Layer, Recipe, source_key
from matrixkit.prepare.surroundings import Surroundings
from matrixkit.prepare.tasks import Tasks
from matrixkit.source.frozen import Files

TakeLease = Callable[[str, Needs, Settings], AbstractContextManager[Held]]


@dataclass(frozen=True)
class Seat:
    """Where a recipe's cells can run."""

    site: Site
    snapshot: Snapshot
    # What the snapshot lacks of the source, and each attempt has laid on.
    late_files: Files | None


@dataclass(frozen=True)
class Builder:
    machine: Machine
    surroundings: Surroundings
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
        snapshot = base
        path: tuple[str, ...] = (base.id,)
        for layer in recipe.layers:
            path += (layer.key,)
            if path in self._failures and self._find(layer, site, snapshot) is None:
                raise self._failures[path]
            patiently = partial(self.tasks.with_retries, most=layer.settings.infra_retries)
            if seat := patiently(partial(self._patched, layer, site, snapshot)):
                return seat
            work = partial(patiently, partial(self._find_or_make, layer, site, snapshot))
            try:
                snapshot = self.once.get((site.name, layer.key, snapshot.id), work)
            except SetupError as error:
                self._failures[path] = error
                raise
            if layer.earlier and layer.files:
                layer.earlier.remember(layer.files)
        return Seat(site, snapshot, recipe.late_files)

    def is_building(self, recipe: Recipe, site: Site, built: list[Snapshot]) -> bool:
        """Whether any process is making the layer that follows `built`, which has the base too."""
        following = recipe.layers[len(built) - 1 :]
        return bool(following) and self.machine.is_taken(_turn(following[0], site, built[-1]))

    def _find(self, layer: Layer, site: Site, parent: Snapshot) -> Snapshot | None:
        if self.fresh:
            made = self.once.peek((site.name, layer.key, parent.id))
            return made if isinstance(made, Snapshot) else None
        return site.find(layer.key, parent)

    def _patched(self, layer: Layer, site: Site, parent: Snapshot) -> Seat | None:
        if not (layer.earlier and layer.files) or self.fresh or self._find(layer, site, parent):
            return None
        for source_digest, patch in layer.earlier.patches(layer.files):
            if snapshot := site.find(source_key(source_digest, layer.settings), parent):
                return Seat(site, self._used(site, snapshot), patch)
        return None

    def _used(self, site: Site, snapshot: Snapshot) -> Snapshot:
        self.protect(snapshot)
        site.touch(snapshot)
        return snapshot

    def _find_or_make(self, layer: Layer, site: Site, parent: Snapshot) -> Snapshot:
        if (snapshot := self._find(layer, site, parent)) is None:
            with self.machine.turn(_turn(layer, site, parent), self.tasks.cancel) as our_turn:
                if not our_turn or self.tasks.cancel.is_set():
                    raise StoppedError
                # Another process may have built it while we waited.
                snapshot = self._find(layer, site, parent) or self._make(layer, site, parent)
        return self._used(site, snapshot)

    def _make(self, layer: Layer, site: Site, parent: Snapshot) -> Snapshot:
        if layer.step is None:
            with site.launch(Job(parent, layer.settings, None, layer.files)) as running:
                return running.commit(layer.key, 0.0)
        title, hardware = f"set-up: {layer.title}", self.machine.hardware
        with ExitStack() as stack:
            needs, held, lease = Needs(), Held(), stack.enter_context(ExitStack())
            env = {**layer.env, **self.surroundings.secrets(layer.step.secrets)}
            if layer.step.devices:
                needs = hardware.needs(layer.settings, layer.step.devices)
                held = lease.enter_context(self.lease(title, needs, layer.settings))
            task = stack.enter_context(self.tasks.start(title))
            if isinstance(self.machine, Queueing):
                limit = layer.settings.setup_timeout
                queued = self.machine.allocate(title, needs, layer.settings, limit, task.progress)
                held = stack.enter_context(queued)
                task.progress("")
            variables = hardware.variables(held, needs, layer.settings)
            if not layer.step.devices:
                # A step with no device is told only to keep off the machine's TPU.
                variables = {name: variables[name] for name in CPU_ONLY if name in variables}
            env = {**variables, **env}
            job = Job(
                parent,
                layer.settings,
                layer.script,
                layer.files,
                env=env,
                attachment=hardware.attachment(held.devices),
                ambient=self.surroundings.ambient,
                locks=held.locks,
            )
            started = time.monotonic()
            running = stack.enter_context(site.launch(job))
            limits = Limits(layer.settings.setup_timeout, clock=self.machine.clock)
            state = partial(hardware.state, held.devices)
            ending = see_through(running, task.log, limits, task.cancel, state)
            around = Circumstances(layer.settings, limits, has_devices=bool(held.devices))
            outcome = judge_step(ending, around, title)
            if outcome.status is Status.CANCELLED or task.cancel.is_set():
                raise StoppedError
            if not outcome.status.is_pass:
                raise SetupError(outcome)
            # Saving a large layer takes minutes, in which the devices would idle.
            lease.close()
            task.progress("saving the snapshot")
            return running.commit(layer.key, time.monotonic() - started)


def _turn(layer: Layer, site: Site, parent: Snapshot) -> str:
    return f"build-{digest(site.name, layer.key, parent.id)}"
