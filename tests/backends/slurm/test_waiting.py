"""Jobs that the real Slurm holds back, and what a job is told of its GPUs and port."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkout import TIMEOUT, wait_for

from matrixkit.backends.slurm import batch_job, queue
from matrixkit.backends.slurm.client import Status
from matrixkit.model.errors import MachineError


@pytest.fixture
def submit(slurm, tmp_path, monkeypatch):
    """Starts a job. Returns its node info as a future, and what has been said of its wait."""
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    monkeypatch.setattr(queue, "_LEAST_PAUSE", 0.2)
    jobs, cancel = queue.Queue(tmp_path / "runs", "test", print), threading.Event()
    job, said = batch_job.BatchJob(jobs, cancel), []
    with ThreadPoolExecutor() as threads:
        yield lambda *options: (threads.submit(job.start, options, None, said.append), said)
        cancel.set()
    job.close()
    jobs.close()


def test_a_hold_that_is_lifted_is_waited_out(slurm, submit):
    node_info, said = submit("--hold")
    wait_for(lambda: any("JobHeldUser" in line for line in said))
    slurm.run("scontrol", "release", *slurm.queue())
    assert node_info.result(TIMEOUT)[0].name in ("one", "two")


def test_a_hold_that_stays_ends_the_wait(submit, monkeypatch):
    monkeypatch.setattr(batch_job, "_STUCK_SECONDS", 0.1)
    with pytest.raises(MachineError, match=r"still holds job \d+ back.*JobHeldUser"):
        submit("--hold")[0].result(TIMEOUT)


class Listed:
    """A queue whose latest listing the test writes, for reasons that need another cluster."""

    def __init__(self, folder):
        self.folder, self.listed_at, self.reason = folder, 0.0, "None"

    def status(self, job):
        return Status("RESV_DEL_HOLD" if "was deleted" in self.reason else "PENDING", self.reason)


@pytest.mark.parametrize(
    "reason",
    [
        *("BadConstraints", "MaxMemPerLimit", "JobHeldAdmin", "JobHoldMaxRequeue"),
        *("ReservationInvalid", "ReservationDeleted", "Reservation night was deleted"),
    ],
)
def test_a_reason_must_last_a_minute_without_a_break(tmp_path, reason):
    listed = Listed(tmp_path)
    job = batch_job.BatchJob(listed, threading.Event())
    job._job = "7"
    for at, why in [
        (0, reason),
        (50, "Reservation"),
        (200, "Priority"),
        (210, reason),
        (269, reason),
    ]:
        listed.listed_at, listed.reason = at, why
        job.check()
    listed.listed_at = 270
    with pytest.raises(MachineError, match=reason):
        job.check()


def test_a_job_gets_slurms_gpu_order_and_torchruns_port(checkout, slurm):
    show = "echo $CUDA_DEVICE_ORDER $MASTER_PORT $PET_MASTER_PORT"
    checkout.configure(suites={"cell": {"slurm": True, "accelerator": "gpu", "run": show}})
    checkout.run().exits(0)
    method, port, torchrun_port = checkout.cells()["cell"]["output"].split()
    assert (method, torchrun_port) == ("PCI_BUS_ID", port)
