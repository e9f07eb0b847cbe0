"""What the examples share: devices, checks, and just enough of an optimiser."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Params = dict[str, jax.Array]


def claim_devices(default: int) -> list[jax.Device]:
    """Return the cell's devices, virtual ones on a CPU. Call it before any other use of JAX."""
    asked = os.environ.get("MATRIXKIT_DEVICES")
    text = asked or str(default)
    check(text.isdecimal() and int(text) > 0, f"MATRIXKIT_DEVICES is {text!r}, not a count")
    count = int(text)
    jax.config.update("jax_num_cpu_devices", count)
    # GPUs and TPUs multiply in reduced precision by default, which would drown the comparisons.
    jax.config.update("jax_default_matmul_precision", "highest")
    devices = jax.devices()
    if asked:
        check(len(devices) == count, f"asked for {count} devices, but JAX sees {len(devices)}")
    devices = devices[:count]
    print(f"devices: {len(devices)} x {devices[0].device_kind} (JAX {jax.__version__})", flush=True)
    return devices


def check(condition: object, problem: str) -> None:
    """Fail the example in one line. Unlike `assert`, this survives PYTHONOPTIMIZE."""
    if not condition:
        raise SystemExit(f"check failed: {problem}")


def largest_difference(first: Any, second: Any) -> float:
    """Compare two trees of arrays, wherever they live. A NaN in either gives NaN."""
    gaps = jax.tree.map(lambda a, b: np.abs(np.asarray(a) - np.asarray(b)).max(), first, second)
    return float(np.max(jax.tree.leaves(gaps)))


def check_close(what: str, actual: Any, expected: Any, tolerance: float) -> None:
    gap = largest_difference(actual, expected)
    print(f"{what}: largest difference {gap:.1e}", flush=True)
    check(gap <= tolerance, f"{what}: differs by {gap:.1e}, and {tolerance:g} is allowed")


class Placement:
    """A group of devices that each hold all the weights and a slice of every batch."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self.devices = list(devices)
        self.mesh = Mesh(np.array(self.devices), ("data",))

    def replicate(self, tree: Any) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec()))

    def split(self, tree: Any) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec("data")))

    def check_holds(self, what: str, array: jax.Array) -> None:
        found = sorted(device.id for device in array.devices())
        wanted = sorted(device.id for device in self.devices)
        check(found == wanted, f"{what} ran on devices {found}, not {wanted}")


def random_matrix(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Draw weights with NumPy, so that they are the same for every JAX version and device."""
    return (rng.standard_normal((rows, columns)) / np.sqrt(rows)).astype(np.float32)


class TrainState(NamedTuple):
    """The weights, and all that Adam remembers about them."""

    params: Params
    mean: Params
    variance: Params
    step: jax.Array


def start_training(params: Params) -> TrainState:
    zeros = {name: np.zeros(value.shape, value.dtype) for name, value in params.items()}
    return TrainState(params, zeros, zeros, np.zeros((), np.int32))


def adam(state: TrainState, grads: Params, learning_rate: float) -> TrainState:
    step = state.step + 1
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.mean, grads)
    variance = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, state.variance, grads)
    rate = learning_rate * jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
    params = jax.tree.map(
        lambda p, m, v: p - rate * m / (jnp.sqrt(v) + 1e-8), state.params, mean, variance
    )
    return TrainState(params, mean, variance, step)
