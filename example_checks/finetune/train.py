"""Fine-tune the converted model's last layer, and a new classifier, to tell praise from blame."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from checkpoint import Checkpoint
from common import Params, TrainState, adam, claim_devices, start_training
from reviews import TRAINING

STEPS = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    learning_rate = parser.parse_args().learning_rate
    claim_devices(default=1)
    model = Checkpoint.load(Path(os.environ["MATRIXKIT_INPUTS"], "finetune/convert"))
    sentences, labels = TRAINING
    ids, mask = model.encode(sentences)
    last_layer = f"encoder.layer.{model.config['num_hidden_layers'] - 1}."
    trained = {name: value for name, value in model.weights.items() if name.startswith(last_layer)}
    trained["classifier"] = np.zeros(model.config["hidden_size"], np.float32)

    def loss_of(params: Params, frozen: Params) -> jax.Array:
        logits = model.logits({**frozen, **params}, ids, mask)
        return jnp.mean(jax.nn.softplus(logits) - labels * logits)

    @jax.jit
    def step(state: TrainState, frozen: Params) -> tuple[TrainState, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(state.params, frozen)
        return adam(state, grads, learning_rate), loss

    state = start_training(trained)
    frozen = jax.device_put(model.weights)
    for number in range(1, STEPS + 1):
        state, loss = step(state, frozen)
        print(f"step {number} loss: {loss:.5f}", flush=True)
    weights = {**model.weights, **jax.device_get(state.params)}
    replace(model, weights=weights).save(Path(os.environ["MATRIXKIT_OUTPUT"]))


if __name__ == "__main__":
    main()
