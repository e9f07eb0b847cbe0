"""The `ci` key: the workflows of `matrixkit ci github`, and the pipelines of `ci plan`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated

from matrixkit.config import forms, values
from matrixkit.config.document import Node, is_blank
from matrixkit.config.kinds import Kind, keys_of

# GitHub's limit on one matrix.
MAX_JOBS = 256
HOSTED = ("ubuntu-latest",)
# For what a job does besides running cells.
OVERHEAD_MINUTES = 15
_EXAMPLE = '{weekly: {schedule: "0 16 * * 6"}}'
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_CRON_FIELDS = (
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day of the month", 1, 31, ""),
    ("month", 1, 12, _MONTHS),
    ("day of the week", 0, 6, "sun mon tue wed thu fri sat"),
)


def _literal(read: values.Reader[str]) -> values.Reader[str]:
    def checked(node: Node) -> str:
        text = read(node)
        if "${{" in text:
            raise node.error(
                "GitHub would replace ${{ ... }} here before anything runs",
                "in a script, use a variable such as $GITHUB_SHA, or one named under secrets",
            )
        return text

    return checked


_text = _literal(values.label)


def _labels(node: Node) -> tuple[str, ...]:
    labels = [part.strip() for each in values.list_of(_text)(node) for part in each.split(",")]
    if not labels or not all(labels):
        raise node.error("a runner label is empty", "write labels such as [self-hosted, gpu]")
    return tuple(labels)


def _branches(node: Node) -> tuple[str, ...]:
    read = values.matching(r"[^\s~^:$]+", "a branch", "write one such as main or 'release/**'")
    written = values.list_of(read)(node)
    if len(written) == 1 and written[0].lower() in (*values.TRUE, *values.FALSE):
        return ("**",) if written[0].lower() in values.TRUE else ()
    return written


def _shards(node: Node) -> int:
    if (count := values.integer(1)(node)) > MAX_JOBS:
        raise node.error(f"GitHub runs at most {MAX_JOBS} jobs of one matrix", "use fewer shards")
    return count


def _cron(node: Node) -> str:
    parts = values.text(node).split()
    fix = 'write minute, hour, day, month and weekday (0 is Sunday), in UTC: "0 16 * * 6"'
    if len(parts) != len(_CRON_FIELDS):
        raise node.error(f"{' '.join(parts)!r} does not have the five fields of a schedule", fix)
    chosen = []
    for part, (what, low, high, names) in zip(parts, _CRON_FIELDS, strict=True):
        numbers = {str(n): n for n in range(low, high + 1)}
        numbers |= {f"{n:02}": n for n in numbers.values()}
        numbers |= {name: n for n, name in enumerate(names.split(), low)}
        spans = [_cron_span(each, numbers) for each in part.lower().split(",")]
        if not all(spans):
            raise node.error(f"{part!r} is no {what}, which goes from {low} to {high}", fix)
        chosen.append(sorted({n for span in spans for n in span}))
    if any(later - earlier < 5 for earlier, later in pairwise(chosen[0])):
        raise node.error("GitHub runs a schedule every 5 minutes at most", fix)
    return " ".join(parts)


def _cron_span(text: str, numbers: dict[str, int]) -> range:
    """Expand one item of a cron field, such as 1-5/2. Empty if it is not valid."""
    match = re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)(?:/([1-9][0-9]?))?", text)
    if not match or any(end and end not in numbers for end in match.group(1, 2)):
        return range(0)
    first = numbers.get(match[1], min(numbers.values()))
    last = first if match[1] and not match[3] else max(numbers.values())
    return range(first, numbers.get(match[2], last) + 1, int(match[3] or 1))


_timeout = values.required_limit("CI limits every job", "write a limit, such as 24h")
_DURATION = Kind(_timeout, forms.ref("duration"))
_TEXT = Kind(_text)
_COMMAND = Kind(_literal(values.text))
_VARIABLE = Kind(values.variable_name)
_LABELS = Kind(_labels, forms.TEXTS, reads_list=True)
_BRANCHES = _LABELS._replace(read=_branches)
_CRON = Kind(_cron, forms.matching(r"(\S+\s+){4}\S+", 'Write five fields, as in "0 16 * * 6".'))


@dataclass(frozen=True)
class Workflow:
    """One entry under `ci`. Each field that is annotated with a kind is one of its keys."""

    name: str
    node: Node = field(compare=False)
    schedule: Annotated[tuple[str, ...], _CRON] = ()
    """One or more cron lines, in UTC. A scheduled run uses `--fresh`, notifies, and leaves
    history."""
    pull_request: Annotated[bool, "boolean"] = False
    """Run the cells that a pull request can affect. Drafts are skipped. Such a run does not notify
    or leave history. With no other trigger, the workflow cannot be started by hand."""
    push: Annotated[tuple[str, ...], _BRANCHES] = ()
    """Branches or branch patterns, or `true` for all. Such a run notifies and leaves history."""
    select: Annotated[tuple[str, ...], _TEXT] = ()
    """Patterns of the cells to run. Patterns that you type when you start the workflow by hand
    replace `select` and `tag`. There, write `?` for a space in an id."""
    tag: Annotated[tuple[str, ...], _TEXT] = ()
    """An expression, as for `--tag`."""
    runtime: Annotated[str | None, _TEXT] = None
    """Run every cell on this runtime. Without it, only the first of a list of runtimes counts."""
    shards: Annotated[int, Kind(_shards, forms.integer(1, MAX_JOBS))] = 1
    """The most jobs for each runner. A workflow has at most 256 in all."""
    runner: Annotated[tuple[str, ...], _LABELS] = HOSTED
    """The labels for cells that have no `runner` of their own. On GitLab and Buildkite there are
    none by default, here and for `report_runner`."""
    report_runner: Annotated[tuple[str, ...], _LABELS] = HOSTED
    """The labels for the plan, prepare and report jobs, and for shards that hold only skipped
    cells."""
    # Seconds. With the time that is kept for uploading, it is a hosted job's six hours.
    timeout: Annotated[float, _DURATION] = 5.75 * 3600
    """The limit on one shard's cells. Its job gets 15 minutes more, to upload the results."""
    python: Annotated[str, _TEXT] = "python3"
    """The Python that runs matrixkit: 3.10 or newer, with `venv`. On Windows, write `python`."""
    install: Annotated[tuple[str, ...], _COMMAND] = ()
    """Commands that install matrixkit, in a new virtual environment at the project root. By
    default, it comes from the git or archive URL that your own copy came from."""
    prepare: Annotated[tuple[str, ...], _COMMAND] = ()
    """Commands that each shard runs before its cells, such as `docker login`. With a `registry`,
    the prepare job runs them too."""
    secrets: Annotated[tuple[str, ...], _VARIABLE] = ()
    """The secrets that `install` and `prepare` get as variables."""
    submodules: Annotated[bool, "boolean"] = True
    """Check out submodules, recursively."""
    checkout_token: Annotated[str | None, _VARIABLE] = None
    """The secret that can read private submodules. By default, the job's own token is used."""
    hub_cache: Annotated[bool, "boolean"] = True
    """Keep the Hub cache of hosted runners. It is not kept while the `HF_TOKEN` secret is set,
    because pull requests could then read gated models."""
    cancel: Annotated[bool, "boolean"] = True
    """A newer push cancels the older run. Scheduled runs and runs by hand are never cancelled."""
    clear_cache_label: Annotated[str, _TEXT] = "clear-cache"
    """A pull request with this label empties all `caches` first. If any cell has `caches`, adding
    any label runs the pull request again."""
    notify: Annotated[bool, "boolean"] = True
    """Send a message to the webhooks under `notify`."""
    blame: Annotated[int, Kind(values.integer(0), forms.integer(0))] = 0
    """After its cells, each shard finds the culprits of up to this many new failures, as with
    `run --blame`. It needs an earlier run's results, and skips pull requests. Shards then
    fetch all commits."""
    blame_timeout: Annotated[float, _DURATION] = 3600.0
    """The limit on one shard's `blame`. It is added to `timeout`, but the jobs that GitHub hosts
    still end within six hours."""

    @property
    def by_hand(self) -> bool:
        """Whether it can be started by hand. One picked cell must not pass a required check."""
        return self.keeps_history or not self.pull_request

    @property
    def keeps_history(self) -> bool:
        return bool(self.schedule or self.push)

    def history_source(self, workflows: Iterable[Workflow]) -> Workflow | None:
        """Return the workflow whose results it reads: itself, or the first with its runtime."""
        for workflow in (self, *workflows):
            if workflow.keeps_history and workflow.runtime == self.runtime:
                return workflow
        return None

    @property
    def prepare_job_minutes(self) -> int:
        """The limit on the whole job that builds and pushes the snapshots."""
        return self.minutes(blames=False) + OVERHEAD_MINUTES

    def minutes(self, *, blames: bool) -> int:
        """Return the limit on one shard's `run`."""
        return math.ceil((self.timeout + (self.blame_timeout if blames else 0)) / 60)


def read_workflows(node: Node) -> tuple[Workflow, ...]:
    table = values.table(node, _EXAMPLE)
    keys = keys_of(Workflow)
    workflows: dict[str, Workflow] = {}
    for key, written in table.items():
        name = key.text
        if name.startswith("x-"):
            continue
        if name in keys and name not in ("pull_request", "push", "schedule"):
            raise key.error(f"{name!r} is a setting of one workflow", f"move it, as in {_EXAMPLE}")
        found = values.fields(written, keys, _EXAMPLE)
        given = {k: keys[k].read(value) for k, value in found.items() if not is_blank(value)}
        if name.lower() in workflows:
            raise key.error(f"{name!r} differs from another only in case", "rename one of them")
        workflows[name.lower()] = Workflow(values.word(key), key, **given)
    return tuple(workflows.values())
