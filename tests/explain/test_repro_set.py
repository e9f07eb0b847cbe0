"""`repro --set` accepts and refuses what `run --set` does."""

import pytest
from support.planning import as_repro, planned

from matrixkit.model.errors import UsageError

CONFIG = """
suites:
  plain: {run: "true"}
  found: {discover: {root: examples, dirs: a, script: test.sh}}
  lacking: {discover: {root: examples, dirs: a, script: absent.sh}}
  files: {discover: {files: examples/a/*.sh}}
  full: {run: x, args: y, accelerator: gpu, setup: {run: z, devices: 1}, models: a/b@old}
  board: {run: x, ssh: board}
  chip:
    run: x
    devices: 1
    tpu_vm: {type: v6e-4, zone: us-east5-b, version: v2, project: mine}
"""
TPU_VM = "tpu_vm={type: v6e-4, zone: us-east5-b, version: v2, project: mine}"


@pytest.fixture
def recorded(checkout):
    checkout.write({"examples/a/test.sh": "exit 7", "examples/b/test.sh": "true"})
    return checkout.configure(CONFIG)


def test_repro_refuses_devices_without_an_accelerator(recorded):
    recorded.commit()
    recorded.run("plain").exits(0)

    refused = recorded.run("plain", "--set", "devices=2").exits(2).err

    assert recorded.matrixkit("repro", "plain", "--set", "devices=2").exits(2).err == refused


def test_another_workdir_does_not_run_another_folder_s_script(recorded):
    recorded.commit()
    recorded.run("found/a").exits(1)

    recorded.matrixkit("repro", "found/a", "--set", "workdir=examples/b").exits(1)


def outcome(make):
    try:
        return make()
    except UsageError as error:
        # Where the mistake is reported differs, as a record has no lines.
        return error.mistake, error.fix


@pytest.mark.parametrize(
    "cell", ["plain", "found/a", "lacking/a", "files/examples/a/test", "full", "board", "chip"]
)
def test_a_recorded_cell_takes_each_assignment_as_a_planned_one_does(recorded, cell):
    project = planned(recorded, CONFIG)
    assignments = [
        *("devices=2", "accelerator=", "accelerator=gpus", "accelerator=none:a", "host=false"),
        *("build=nowhere", "repo=../other", "models=a/b@new", "run=", "args=a", "timeout=1m"),
        *("slurm=true", "ssh=other", "setup={run: a, inputs: absent}", "setup=", "skip=slow"),
        *("setup={run: a, devices: 1}", "workdir=examples/b", "workdir=", "shell=python", TPU_VM),
        *("steps=", "services.api=a", "services.api.timeout=1m", "teardown=a", "junit=a.xml"),
    ]
    for each in assignments:
        expected = outcome(lambda each=each: project.altered([cell], [each], None)[0])
        assert outcome(lambda each=each: as_repro(project, cell, each)) == expected, each
