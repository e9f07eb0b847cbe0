"""One cell's way through its attempts to a result."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from msgspec.structs import replace

from matrixkit.model.provenance import Provenance
from matrixkit.model.result import Attempt, Outcome, Result, Status
from matrixkit.prepare.recipe import variables_named
from matrixkit.prepare.runtimes import Placement
from matrixkit.prepare.tasks import backoff
from matrixkit.run.device_queue import Claim
from matrixkit.run.machine_state import MachineState
from matrixkit.run.snapshot_builds import Preparation

CUT_SHORT = "its artifacts are incomplete: the run was stopped"


@dataclass(eq=False)
class Progress:
    placement: Placement
    station: MachineState
    preparation: Preparation
    # How long it is expected to take, if earlier runs say.
    seconds: float | None
    weight: float
    attempts: list[Attempt] = field(default_factory=list)
    claim: Claim | None = None
    snapshot: str | None = None
    # As far as it is known: `missing` until it has been judged.
    under_way: Attempt | None = None

    @property
    def id(self) -> str:
        return self.placement.cell.id

    @property
    def failures(self) -> int:
        return sum(attempt.outcome.status.is_failure for attempt in self.attempts)

    def pause_before_retry(self) -> float | None:
        """None if the last attempt is final."""
        settings = self.placement.settings
        outcomes = [attempt.outcome for attempt in self.attempts]
        if outcomes[-1].status.is_failure:
            return 0 if self.failures <= settings.retries else None
        faults = sum(outcome.transient for outcome in outcomes)
        if outcomes[-1].transient and faults <= settings.infra_retries:
            return backoff(faults - 1)
        return None

    def abandon(self, stopped: Outcome) -> Result:
        """Keep the log, and any verdict, of an attempt whose worker did not come back in time."""
        attempt = self.under_way
        assert attempt
        if attempt.outcome.status is Status.MISSING:
            seconds = round(time.time() - attempt.started, 3)
            attempt = replace(attempt, outcome=stopped, seconds=seconds)
        else:
            attempt = replace(attempt, warnings=(*attempt.warnings, CUT_SHORT))
        self.attempts.append(attempt)
        return self.result(attempt.outcome)

    def found_a_sick_machine(self) -> bool:
        """Whether its last attempt ended as those of cells like it would."""
        last = self.attempts[-1]
        outcome = last.outcome
        if outcome.cause == "device" and outcome.status is Status.ERROR and not outcome.transient:
            # Also when the engine could not attach them, and nothing ran.
            return bool(last.devices)
        return outcome.sick or (outcome.cause == "daemon" and outcome.transient)

    def dependencies(self) -> dict[str, Hashable]:
        """For each cause that can mean a sick machine, what this cell shares with others."""
        settings = self.placement.settings
        # One image may be too new for a driver that serves the others.
        hardware = (
            self.station,
            settings.runtime,
            settings.image,
            settings.build,
            settings.accelerator,
        )
        named = variables_named(
            settings.preflight, {**settings.env, **self.placement.cell.variables}
        )
        return {
            "device": hardware,
            "preflight": (hardware, settings.preflight, tuple(named.items())),
            "daemon": (self.station, settings.in_container),
        }

    def result(self, outcome: Outcome, setup_log: str | None = None) -> Result:
        earlier = [a.outcome for a in self.attempts if a.outcome.status.is_failure]
        if outcome.status is Status.PASSED and len(self.attempts) > 1:
            before = self.attempts[-2].outcome
            outcome = replace(
                outcome, status=Status.FLAKY, cause=before.cause, reason=before.reason
            )
        elif outcome.status in (Status.CANCELLED, Status.ERROR) and earlier:
            # A retry that never got an answer does not undo the failure that led to it.
            outcome = earlier[-1]
        settings, base = self.placement.settings, self.preparation.base
        return Result(
            id=self.id,
            outcome=outcome,
            attempts=tuple(self.attempts),
            runtime=settings.runtime_name,
            image=base.id if base and settings.in_container else None,
            snapshot=self.snapshot,
            setup_log=setup_log,
            machine=self.station.machine.name,
            provenance=Provenance(
                commit=self.preparation.recipe.commit,
                image_digest=base.pullable if base else None,
                bases=dict(base.bases) if base else {},
                models=dict(fetched.commits) if (fetched := self.preparation.fetched) else {},
                host=self.preparation.host,
            ),
        )
