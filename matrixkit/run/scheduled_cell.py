"""What the scheduler keeps for a cell, beside its state."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from matrixkit.model.provenance import Provenance
from matrixkit.model.result import Outcome, Result
from matrixkit.prepare.recipe import variables_named
from matrixkit.prepare.runtimes import Placement
from matrixkit.run.attempt import AttemptRunner
from matrixkit.run.context import MachineState
from matrixkit.run.snapshot_builds import Preparation
from matrixkit.run.state import CellRun


@dataclass(eq=False)
class ScheduledCell:
    placement: Placement
    run: CellRun
    machine_state: MachineState
    preparation: Preparation
    # How long it is expected to take, if earlier runs say.
    seconds: float | None
    # Its place in the queue for devices. The lowest goes first.
    rank: tuple[float, int]
    # Of its latest attempt.
    runner: AttemptRunner | None = None
    # Whether its back end has heard of it.
    is_expected: bool = True

    @property
    def id(self) -> str:
        return self.placement.cell.id

    def dependencies(self) -> dict[str, Hashable]:
        """For each part of a machine that can be unhealthy, what this cell shares with others."""
        settings = self.placement.settings
        # One image may be too new for a driver that serves the others.
        hardware = (
            self.machine_state,
            settings.runtime,
            settings.image_source,
            settings.accelerator,
        )
        variables = {**settings.env, **self.placement.cell.variables}
        named = variables_named(settings.preflight, variables)
        return {
            "device": hardware,
            "preflight": (hardware, settings.preflight, tuple(named.items())),
            "daemon": (self.machine_state, settings.in_container),
        }

    def result(self, outcome: Outcome, setup_log: str | None) -> Result:
        settings, preparation = self.placement.settings, self.preparation
        base, fetched = preparation.base, preparation.fetched
        provenance = Provenance(
            commit=preparation.recipe.commit,
            image_digest=base.pullable if base else None,
            bases=dict(base.bases) if base else {},
            models=dict(fetched.commits) if fetched else {},
            host=preparation.host,
        )
        return Result(
            id=self.id,
            outcome=outcome,
            attempts=self.run.attempts,
            runtime=settings.runtime_name,
            image=base.id if base and settings.in_container else None,
            snapshot=self.runner.prepared.snapshot.id if self.runner else None,
            setup_log=setup_log,
            machine=self.machine_state.machine.name,
            provenance=provenance,
        )
