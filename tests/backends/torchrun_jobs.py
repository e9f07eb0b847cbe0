"""Real torchrun jobs on two nodes. `nox -s torchrun` makes their image and runs this file.

Its name keeps it out of the other sessions. To add a place, add a fixture and name it in `PLACES`.
"""

import shutil
import subprocess

import pytest
from support import needs
from support.slurm import running_slurm

IMAGE = "matrixkit-torch:cpu"
# Each is a fixture, which gives the settings that lead there.
PLACES = ("docker", "slurm", "kubernetes")
TRAIN = """
    import os

    import torch
    import torch.distributed as dist

    def step(batch):
        if os.environ.get("BUGGY_WORKER") == os.environ["MATRIXKIT_WORKER"]:
            return batch["labels"]
        return batch["inputs"]

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    total = step({"inputs": torch.tensor(rank + 1)})
    dist.all_reduce(total)
    assert total.item() == size * (size + 1) // 2, total
    print(f"rank {rank} of {size}: the sum is {total.item()}")
    dist.destroy_process_group()
"""


@pytest.fixture
def docker(engine):
    return {"image": IMAGE}


@pytest.fixture
def slurm(checkout, engine, tmp_path):
    """The nodes use a copy of the image's PyTorch, since Apptainer takes minutes to convert it."""
    container = engine.api.create_container(IMAGE)
    try:
        source = f"{container['Id']}:/opt/torch"
        subprocess.run([needs.program("docker"), "cp", source, tmp_path], check=True)
    finally:
        engine.api.remove_container(container)
    torchrun = tmp_path / "bin/torchrun"
    torchrun.parent.mkdir()
    torchrun.write_text(
        f'#!/bin/sh\nexec {tmp_path}/torch/bin/python -m torch.distributed.run "$@"\n'
    )
    torchrun.chmod(0o755)
    with running_slurm() as cluster:
        checkout.env |= {**cluster.env, "PATH": f"{torchrun.parent}:{checkout.env['PATH']}"}
        yield {"slurm": True}
        checkout.close()
    shutil.rmtree(tmp_path / "torch")


@pytest.fixture
def kubernetes(checkout, cluster, tmp_path):
    checkout.env |= {**cluster.namespace(tmp_path).env, "REGISTRY": cluster.registry}
    return {"image": IMAGE, "kubernetes": True}


@pytest.mark.parametrize("where", PLACES)
def test_an_all_reduce_passes_and_a_bug_in_worker_1_is_named(checkout, request, where):
    suites = {
        "sum": {"run": "torchrun --nproc-per-node 2 train.py"},
        "bug": {"run": "torchrun train.py", "env": {"BUGGY_WORKER": 1}},
    }
    defaults = {**request.getfixturevalue(where), "nodes": 2, "timeout": "5m"}
    checkout.write({"train.py": TRAIN})
    checkout.configure(
        defaults=defaults, max_parallel=1, suites=suites, registry="${{ env.REGISTRY }}"
    )
    print(checkout.run().exits(1).text)

    cells = checkout.cells()
    assert cells["sum"]["status"] == "passed", cells["sum"]["output"]
    for rank in range(4):
        assert f"rank {rank} of 4: the sum is 10" in cells["sum"]["output"]
    bug = cells["bug"]
    assert bug["reason"] == "worker 1: KeyError: 'labels' (rank 1, train.py:8 in step)"
    assert (bug["status"], bug["worker"], bug["rank"]) == ("failed", 1, 1)
