"""A real model from the Hugging Face Hub must put paraphrases next to each other."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
from bert import Bert
from common import Params, Placement, check, check_close, claim_devices

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

PARAPHRASES = [
    ("A man is playing a guitar.", "Someone is strumming a guitar."),
    ("The cat is asleep on the sofa.", "A kitten naps on the couch."),
    ("How do I reset my password?", "I forgot my login password and need to set a new one."),
    ("Share prices fell sharply on Monday.", "The stock market plunged at the start of the week."),
]

# The Sentence Transformers README prints these similarities for this model. A subtly wrong
# forward pass still ranks paraphrases first, but it misses these numbers.
PUBLISHED_SENTENCES = [
    "The weather is lovely today.",
    "It's so sunny outside!",
    "He drove to the stadium.",
]
PUBLISHED_SIMILARITIES = np.array([[1, 0.6660, 0.1046], [0.6660, 1, 0.1411], [0.1046, 0.1411, 1]])


def embed(sentences: list[str], group: Placement) -> np.ndarray:
    # File by file, because the repository also holds the model in several other formats.
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    weights_path = hf_hub_download(MODEL, "model.safetensors")
    print(f"weights: {weights_path}")

    @jax.jit
    def forward(weights: Params, ids: jax.Array, mask: jax.Array) -> jax.Array:
        layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
        return Bert(weights, layers, heads, config["layer_norm_eps"]).embed(ids, mask)

    # Pad to the longest sentence, and fill the batch until it divides among the devices.
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(sentences + [""] * (-len(sentences) % len(group.devices)))
    ids = np.array([row.ids for row in encoded], np.int32)
    mask = np.array([row.attention_mask for row in encoded], bool)
    vectors = forward(group.replicate(load_file(weights_path)), *group.split((ids, mask)))
    group.check_holds("inference", vectors)
    return np.asarray(vectors)[: len(sentences)]


def main() -> None:
    group = Placement(claim_devices(default=4))
    firsts, seconds = zip(*PARAPHRASES, strict=True)
    vectors = embed([*firsts, *seconds, *PUBLISHED_SENTENCES], group)
    first, second, published = np.split(vectors, [len(firsts), 2 * len(firsts)])

    similarity = first @ second.T
    paired = np.eye(len(PARAPHRASES), dtype=bool)
    worst, best_unrelated = similarity[paired].min(), similarity[~paired].max()
    print(f"similarity: paraphrases at least {worst:.2f}, unrelated at most {best_unrelated:.2f}")
    check(worst > best_unrelated + 0.3, "paraphrases are not clearly closer than other sentences")
    check_close(
        "similarities against the published ones",
        published @ published.T,
        PUBLISHED_SIMILARITIES,
        tolerance=1e-3,
    )


if __name__ == "__main__":
    main()
