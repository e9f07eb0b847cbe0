"""Teach a tiny language model to count upwards, with group relative policy optimisation."""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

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
    claim_devices,
    largest_difference,
    start_training,
)
from model import (
    COMPLETION,
    PROMPT,
    VOCABULARY,
    completion_log_probs,
    initial_params,
    random_prompts,
)
from rollout import ENGINES, Engine, Rollout, open_engine

# The fewest devices that each set-up can be laid out on.
SETUPS = {"colocated": 1, "disaggregated-2-way": 2, "disaggregated-3-way": 4}
STEPS = 40
PROMPTS = 16
GROUP = 8
KL_WEIGHT = 0.02
LOG_PROB_TOLERANCE = 1e-3
# Guessing earns 0.125, and training about 0.8; the margin is for other seeds and hardware.
REWARD_TO_REACH = 0.6


class Cluster(NamedTuple):
    rollout: Placement
    reference: Placement
    trainer: Placement


def lay_out(setup: str, devices: list[jax.Device]) -> Cluster:
    counts = [count for count in (1, 2, 4, 8) if count >= SETUPS[setup]]
    check(len(devices) in counts, f"{setup} runs on {counts} devices, not on {len(devices)}")
    half, quarter = len(devices) // 2, len(devices) // 4
    roles = {
        "colocated": (devices, devices, devices),
        "disaggregated-2-way": (devices[:half], devices[half:], devices[half:]),
        "disaggregated-3-way": (devices[:quarter], devices[quarter:half], devices[half:]),
    }[setup]
    for name, group in zip(Cluster._fields, roles, strict=True):
        print(f"{name}: devices {[device.id for device in group]}")
    return Cluster(*map(Placement, roles))


def rewards_for(tokens: np.ndarray) -> np.ndarray:
    """The share of each completion's tokens that are one more than the token before."""
    return np.mean(tokens[:, PROMPT:] == (tokens[:, PROMPT - 1 : -1] + 1) % VOCABULARY, axis=1)


def advantages_for(rewards: np.ndarray) -> np.ndarray:
    """Judge each completion against the others for its prompt, in place of a value model."""
    groups = rewards.reshape(-1, GROUP)
    scores = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-4)
    return scores.reshape(-1, 1).astype(np.float32)


@jax.jit
def train_step(
    state: TrainState, rollout: Rollout, advantages: jax.Array, reference: jax.Array
) -> tuple[TrainState, jax.Array]:
    def loss(params: Params) -> tuple[jax.Array, jax.Array]:
        log_probs = completion_log_probs(params, rollout.tokens)
        # One update for each rollout keeps this ratio at 1, so there is nothing to clip.
        ratio = jnp.exp(log_probs - rollout.log_probs)
        divergence = jnp.exp(reference - log_probs) - (reference - log_probs) - 1
        return jnp.mean(KL_WEIGHT * divergence - ratio * advantages), log_probs

    grads, log_probs = jax.grad(loss, has_aux=True)(state.params)
    return adam(state, grads, learning_rate=0.02), log_probs


def train(engine: Engine, cluster: Cluster) -> list[float]:
    """Return the mean reward of each step."""
    rng = np.random.default_rng(1)
    state = cluster.trainer.replicate(start_training(initial_params()))
    frozen = cluster.reference.replicate(initial_params())
    score = jax.jit(completion_log_probs)
    history = []
    for step in range(STEPS):
        engine.sync_weights(state.params)
        prompts = np.repeat(random_prompts(rng, PROMPTS), GROUP, axis=0)
        noise = rng.gumbel(size=(len(prompts), COMPLETION, VOCABULARY)).astype(np.float32)
        rollout = engine.generate(prompts, noise)
        reference = score(frozen, cluster.reference.split(rollout.tokens))
        rewards = rewards_for(rollout.tokens)
        batch = cluster.trainer.split((rollout, advantages_for(rewards), reference))
        state, log_probs = train_step(state, *batch)

        cluster.reference.check_holds("the reference model", reference)
        cluster.trainer.check_holds("the trainer", log_probs)
        # Stale weights or a wrong cache can still let the reward rise, but cannot pass this.
        gap = largest_difference(rollout.log_probs, log_probs)
        check(
            gap <= LOG_PROB_TOLERANCE,
            f"at step {step}, the engine's log-probabilities are {gap:.1e} from the trainer's",
        )
        history.append(float(rewards.mean()))
        if step % 10 == 0:
            print(f"step {step:2}: mean reward {history[-1]:.3f}", flush=True)
    return history


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollout-engine", default="vanilla", metavar="|".join(ENGINES))
    parser.add_argument("--cluster-setup", default="colocated", choices=list(SETUPS))
    options = parser.parse_args()
    if options.rollout_engine not in ENGINES:
        parser.error(
            f"this example has no rollout engine {options.rollout_engine!r}; "
            f"choose from {', '.join(ENGINES)}"
        )
    if (options.rollout_engine, options.cluster_setup) == ("server", "colocated"):
        parser.error("the server engine needs devices of its own; choose a disaggregated set-up")
    return options


def main() -> None:
    options = parse_options()
    cluster = lay_out(options.cluster_setup, claim_devices(default=8))
    print(f"engine: {options.rollout_engine}")
    with open_engine(options.rollout_engine, cluster.rollout) as engine:
        history = train(engine, cluster)
    first, last = history[0], float(np.mean(history[-5:]))
    goal = max(REWARD_TO_REACH, 2 * first)
    check(last >= goal, f"the reward went from {first:.3f} to {last:.3f}, short of {goal:.3f}")
    print(f"reward: {last:.3f}")


if __name__ == "__main__":
    main()
