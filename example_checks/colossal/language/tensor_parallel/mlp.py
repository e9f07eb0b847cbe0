"""A transformer's feed-forward layer, split across devices, must equal the whole layer."""

import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
from common import Params, check, check_close, claim_devices, random_matrix

TOKENS = 16
WIDTH = 64
HIDDEN_PER_DEVICE = 64

# Columns first and rows second: the activation between them then needs no communication.
LAYOUT = {
    "up": PartitionSpec(None, "model"),
    "up_bias": PartitionSpec("model"),
    "down": PartitionSpec("model", None),
    "down_bias": PartitionSpec(),
}

Layer = Callable[[Params, jax.Array], jax.Array]


def whole_layer(params: Params, x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ params["up"] + params["up_bias"]) @ params["down"] + params["down_bias"]


def layer_shard(params: Params, x: jax.Array) -> jax.Array:
    partial = jax.nn.gelu(x @ params["up"] + params["up_bias"]) @ params["down"]
    # The bias goes on after the sum, or it would be added once for each device.
    return jax.lax.psum(partial, "model") + params["down_bias"]


def output_and_gradients(layer: Layer, params: Params, x: jax.Array) -> tuple[jax.Array, object]:
    def energy(params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        output = layer(params, x)
        return jnp.sum(output**2) / TOKENS, output

    grads, output = jax.jit(jax.grad(energy, argnums=(0, 1), has_aux=True))(params, x)
    return output, grads


def main() -> None:
    devices = claim_devices(default=4)
    mesh = Mesh(np.array(devices), ("model",))
    hidden = HIDDEN_PER_DEVICE * len(devices)
    rng = np.random.default_rng(0)
    params = {
        "up": random_matrix(rng, WIDTH, hidden),
        "up_bias": rng.standard_normal(hidden, np.float32),
        "down": random_matrix(rng, hidden, WIDTH),
        "down_bias": rng.standard_normal(WIDTH, np.float32),
    }
    x = rng.standard_normal((TOKENS, WIDTH), np.float32)

    shards = {k: jax.device_put(params[k], NamedSharding(mesh, LAYOUT[k])) for k in params}
    shapes = {shard.data.shape for shard in shards["up"].addressable_shards}
    print(f"first matrix: {params['up'].shape} in all, {min(shapes)} on each device")
    check(shapes == {(WIDTH, HIDDEN_PER_DEVICE)}, "the weights are not split evenly")

    split_layer = jax.shard_map(
        layer_shard, mesh=mesh, in_specs=(LAYOUT, PartitionSpec()), out_specs=PartitionSpec()
    )
    output, grads = output_and_gradients(split_layer, shards, x)
    whole_output, whole_grads = output_and_gradients(whole_layer, params, x)
    check_close("output against the whole layer", output, whole_output, tolerance=1e-4)
    check_close("gradients against the whole layer", grads, whole_grads, tolerance=1e-4)


if __name__ == "__main__":
    main()
