"""Training that stops, and resumes in a new process, must end where an unbroken run does."""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
from common import Placement, TrainState, adam, check, check_close, claim_devices, start_training
from regression import Batch, batch_for, initial_params, loss

SAVE_AT = 20
STEPS = 40
ROWS_PER_DEVICE = 32
TREES = ("params", "mean", "variance")


def save(state: TrainState, path: Path) -> None:
    tensors = {"step": np.asarray(state.step)}
    for tree in TREES:
        tensors |= {f"{tree}.{k}": np.asarray(v) for k, v in getattr(state, tree).items()}
    save_file(tensors, path)


def load(path: Path) -> TrainState:
    tensors = load_file(path)
    trees = {tree: {k: tensors[f"{tree}.{k}"] for k in initial_params()} for tree in TREES}
    return TrainState(**trees, step=tensors["step"])


@jax.jit
def train_step(state: TrainState, batch: Batch) -> TrainState:
    return adam(state, jax.grad(loss)(state.params, batch), learning_rate=0.02)


def train(state: TrainState, group: Placement, until: int) -> TrainState:
    state = group.replicate(state)
    while (step := int(state.step)) < until:
        batch = batch_for(step, ROWS_PER_DEVICE * len(group.devices))
        state = train_step(state, group.split(batch))
    return state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phase", choices=["save", "resume"])
    parser.add_argument("checkpoint", type=Path)
    options = parser.parse_args()
    group = Placement(claim_devices(default=4))
    start = start_training(initial_params())

    if options.phase == "save":
        save(train(start, group, until=SAVE_AT), options.checkpoint)
        print(f"saved step {SAVE_AT} to {options.checkpoint}")
        return

    restored = load(options.checkpoint)
    check(restored.step == SAVE_AT, f"the checkpoint is at step {restored.step}, not {SAVE_AT}")
    resumed = train(restored, group, until=STEPS)
    unbroken = train(start, group, until=STEPS)
    check_close(f"step {STEPS} against an unbroken run", resumed, unbroken, tolerance=1e-5)
    unseen = batch_for(STEPS, size=256)
    before, after = (float(jax.jit(loss)(state.params, unseen)) for state in (restored, resumed))
    print(f"loss: {before:.4f} -> {after:.4f}")
    check(after < before, "the loss did not fall after resuming")


if __name__ == "__main__":
    main()
