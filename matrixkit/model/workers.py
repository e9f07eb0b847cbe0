"""The variables by which the workers of one job find each other."""

from __future__ import annotations

from typing import NamedTuple


class Master(NamedTuple):
    """Where the others reach the first worker."""

    address: str = "127.0.0.1"
    # PyTorch's default.
    port: int = 29500

    @classmethod
    def on_loopback(cls, leased_port: int | None) -> Master:
        """For workers on one machine. A network of their own needs no leased port."""
        return cls(port=leased_port) if leased_port else cls()


def worker_variables(worker: int, workers: int, master: tuple[str, int] | None) -> dict[str, str]:
    """torch.distributed reads `MASTER_*`, and torchrun reads `PET_*` in place of its options.

    These suit torchrun's default rendezvous, `static`, which needs no address of the other nodes.
    """
    variables = {"MATRIXKIT_WORKER": str(worker), "MATRIXKIT_WORKERS": str(workers)}
    if master is None:
        return variables
    address, port = master
    return {
        **variables,
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": str(port),
        "PET_NNODES": str(workers),
        "PET_NODE_RANK": str(worker),
    }


WORKER_VARIABLES = tuple(worker_variables(0, 1, Master()))
