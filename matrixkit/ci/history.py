"""The results that one run of a workflow hands to the next.

They travel as an artifact. GitHub drops a cache entry after seven days without use, which is
just when a weekly run would come for it.
"""

from __future__ import annotations

import io
import os
import shutil
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import requests
from msgspec.structs import replace

from matrixkit.model.errors import MachineError, UsageError
from matrixkit.model.result import UNANSWERED, Attempt
from matrixkit.record.format import (
    END_FILE,
    FORMAT,
    SOURCE_FOLDER,
    End,
    StoredResult,
    result_file,
    store,
)
from matrixkit.record.record import Record, read_record
from matrixkit.record.uncommitted import copy_source, read_source
from matrixkit.source.record_files import PLAN_FILE

_REQUIRED_VARIABLES = ("GITHUB_API_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID", "GH_TOKEN")
_TIMEOUT = 60


class _Run(msgspec.Struct):
    id: int
    repository_id: int | None = None
    head_repository_id: int | None = None
    head_branch: str | None = None


class _Artifact(msgspec.Struct):
    id: int
    expired: bool
    workflow_run: _Run | None = None


class _Listing(msgspec.Struct):
    artifacts: list[_Artifact]


def write_history(record: Record, earlier: Record | None, output: Path) -> None:
    """Write the run without its logs, but with what `blame` needs to repeat a cell.

    A cell that gave no result keeps its last one.
    """
    _require_unused(output)
    if record.is_live:
        raise UsageError(f"the run {record.plan.run_id} is still going", "wait for it to end")
    results = {result.id: (result, record) for result in record.all_results}
    gaps = [result.id for result in record.all_results if result.status in UNANSWERED]
    if earlier:
        results |= {gap: (earlier.results[gap], earlier) for gap in gaps if gap in earlier.results}
    plan = replace(record.plan, cells=record.cells, runner=None, shard=None, part=None)
    end = record.end or End(format=FORMAT, finished=plan.started, fault="it was killed")
    if gaps:
        # Carried results must not make it look green.
        end = replace(end, fault=f"{len(gaps)} of its cells gave no result")
    try:
        # Shards have one source. The record of their plan has none.
        if folder := next(filter(read_source, record.parts or [record.folder]), None):
            copy_source(folder, output)
        for result, holder in results.values():
            attempts = tuple(_copy_packages(each, holder, output) for each in result.attempts)
            kept = replace(result, attempts=attempts)
            stored = StoredResult(format=FORMAT, run_id=plan.run_id, result=kept)
            store(output / result_file(result.id), stored)
        store(output / PLAN_FILE, plan)
        store(output / END_FILE, end)
    except OSError as error:
        raise MachineError(f"cannot write {output}: {error.strerror}", cause="disk") from None


def _copy_packages(attempt: Attempt, record: Record, output: Path) -> Attempt:
    listing = record.file(attempt.packages)
    if listing is None or not listing.is_file():
        return replace(attempt, packages=None)
    # Its name is a digest, so cells and shards share one copy.
    name = f"{SOURCE_FOLDER}/{listing.name}"
    (output / SOURCE_FOLDER).mkdir(parents=True, exist_ok=True)
    shutil.copyfile(listing, output / name)
    return replace(attempt, packages=name)


def fetch_history(name: str, output: Path) -> str:
    """Download the history, and say how that went. A failure never stops a run."""
    _require_unused(output)
    if unset := [each for each in _REQUIRED_VARIABLES if not os.environ.get(each)]:
        return f"no history: {unset[0]} is unset"
    try:
        artifact = _latest(name)
        if artifact is None:
            return "no history: no earlier run on this branch has left any"
        with zipfile.ZipFile(io.BytesIO(_get(f"artifacts/{artifact}/zip"))) as archive:
            archive.extractall(output)
        return f"history: the run {read_record(output).plan.run_id}"
    except requests.HTTPError as error:
        why = f"GitHub refused: {str(error).partition(' for url')[0]}"
    except Exception as error:  # A damaged archive has many ways to fail.
        why = f"it could not be fetched and read ({type(error).__name__})"
    shutil.rmtree(output, ignore_errors=True)
    return f"no history: {why}"


def _require_unused(output: Path) -> None:
    if os.path.lexists(output):
        raise UsageError(f"--output {output} exists", "name a new folder")


def _latest(name: str) -> int | None:
    branch = os.environ.get("GITHUB_BASE_REF") or os.environ.get("GITHUB_REF_NAME")
    listing = msgspec.json.decode(_get("artifacts", name=name, per_page=100), type=_Listing)
    found = []
    for artifact in listing.artifacts:
        run = artifact.workflow_run
        if not run or artifact.expired or run.id >= int(os.environ["GITHUB_RUN_ID"]):
            continue
        # A fork's pull request can upload any name, from a branch of any name.
        if run.head_repository_id == run.repository_id and run.head_branch == branch:
            found.append((run.id, artifact.id))
    return max(found)[1] if found else None


def _get(path: str, **query: Any) -> bytes:
    env = os.environ
    # requests drops the token when GitHub redirects to its storage.
    reply = requests.get(
        f"{env['GITHUB_API_URL']}/repos/{env['GITHUB_REPOSITORY']}/actions/{path}",
        params=query,
        headers={"Authorization": f"Bearer {env['GH_TOKEN']}"},
        timeout=_TIMEOUT,
    )
    reply.raise_for_status()
    return reply.content
