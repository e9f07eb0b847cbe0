"""Cells on both nodes of a real Slurm."""

import signal
from pathlib import Path

from support import workers
from support.checkout import finished, wait_for

UP = 'cd "$HF_HUB_CACHE"; echo $$ > new-$MATRIXKIT_WORKER; mv {new,up}-$MATRIXKIT_WORKER'


def pids_once_up(checkout, process):
    notes = [Path(checkout.env["HF_HOME"], f"hub/up-{worker}") for worker in (0, 1)]
    wait_for(lambda: all(map(Path.exists, notes)) or process.poll() is not None)
    return [note.read_text().strip() for note in notes]


def test_one_job_has_both_nodes_and_the_gpus_of_each(checkout, slurm):
    gpus = {"slurm": True, "nodes": 2, "accelerator": "gpu", "devices": "all"}
    suites = {
        **workers.suites(slurm=True),
        "gpus": {**gpus, "run": 'echo "$MATRIXKIT_DEVICES $CUDA_VISIBLE_DEVICES ${SLURM_NTASKS-}"'},
        "one-has-them": {**gpus, "accelerator": "gpu:a100", "run": "true"},
        "three": {"slurm": True, "nodes": 3, "run": "true"},
    }
    cells = workers.check(checkout, checkout.configure(suites=suites).run().exits(1))

    assert cells["gpus"]["output"].count("---\n2 0,1 \n") == 2
    assert cells["one-has-them"]["status"] == cells["three"]["status"] == "skipped"
    assert "needs 3 nodes, and the cluster's largest partition has 2" in cells["three"]["reason"]
    wait_for(lambda: not slurm.queue())
    [job] = slurm.jobs("gpus")
    assert (job["NumNodes"], job["JobState"]) == ("2", "COMPLETED")


def test_with_an_image_each_node_runs_a_container(checkout, slurm, registry):
    image = registry.publish("tools:1", {"etc/version": "pinned\n"})
    bug = workers.suites(slurm=True, image=image)["bug"]
    checkout.configure(suites={"x": {**bug, "run": ["cat /etc/version", bug["run"]]}})
    checkout.run().exits(1)

    cell = checkout.cells()["x"]
    assert (cell["status"], cell["worker"], cell["output"].count("pinned\n")) == ("failed", 1, 2)


def test_a_node_that_fails_is_retried_and_a_preemption_is_no_pass(checkout, slurm):
    run = f"trap 'exit 0' TERM; {UP}; sleep 600 & wait"
    checkout.configure(suites={"x": {"slurm": True, "nodes": 2, "infra_retries": 1, "run": run}})
    process = checkout.start("matrixkit", "run")
    first = pids_once_up(checkout, process)
    slurm.run("scontrol", "update", "nodename=two", "state=down", "reason=test")
    slurm.run("scontrol", "update", "nodename=two", "state=resume")
    wait_for(lambda: not set(first) & set(pids_once_up(checkout, process)) or process.poll())
    slurm.occupy("--partition=urgent", "--nodelist=two", "--cpus-per-task=4")
    finished(process).exits(3)

    attempts = checkout.cells()["x"]["each_attempt"]
    assert [(each["status"], each["reason"].split(" ended: ")[1]) for each in attempts] == [
        ("error", "one of its nodes failed"),
        ("error", "it was pre-empted"),
    ]


def test_after_kill_9_the_work_on_both_nodes_ends(checkout, slurm):
    checkout.configure(suites={"x": {"slurm": True, "nodes": 2, "run": f"{UP}; sleep 600"}})
    process = checkout.start("matrixkit", "run")
    pids = pids_once_up(checkout, process)
    process.send_signal(signal.SIGKILL)

    wait_for(lambda: not slurm.queue(), "the queue to empty", 30)
    wait_for(
        lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids), "the scripts to end", 30
    )
