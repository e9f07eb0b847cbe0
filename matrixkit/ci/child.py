"""A child pipeline, whatever the CI system: what the job that prints it has decided.

It takes no file from that job, so that the user has none to pass on. Each of its jobs selects the
cells again, and the report job checks that they are the planned ones.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from matrixkit.ci.jobs import Job
from matrixkit.ci.location import Location
from matrixkit.config.ci import Workflow
from matrixkit.config.notify import Webhook
from matrixkit.model.text import digest


class Event(Enum):
    SCHEDULE = auto()
    PUSH = auto()
    PULL_REQUEST = auto()
    # Such as by hand, or outside CI.
    OTHER = auto()


@dataclass(frozen=True)
class Parent:
    """The job that prints the pipeline."""

    job_id: str
    event: Event
    # The branch whose history counts: for a pull request, its target. Empty outside CI.
    branch: str
    # For a pull request, what to give `--changed`.
    base: str | None


@dataclass(frozen=True)
class History:
    # Distinct for each branch, and safe as a file's name.
    name: str
    # Whether this run leaves its own results under that name.
    is_written: bool


@dataclass(frozen=True)
class ChildPipeline:
    workflow: Workflow
    location: Location
    event: Event
    parent_job_id: str
    jobs: Sequence[Job]
    report_runner: Sequence[str]
    # The patterns and options that select the cells, and the digest of the ids that they give.
    selection: Sequence[str]
    expected: str
    # Whether the selection compares with an earlier commit.
    has_base: bool
    # From `--timings`. Without them, shards go by the history.
    timings: Mapping[str, float] | None
    # Empty if jobs are to find matrixkit on their PATH.
    install: Sequence[str]
    webhooks: Sequence[Webhook]
    history: History | None
    # Whether a cell's snapshot can go through a registry.
    has_registry: bool = False

    @cached_property
    def id(self) -> str:
        """Keeps its files and steps apart from those of any other pipeline."""
        parts = (self.workflow.name, self.location.suffix, list(self.selection), len(self.jobs))
        return digest(self.parent_job_id, *parts)[:10]

    @property
    def name(self) -> str:
        return f"{self.workflow.name}{self.location.suffix}"

    @property
    def blames(self) -> bool:
        return bool(self.workflow.blame) and self.event is not Event.PULL_REQUEST

    @property
    def prepares(self) -> bool:
        """What a pull request builds must never reach another run, so it has no prepare job."""
        return self.has_registry and bool(self.jobs) and self.event is not Event.PULL_REQUEST

    @property
    def shards_need_all_commits(self) -> bool:
        return self.has_base or self.blames

    @property
    def minutes(self) -> int:
        return self.workflow.minutes(blames=self.blames)
