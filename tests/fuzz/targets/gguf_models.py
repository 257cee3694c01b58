"""A well-formed GGUF file with any metadata and tensors: its config, its tokenizer and its weights."""

import json
import math
import struct
from contextlib import suppress
from pathlib import Path

from firstlight.config.gguf.formats import FORMATS
from firstlight.config.options import EngineOptions
from tests.fuzz.documents import Unwritable, mutate_json, write_sparse
from tests.fuzz.properties import refusing, understand

COVERS = ("firstlight.config.gguf", "firstlight.config.rope", "firstlight.frontend.tokenizer")
RUNS = 1000
_SETTINGS = ["attention.key_length", "expert_count", "pooling_type", "rope.freq_base", "rope.scale_linear"]
_TOKENIZER = ["add_bos_token", "add_eos_token", "eot_token_id", "padding_token_id", "unknown_token_id"]
_KEYS = [
    *(f"{architecture}.{key}" for architecture in ("llama", "qwen3moe") for key in _SETTINGS),
    *(f"tokenizer.ggml.{key}" for key in _TOKENIZER),
    *(f"general.{key}" for key in ("alignment", "type", "sampling.temp", "sampling.top_k")),
    *("split.no", "split.count", "tokenizer.chat_template.tool_use"),
]
_WORDS = ["llama", "qwen2", "qwen3", "gpt2", "yarn", "linear", "tekken", "smollm", "a b", "[PAD5]", "<|im_end|>"]
_CODES = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}


def _encode(value):
    """Its type's number, and its bytes."""
    if isinstance(value, str):
        data = value.encode(errors="surrogatepass")
        return 8, struct.pack("<Q", len(data)) + data
    if isinstance(value, list):
        (kind,) = {_encode(item)[0] for item in value} or {8}
        return 9, struct.pack("<IQ", kind, len(value)) + b"".join(_encode(item)[1] for item in value)
    kind, code = _CODES[type(value)]
    return kind, struct.pack(f"<{code}", value)


def encode_header(metadata, tensors):
    """From a type and a shape for each tensor. Gives the size of their data too."""
    head, end = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)), 0
    for key, value in metadata.items():
        kind, data = _encode(value)
        head += _encode(key)[1] + struct.pack("<I", kind) + data
    for name, (kind, *shape) in tensors.items():
        head += _encode(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, end)
        format = FORMATS.get(kind, FORMATS[0])
        end += -(-math.prod(shape) // format.values * format.nbytes // 32) * 32
    return head, end + 64


def seeds(_):
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    sizes |= {"attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-5}
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16}
    experts = {"expert_count": 2, "expert_used_count": 1, "expert_feed_forward_length": 256}
    words = {"tokens": ["<unk>", "<s>", "a", "b", "ab", "[PAD5]"], "token_type": [2, 3, 1, 1, 1, 5], "eos_token_id": 1}
    pieces = {"model": "llama", "scores": [0.0, 0.0, -1.0, -2.0, -3.0, 0.0]}
    merges = {"model": "gpt2", "pre": "qwen2", "merges": ["a b"]}
    tensors = {"token_embd.weight": [8, 6, 256], "output_norm.weight": [0, 256], "blk.0.attn_q.weight": [12, 256, 256]}
    for architecture, settings, tokenizer, more in (
        ("llama", sizes, pieces, {"output.weight": [14, 6, 256], "blk.0.ffn_up.weight": [1, 256, 256]}),
        ("llama", sizes | yarn, merges, {"blk.0.attn_k.bias": [0, 256]}),
        ("qwen3moe", sizes | experts, merges, {"blk.0.ffn_up_exps.weight": [2, 2, 256, 256]}),
    ):
        metadata = {"general.architecture": architecture, "tokenizer.chat_template": "{{ messages }}"}
        metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in (words | tokenizer).items()}
        yield json.dumps([metadata, tensors | more])


def mutate(data, random):
    return mutate_json(data if data.startswith(b"[") else b"[]", random, _KEYS, _WORDS)


def check(data):
    try:
        head, size = encode_header(*json.loads(data))
    except (AttributeError, LookupError, TypeError, ValueError, struct.error):
        return
    with suppress(Unwritable), refusing():
        write_sparse(Path("model.gguf"), head, size)
        understand(EngineOptions(model="./model.gguf", model_impl="vllm"))
