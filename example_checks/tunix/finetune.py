"""Teach a tiny language model to repeat its prompt, by supervised fine-tuning."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import (
    Params,
    Placement,
    TrainState,
    adam,
    check,
    check_close,
    claim_devices,
    random_matrix,
    start_training,
)
from model import completion_log_probs, initial_params, random_prompts

ROWS_PER_DEVICE = 32

Loss = Callable[[Params, jax.Array], jax.Array]


def examples(rng: np.random.Generator, count: int) -> np.ndarray:
    return np.tile(random_prompts(rng, count), 2)


def full_loss(params: Params, tokens: jax.Array) -> jax.Array:
    return -jnp.mean(completion_log_probs(params, tokens))


def initial_adapters(base: Params, rank: int) -> Params:
    """Two thin matrices for each of the model's. One is zero, so training starts at the base."""
    rng = np.random.default_rng(2)
    adapters = {}
    for name, matrix in base.items():
        adapters[f"{name}.a"] = random_matrix(rng, matrix.shape[0], rank)
        adapters[f"{name}.b"] = np.zeros((rank, matrix.shape[1]), np.float32)
    return adapters


def lora_loss(base: Params, adapters: Params, tokens: jax.Array) -> jax.Array:
    merged = {name: base[name] + adapters[f"{name}.a"] @ adapters[f"{name}.b"] for name in base}
    return full_loss(merged, tokens)


def accumulated_gradient(loss: Loss, parts: int, params: Params, tokens: jax.Array) -> Params:
    # Strided, so that each micro-batch is still spread over all the devices.
    grads = [jax.grad(loss)(params, tokens[part::parts]) for part in range(parts)]
    return jax.tree.map(lambda *terms: sum(terms) / parts, *grads)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-steps", type=positive, default=100)
    parser.add_argument("--lora-rank", type=positive, help="train adapters, not the model itself")
    parser.add_argument("--micro-batches", type=positive, default=1)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    group = Placement(claim_devices(default=2))
    rng = np.random.default_rng(1)
    size = ROWS_PER_DEVICE * len(group.devices) * options.micro_batches
    validation = group.split(examples(rng, size))

    base = initial_params()
    params, loss = base, full_loss
    if options.lora_rank:
        params, loss = initial_adapters(base, options.lora_rank), partial(lora_loss, base)
    print(f"trainable parameters: {sum(value.size for value in params.values())}")
    state = group.replicate(start_training(params))
    evaluate = jax.jit(loss)
    gradient = jax.jit(partial(accumulated_gradient, loss, options.micro_batches))

    before = float(evaluate(state.params, validation))
    if options.lora_rank:
        expected = jax.jit(full_loss)(base, validation)
        check_close("new adapters against the base model", before, expected, tolerance=1e-5)
    if options.micro_batches > 1:
        check_close(
            "accumulated gradient against the whole batch's",
            gradient(state.params, validation),
            jax.jit(jax.grad(loss))(state.params, validation),
            tolerance=1e-5,
        )

    @jax.jit
    def update(state: TrainState, grads: Params) -> TrainState:
        return adam(state, grads, learning_rate=0.02)

    for _ in range(options.max_steps):
        grads = gradient(state.params, group.split(examples(rng, size)))
        state = jax.block_until_ready(update(state, grads))

    after = float(evaluate(state.params, validation))
    print(f"steps: {int(state.step)}")
    print(f"loss: {before:.4f} -> {after:.4f}")
    # A short run need only make headway. From 30 steps on, the model must have learnt the task.
    limit = before / 4 if options.max_steps >= 30 else before
    check(after < limit, f"the validation loss is {after:.4f}, not below {limit:.4f}")


if __name__ == "__main__":
    main()
