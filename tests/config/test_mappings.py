"""Settings of which each layer may give a part."""

import pytest
from support.planning import as_repro, planned

from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Slurm, Ssh

CONFIG = """
defaults: {run: "true"}
runtimes:
  cloud: {tpu_vm: {zone: us-east5-b, version: v2-alpha-tpuv6e, project: mine}}
suites:
  board: {ssh: board}
  cluster: {slurm: true}
  tpu: {runtime: cloud, tpu_vm: {type: v6e-4}}
overrides:
  board: {ssh: {dir: /data}}
"""


def test_machines_merge_across_layers_and_on_recorded_cells(checkout):
    project = planned(checkout, CONFIG)
    cells = project.cells

    assert cells["board"].settings.ssh == Ssh(host="board", dir="/data")
    assert (cells["tpu"].settings.tpu_vm.type, cells["tpu"].settings.tpu_vm.project) == (
        "v6e-4",
        "mine",
    )
    assert as_repro(project, "board", "ssh.host=other").settings.ssh == Ssh(
        host="other", dir="/data"
    )
    assert as_repro(project, "cluster", "slurm.partition=p").settings.slurm == Slurm(partition="p")
    assert as_repro(project, "cluster", "timeout=1m").settings.slurm == Slurm()
    assert as_repro(project, "board", "ssh=").settings.ssh is None
    with pytest.raises(UsageError, match="'host' is missing"):
        as_repro(project, "cluster", "ssh.dir=/data")
