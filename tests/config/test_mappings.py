"""Settings of which each layer may give a part."""

import pytest

from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Slurm, Ssh
from matrixkit.plan.alter import altered
from matrixkit.plan.project import load_project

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
    cells = load_project(checkout.configure(CONFIG).root / "matrixkit.yaml").cells

    assert cells["board"].settings.ssh == Ssh(host="board", dir="/data")
    assert (cells["tpu"].settings.tpu_vm.type, cells["tpu"].settings.tpu_vm.project) == (
        "v6e-4",
        "mine",
    )
    assert altered(cells["board"], ["ssh.host=other"]).settings.ssh == Ssh(
        host="other", dir="/data"
    )
    assert altered(cells["cluster"], ["slurm.partition=p"]).settings.slurm == Slurm(partition="p")
    assert altered(cells["cluster"], ["timeout=1m"]).settings.slurm == Slurm()
    assert altered(cells["board"], ["ssh="]).settings.ssh is None
    with pytest.raises(UsageError, match="'host' is missing"):
        altered(cells["cluster"], ["ssh.dir=/data"])
