"""Folders of Llama configs with no weights, for `--load-format dummy`."""

import json
import random
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Hidden size, MLP size, layers, heads and KV heads.
SHAPES = {
    "hollow": (32, 32, 1, 1, 1),  # next to no arithmetic, so that all else shows
    "0.7b": (1536, 5376, 20, 12, 4),
    "7b": (4096, 14336, 32, 32, 8),  # Mistral 7B's
}


def write_shape(parent: Path, name: str, vocab_size: int = 49152) -> Path:
    """The tokenizer is SmolLM2's, with words added if `vocab_size` is larger."""
    folder = parent / f"{name}-{vocab_size}"
    folder.mkdir(exist_ok=True)
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    config = dict(zip(keys, SHAPES[name], strict=True)) | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "vocab_size": vocab_size,
        "max_position_embeddings": 8192,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copyfile(hf_hub_download(SMOL, "tokenizer_config.json"), folder / "tokenizer_config.json")
    tokenizer = json.loads(Path(hf_hub_download(SMOL, "tokenizer.json")).read_text())
    vocab, rng = tokenizer["model"]["vocab"], random.Random(0)
    words = [piece for piece in vocab if piece.isalpha()]
    endings = [piece for piece in words if piece.isascii() and len(piece) <= 4]
    while len(vocab) < vocab_size:
        pair = rng.choice(words), rng.choice(endings)
        if "".join(pair) not in vocab:
            vocab["".join(pair)] = len(vocab)
            merges = tokenizer["model"]["merges"]
            merges.append(" ".join(pair) if isinstance(merges[0], str) else pair)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
