"""The gate, before processes of this machine, with a stand-in for the name look-up."""

import os
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from matrixkit.agent.log import Log
from matrixkit.agent.masking import Secrets
from matrixkit.agent.supervise import Limits
from matrixkit.executors.host.system import HostProcess
from matrixkit.executors.multi_node import start_gate
from matrixkit.executors.multi_node.executor import PerWorkerAttachment, open_on_workers
from matrixkit.executors.protocol import Attachment, Job, Snapshot
from matrixkit.executors.running import run_to_completion
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings
from matrixkit.model.shell import script


def run_two_workers(folder, getent, limits):
    (folder / "getent").write_text(f"#!/bin/sh\n{getent}\n")
    (folder / "getent").chmod(0o755)

    @contextmanager
    def open_on(worker, job):
        own = folder / str(worker)
        (own / "scratch").mkdir(parents=True)
        for name, text in job.script.all_files.items():
            (own / name).write_text(text)
        command = [*job.script.program, str(own / job.script.file_name)]
        env = {**job.env, "PATH": f"{folder}:{os.environ['PATH']}"}
        with closing(HostProcess(command, own, env, own / "scratch", ())) as process:
            yield SimpleNamespace(process=process)

    attachment = PerWorkerAttachment(workers=(Attachment(),) * 2, master=("first", 1))
    job = Job(Snapshot(""), Settings(), script(["touch ran"], "sh", pipefail=False))
    job = replace(job, attachment=attachment)
    with open_on_workers(job, 2, open_on) as sandbox, Log(folder / "a.log", Secrets()) as log:
        return run_to_completion(sandbox, log, limits, threading.Event(), str)


def test_no_script_runs_while_one_worker_cannot_resolve_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(start_gate, "_RESOLVE_SECONDS", 2)
    with pytest.raises(MachineError, match=r"worker 1: MASTER_ADDR \(first\) did not") as caught:
        run_two_workers(tmp_path, 'test "$MATRIXKIT_WORKER" = 0', Limits())

    assert caught.value.transient
    assert list(tmp_path.glob("*/ran")) == []


def test_the_wait_for_the_name_counts_toward_no_limit(tmp_path):
    # By the job's clock, the look-up takes an hour.
    late = tmp_path / "late"
    limits = Limits(600, clock=lambda: time.monotonic() + 3600 * late.exists())

    assert run_two_workers(tmp_path, f"sleep 1; touch {late}; sleep 1", limits).succeeded
    assert len(list(tmp_path.glob("*/ran"))) == 2
