"""A sentence classifier, as the three cells hand it on."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from bert import Bert
from common import Params

# Unit vectors give small logits, from which the classifier would learn slowly.
_SCALE = 20.0


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    tokenizer: Tokenizer
    weights: dict[str, Any]

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        config = json.loads((folder / "config.json").read_text())
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        return cls(config, tokenizer, dict(np.load(folder / "weights.npz")))

    def save(self, folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(self.config))
        self.tokenizer.save(str(folder / "tokenizer.json"))
        np.savez(folder / "weights.npz", **self.weights)

    def encode(self, sentences: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens' ids, and the mask that leaves padding out."""
        self.tokenizer.enable_padding()
        encoded = self.tokenizer.encode_batch(sentences)
        ids = np.array([row.ids for row in encoded], np.int32)
        return ids, np.array([row.attention_mask for row in encoded], bool)

    def logits(self, weights: Params, ids: jax.Array, mask: jax.Array) -> jax.Array:
        """Score each sentence. Above 0, it is praise."""
        layers, heads = self.config["num_hidden_layers"], self.config["num_attention_heads"]
        encoder = Bert(weights, layers, heads, self.config["layer_norm_eps"])
        return _SCALE * encoder.embed(ids, mask) @ weights["classifier"]
