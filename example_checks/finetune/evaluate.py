"""Score the fine-tuned model on reviews whose words it was not trained on."""

import os
import sys
from pathlib import Path

import jax
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from checkpoint import Checkpoint
from common import claim_devices
from reviews import HELD_OUT


def main() -> None:
    claim_devices(default=1)
    model = Checkpoint.load(Path(os.environ["MATRIXKIT_INPUTS"], "finetune/train"))
    sentences, labels = HELD_OUT
    logits = jax.jit(model.logits)(model.weights, *model.encode(sentences))
    print(f"accuracy: {np.mean((np.asarray(logits) > 0) == labels):.3f}")


if __name__ == "__main__":
    main()
