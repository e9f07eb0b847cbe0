"""A two-layer network, and a function for it to learn."""

import jax
import jax.numpy as jnp
import numpy as np
from common import Params, random_matrix

FEATURES = 8
HIDDEN = 32

Batch = tuple[jax.Array, jax.Array]


def initial_params(seed: int = 0) -> Params:
    rng = np.random.default_rng(seed)
    return {"hidden": random_matrix(rng, FEATURES, HIDDEN), "out": random_matrix(rng, HIDDEN, 1)}


def batch_for(step: int, size: int) -> Batch:
    """The step alone decides the batch, so a resumed run sees the data it would have seen."""
    inputs = np.random.default_rng([1, step]).standard_normal((size, FEATURES), np.float32)
    return inputs, np.sin(inputs[:, :1]) + 0.5 * inputs[:, 1:2]


def loss(params: Params, batch: Batch) -> jax.Array:
    inputs, targets = batch
    return jnp.mean((jnp.tanh(inputs @ params["hidden"]) @ params["out"] - targets) ** 2)
