"""Data-parallel training must compute the gradient that one device would."""

import sys
from pathlib import Path

import jax
from jax.sharding import PartitionSpec

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
from common import (
    Params,
    Placement,
    TrainState,
    adam,
    check,
    check_close,
    claim_devices,
    start_training,
)
from regression import Batch, batch_for, initial_params, loss

STEPS = 100
ROWS_PER_DEVICE = 32


def mean_over_devices(params: Params, shard: Batch) -> jax.Array:
    return jax.lax.pmean(loss(params, shard), "data")


def main() -> None:
    group = Placement(claim_devices(default=4))
    size = ROWS_PER_DEVICE * len(group.devices)
    parallel_loss = jax.shard_map(
        mean_over_devices,
        mesh=group.mesh,
        in_specs=(PartitionSpec(), PartitionSpec("data")),
        out_specs=PartitionSpec(),
    )

    @jax.jit
    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, jax.Array, Params]:
        value, grads = jax.value_and_grad(parallel_loss)(state.params, batch)
        return adam(state, grads, learning_rate=0.02), value, grads

    one_device_gradient = jax.jit(jax.grad(loss))
    state = group.replicate(start_training(initial_params()))
    losses, parallel, single = [], [], []
    for step in range(STEPS):
        batch = batch_for(step, size)
        single.append(one_device_gradient(jax.device_get(state.params), batch))
        state, value, grads = train_step(state, group.split(batch))
        parallel.append(grads)
        losses.append(float(value))

    group.check_holds("training", state.params["out"])
    check_close(f"{STEPS} gradients against one device", parallel, single, tolerance=1e-4)
    print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")
    check(losses[-1] < losses[0] / 5, "the loss did not fall to a fifth")


if __name__ == "__main__":
    main()
