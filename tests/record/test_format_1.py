"""What the first release stored. Every later one must read it, so never make format-1/ anew."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from matrixkit.config.lock import Lock, read_lock
from matrixkit.record import format as files
from matrixkit.record.history import History
from matrixkit.record.store import RunStore
from matrixkit.record.uncommitted import SourceState

STORED = Path(__file__).with_name("format-1")
RECORD = STORED / "record"
KINDS = {
    "matrixkit-plan.json": files.Plan,
    "cells/*/result.json": files.StoredResult,
    "provenance/packages-*.json": files.StoredPackages,
    "provenance/source.json": SourceState,
    "end.json": files.End,
}


def holds(read, written):
    if isinstance(written, dict):
        return all(key in read and holds(read[key], part) for key, part in written.items())
    if isinstance(written, list):
        return len(read) == len(written) and all(map(holds, read, written))
    return read == written


def test_no_field_is_lost():
    kinds = {path: kind for pattern, kind in KINDS.items() for path in RECORD.glob(pattern)}
    assert set(kinds) == set(RECORD.rglob("*.json"))
    for path, kind in kinds.items():
        read = msgspec.to_builtins(files.load(path, kind))
        assert holds(read, json.loads(path.read_text())), path


@pytest.mark.smoke
def test_the_record_reports_and_reproduces(checkout):
    cells = checkout.cells(RECORD)
    assert {name: cell["status"] for name, cell in cells.items()} == {
        "train": "failed",
        "shaky": "flaky",
        "away": "skipped",
    }
    train = cells["train"]
    assert (train["trend"], train["metrics"], train["device_ids"]) == (
        "new",
        {"loss": 4},
        ["0", "1"],
    )
    assert (RECORD / train["artifacts"] / "loss").read_text() == train["output"] == "loss 4\n"

    done = checkout.matrixkit("repro", "train", "--from", RECORD).exits(1)
    assert done.out.splitlines()[-1].startswith("FAILED")

    assert "it ended as recorded" in done.text
    assert "the exact source" not in done.text


def test_the_history(tmp_path):
    shutil.copy(STORED / "history.json", tmp_path)
    (last_pass,) = History(RunStore(tmp_path)).last_passes(["train"])
    assert (last_pass.runtime, last_pass.metrics) == ("host", {"loss": 2.5})


def test_the_lock():
    assert read_lock(STORED) == Lock(
        images={"base:1.0": f"sha256:{'a' * 64}"},
        local_images=("mine:latest",),
        models={"org/model@main": "b" * 40},
    )
