"""Reading what a Dockerfile's failed instruction printed, as for a set-up step."""

from __future__ import annotations

from collections.abc import Callable

from matrixkit.agent.masking import Secrets
from matrixkit.executors.protocol import Snapshot
from matrixkit.model.errors import BuildError, MachineError, MatrixkitError

_OUTAGES = ("network", "hub")
_TAIL_CHARACTERS = 256 << 10


def judged(find_base: Callable[[], Snapshot]) -> Snapshot:
    try:
        return find_base()
    except BuildError as error:
        explained = _explained(error)
        explained.log = error.log
        raise explained from None


def _explained(error: BuildError) -> MatrixkitError:
    from matrixkit.judge.logs.evidence import Output
    from matrixkit.judge.logs.log_pieces import piece_of

    if not error.output.strip():
        return error
    evidence = Output([piece_of(error.output[-_TAIL_CHARACTERS:])], Secrets()).evidence(())
    if evidence.line is None:
        return error
    problem = f"{error.problem}; it said: {evidence.line}"
    rule = evidence.rule
    # No other fault of a machine applies, as a build has no devices and no ports of the host.
    if rule and rule.cause in _OUTAGES and rule.fault == "transient":
        return MachineError(problem, rule.fix, cause=rule.cause, transient=True)
    if rule and rule.cause == "disk":
        return MachineError(problem, rule.fix, cause=rule.cause)
    return BuildError(problem, error.fix, detail=error.detail)
