"""A clean-up that fails names what is left. Slurm's commands are stand-ins here."""

import os
import threading

import pytest

from matrixkit.backends.slurm import queue
from matrixkit.backends.slurm.node import tree
from matrixkit.executors.host import trees


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """A file. For as long as it exists, `scancel` fails."""
    refusal = tmp_path / "refusal"
    refusal.touch()
    scripts = {
        "sbatch": "echo 7",
        "squeue": "true",
        "scancel": f"test ! -e '{refusal}' || {{ echo 'Access denied' >&2; exit 1; }}",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    yield refusal
    refusal.unlink(missing_ok=True)


@pytest.mark.parametrize("can_cancel", [False, True])
def test_jobs_that_cannot_be_cancelled_are_named(refusal, tmp_path, monkeypatch, can_cancel):
    notes = []
    jobs = queue.Queue(tmp_path / "runs", "test", notes.append)
    jobs.forget(jobs.submit([], "", threading.Event()), has_ended=False)
    if can_cancel:
        refusal.unlink()
    else:
        monkeypatch.setattr(queue, "_CLOSE_SECONDS", 0.1)
    jobs.close()

    assert [f"--name={jobs.name}" in note for note in notes] == ([] if can_cancel else [True])


def test_a_dead_run_that_cannot_be_cleaned_up_after_is_named(refusal, tmp_path):
    mark = tmp_path / "matrixkit-dead.alive"
    mark.touch()
    os.utime(mark, (0, 0))
    notes = []

    assert list(queue.clean_dead_runs(tmp_path, notes.append, dry_run=False)) == []
    [note] = notes
    assert "matrixkit-dead" in note
    assert "Access denied" in note
    assert mark.exists()


def test_a_scratch_folder_that_cannot_be_removed_is_named(monkeypatch):
    def refuse(path):
        raise OSError(16, "Device or resource busy", str(path))

    notes, remove = [], trees.remove
    with tree.private_folder("/tmp", notes.append) as folder:
        monkeypatch.setattr(trees, "remove", refuse)
    remove(folder)

    [note] = notes
    assert note.startswith(f"warning: a job's files are left in {folder}")
