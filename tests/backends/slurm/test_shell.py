"""A shell in a batch job. The contract suite has its keys, sizes and exit status."""

import sys

from support.checkout import wait_for
from support.leftovers import ProcessMarker
from support.pseudo_terminal import in_terminal

SECRET = "s3cret-of-the-test"


def test_a_shell_keeps_its_job_and_does_not_outlive_matrixkit(
    checkout, slurm, registry, tmp_path_factory
):
    mark = ProcessMarker()
    node = tmp_path_factory.mktemp("node")
    cell = {
        "slurm": {"scratch": str(node)},
        "image": registry.publish("tools:1", {"etc/version": ""}),
        "accelerator": "gpu",
        "secrets": "KEY",
        "env": mark.env,
        "timeout": "20m",
        "run": "echo wreck > /left; exit 4",
    }
    checkout.configure(suites={"c": cell})
    command = [sys.executable, "-m", "matrixkit", "run", "--shell-on-failure"]
    # The end of the block is a kill -9.
    with in_terminal(command, checkout, KEY=SECRET) as user:
        assert "to ask for more time, raise timeout" in user.read("(c) workspace$ ")
        user.type('echo "$(cat /left) $KEY."; setsid sleep 600 & sleep 601\n')
        user.read("wreck ***.")
        wait_for(lambda: {"sleep 600", "sleep 601"} <= set(mark.processes()))
        assert slurm.queue("%T %l") == ["RUNNING 50:00"]

    wait_for(lambda: not slurm.queue(), "the job's end", seconds=60)
    assert (mark.processes(), list(node.iterdir())) == ([], [])
