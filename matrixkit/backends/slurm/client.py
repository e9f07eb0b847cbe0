"""Slurm's commands. None of them needs accounting."""

from __future__ import annotations

import logging
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from matrixkit.model.errors import MachineError, UnavailableError
from matrixkit.model.text import one_line

_log = logging.getLogger(__name__)

_SECONDS = 120
# Slurm stores a job's environment, so it gets only what a node needs to start Python.
_PASSED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_ALL|LC_CTYPE|TZ|SSL_CERT_DIR|LD_LIBRARY_PATH|VIRTUAL_ENV"
    r"|SLURM_CONF(?:_SERVER)?|SBATCH_(?:ACCOUNT|PARTITION|QOS|RESERVATION|CONSTRAINT|WCKEY)"
)
_TRANSIENT_ERRORS = re.compile(
    r"timed out|unable to contact|temporarily|try again|zero bytes|backup.*standby", re.IGNORECASE
)
_SUBMIT_LIMIT = re.compile(r"MaxSubmit|GrpSubmit")
_GPUS = re.compile(r"\bgpu:(?:([^:,(]+):)?(\d+)\b(?![\w.:-])")


class SubmitLimitError(MachineError):
    """The user has as many jobs in the queue as the site allows."""


@dataclass(frozen=True)
class Status:
    state: str
    reason: str = ""


@dataclass(frozen=True)
class Nodes:
    """Some nodes of a partition that are alike."""

    partition: str
    is_default: bool
    most_minutes: int | None
    # How many each has, by type. GPUs without a type are under "".
    gpus: dict[str, int]
    count: int


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _PASSED.fullmatch(name)}


def require_slurm() -> None:
    if shutil.which("sbatch") is None:
        raise UnavailableError(
            "sbatch is not on PATH", "run matrixkit on a login node of the cluster", cause="slurm"
        )


def nodes() -> list[Nodes]:
    found = []
    for line in _run(["sinfo", "--all", "--noheader", "--exact", "--format=%P|%l|%D|%G"]):
        name, limit, count, gres = line.split("|", 3)
        gpus = {kind: int(number) for kind, number in _GPUS.findall(gres)}
        partition, is_default = name.rstrip("*"), name.endswith("*")
        found.append(Nodes(partition, is_default, _minutes(limit), gpus, int(count)))
    return found


def submit(options: Sequence[str], script: str, inherit: int) -> str:
    """Submit a job and return its id. sbatch holds the descriptor `inherit` while it runs."""
    said = _run(["sbatch", "--parsable", *options], script, (inherit,))
    for line in reversed(said):
        if found := re.fullmatch(r"(\d+)(?:;.*)?", line):
            return found[1]
    raise MachineError(f"sbatch gave no job id: {one_line(' '.join(said))}", cause="slurm")


def statuses(name: str) -> dict[str, Status]:
    """List the jobs of that name, with ended ones until the controller forgets them."""
    options = ["--all", "--noheader", "--states=all", "--format=%i|%T|%r"]
    rows = (line.split("|", 2) for line in _run(["squeue", *options, *own_jobs(name)]))
    return {row[0]: Status(row[1], row[2]) for row in rows if len(row) == 3}


def cancel(*selection: str) -> None:
    _run(["scancel", "--quiet", *selection])


def own_jobs(name: str) -> list[str]:
    return ["--me", f"--name={name}"]


def _minutes(limit: str) -> int | None:
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)
    if not found:
        return None
    days, hours, minutes = (int(part or 0) for part in found.groups())
    return (days * 24 + hours) * 60 + minutes


def _run(command: list[str], text: str = "", inherit: Sequence[int] = ()) -> list[str]:
    require_slurm()
    try:
        done = subprocess.run(
            command,
            input=text,
            env=environment(),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            # Ctrl-C must not end it between a job's submission and its id.
            start_new_session=True,
            pass_fds=inherit,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise _refusal(command[0], "timed out") from None
    except OSError as error:
        raise _refusal(command[0], str(error.strerror)) from None
    _log.debug("%s ended with %s %s", shlex.join(command), done.returncode, done.stderr.strip())
    if done.returncode:
        raise _refusal(command[0], done.stderr.replace(f"{command[0]}: ", ""))
    return done.stdout.splitlines()


def _refusal(program: str, said: str) -> MachineError:
    problem = f"{program} failed: {one_line(said.replace('error: ', ''))}"
    if _SUBMIT_LIMIT.search(said):
        return SubmitLimitError(problem, "lower slurm.max_jobs", cause="slurm", transient=True)
    if _TRANSIENT_ERRORS.search(said):
        return MachineError(problem, "see whether sinfo answers", cause="slurm", transient=True)
    fix = "check partition, account and options under slurm" if program == "sbatch" else None
    return MachineError(problem, fix, cause="slurm")
