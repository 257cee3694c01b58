"""Tiny GGUF files, written by the `gguf` package, and the same models in transformers."""

import itertools
import json
import math
from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from tests.support.checkpoints import TEMPLATE, write_tokenizer

# For each type: where a block has its float16 factors, and how large they are for weights of about 0.05.
FACTORS = {
    "Q8_0": {0: 2**-11},
    "Q4_0": {0: 2**-7},
    "Q4_1": {0: 2**-7, 2: -(2**-4)},
    "Q5_0": {0: 2**-8},
    "Q5_1": {0: 2**-8, 2: -(2**-4)},
    "Q4_K": {0: 2**-13, 2: 2**-10},
    "Q5_K": {0: 2**-14, 2: 2**-10},
    "Q6_K": {208: 2**-15},
}
EVERY_TYPE = (*FACTORS, "F16", "BF16", "F32")
_FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3moe": "Qwen3Moe"}
_SIZES = {
    "vocab_size": 333,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}


def random_blocks(rng, name, shape, factor_bits=4):
    """Every bit is random. A K-quant's products of scales are exact in float16 with factors of 4 bits."""
    values, size = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = rng.integers(256, size=(math.prod(shape) // values, size), dtype=np.uint8)
    for start, usual in FACTORS[name].items():
        steps = rng.integers(2 ** (factor_bits - 1), 2**factor_bits, size=(len(blocks), 1))
        blocks[:, start : start + 2] = (usual * steps / 2 ** (factor_bits - 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


@dataclass
class Tiny:
    architecture: str
    metadata: dict
    tensors: dict  # by name: the bytes or values, and their type
    oracle: torch.nn.Module

    def write(self, path, changes=None, *, tensors=None, **splitting):
        """In either kind of change, None takes the entry out."""
        metadata = self.metadata | (changes or {})
        writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", self.architecture), **splitting)
        for key, value in metadata.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, entry in (self.tensors | (tensors or {})).items():
            if entry is not None:
                writer.add_tensor(name, entry[0], raw_dtype=entry[1])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    @torch.no_grad()
    def logprobs(self, token_ids):
        return self.oracle(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def make_tiny(folder, architecture="llama", types=EVERY_TYPE, **settings):
    """Its matrices take the types in turn. The tokenizer that it holds is left in `folder` too."""
    model_class = getattr(transformers, f"{_FAMILIES[architecture]}ForCausalLM")
    config = model_class.config_class(**_SIZES | (_EXPERTS if architecture == "qwen3moe" else {}) | settings)
    model, rng, types = model_class(config).eval(), np.random.default_rng(0), itertools.cycle(types)
    names = gguf.get_tensor_name_map({name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[architecture], 2)
    tensors = {}
    for name, target in _parameters(model):
        is_plain = target.ndim == 1 or name.endswith(".gate.weight")
        kind = Type["F32" if is_plain else next(types)]
        if kind.name in FACTORS:
            stored = random_blocks(rng, kind.name, target.shape)
        else:
            stored = gguf.quantize(rng.normal("norm" in name, 0.05, target.shape).astype(np.float32), kind)
        target.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            stored = stored.reshape(-1, 2, config.head_dim // 2, *stored.shape[1:]).swapaxes(1, 2).reshape(stored.shape)
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = stored, kind
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy(), Type.F32
    metadata = {f"{architecture}.{key}": value for key, value in _settings(config).items()}
    return Tiny(architecture, metadata | _sentencepiece(folder, config.vocab_size), tensors, model)


def _parameters(model):
    for name, parameter in model.named_parameters():
        stem, _, last = name.rpartition(".")
        if last == "gate_up_proj":
            yield from zip(
                (f"{stem}.gate_proj.weight", f"{stem}.up_proj.weight"), parameter.data.chunk(2, 1), strict=True
            )
        else:
            yield f"{name}.weight" if last == "down_proj" else name, parameter.data


def _settings(config):
    rope, has_experts = config.rope_parameters, config.model_type == "qwen3_moe"
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if has_experts:
        settings |= {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
        settings["expert_feed_forward_length"] = config.moe_intermediate_size
    return settings


def _sentencepiece(folder, size):
    write_tokenizer(folder)
    pieces = list(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    kinds = gguf.TokenType
    types = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256 + [kinds.NORMAL] * (len(pieces) - 259)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": pieces + [f"[PAD{index}]" for index in range(len(pieces), size)],
        "tokenizer.ggml.token_type": [int(kind) for kind in types + [kinds.UNUSED] * (size - len(pieces))],
        "tokenizer.ggml.scores": [-float(index) for index in range(size)],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }


def byte_level(tokenizer_json, pre):
    """The metadata for a tokenizer.json, as a converter writes it."""
    described = json.loads(tokenizer_json)
    added = {token["content"]: token for token in described["added_tokens"]}
    ids = described["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens, kinds = sorted(ids, key=ids.get), gguf.TokenType
    types = {text: kinds.CONTROL if token["special"] else kinds.USER_DEFINED for text, token in added.items()}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in described["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(types.get(token, kinds.NORMAL)) for token in tokens],
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.scores": None,
    }
