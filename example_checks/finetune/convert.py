"""Turn a model from the Hugging Face Hub into this example's own checkpoint format."""

import json
import os
from pathlib import Path

from checkpoint import Checkpoint
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    published = load_file(hf_hub_download(MODEL, "model.safetensors"))
    unused = ("pooler.", "embeddings.position_ids")
    weights = {name: value for name, value in published.items() if not name.startswith(unused)}
    Checkpoint(config, tokenizer, weights).save(Path(os.environ["MATRIXKIT_OUTPUT"]))
    print(f"converted {sum(value.size for value in weights.values()):,} weights")


if __name__ == "__main__":
    main()
