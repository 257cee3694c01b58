"""From a GGUF file's metadata to what config.json and generation_config.json would say."""

import struct
from typing import Any

from firstlight.config.gguf.formats import FORMATS
from firstlight.config.gguf.header import damaged
from firstlight.config.gguf.parts import Gguf
from firstlight.config.gguf.tokenizer import find_end_tokens
from firstlight.config.model_config import COUNT, POSITIVE, ModelConfig
from firstlight.exceptions import ModelError
from firstlight.log import logger, quote
from firstlight.readers import Boolean, Integer, Number, OneOf, Reader, Text

ROPE_DIVISORS = "rope_freqs.weight"
_ARCHITECTURES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3moe": "Qwen3Moe"}
_LAST_TOKEN = 3  # as a `pooling_type`
_NOT_MODELS = {
    "adapter": "a LoRA adapter",
    "clip": "a vision encoder",
    "mmproj": "a vision encoder",
    "imatrix": "an importance matrix",
}
_YARN: dict[str, tuple[str, Reader]] = {
    "original_max_position_embeddings": ("original_context_length", COUNT),
    "beta_fast": ("yarn_beta_fast", POSITIVE),
    "beta_slow": ("yarn_beta_slow", POSITIVE),
    "attention_factor": ("yarn_attn_factor", POSITIVE),
    "truncate": ("yarn_truncate", Boolean()),
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_DESCRIPTIVE = {"vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length", "rope.scaling.factor"}


class _Section:
    """The keys that start with the architecture's name. It knows which were never asked for."""

    def __init__(self, gguf: Gguf, architecture: str) -> None:
        self._gguf, self._prefix = gguf, f"{architecture}."
        self.unread = {key for key in gguf.metadata if key.startswith(self._prefix)}
        self.unread -= {self._prefix + key for key in _DESCRIPTIVE}

    def get(self, key: str, reader: Reader, *default: Any) -> Any:
        self.unread.discard(self._prefix + key)
        return self._gguf.get(self._prefix + key, reader, *default)

    def require(self, key: str, value: object) -> None:
        self.unread.discard(self._prefix + key)
        ModelConfig(self._gguf.metadata, self._gguf.name).require(**{self._prefix + key: value})


def read_architecture(gguf: Gguf) -> str:
    kinds = gguf.get("general.type", Text(), "model"), gguf.get("general.architecture", Text(), "")
    if other := next((_NOT_MODELS[kind] for kind in kinds if kind in _NOT_MODELS), None):
        raise ModelError(f"{gguf.name} is {other}, not a language model", hint="pass the model's own GGUF file")
    name: str = gguf.get("general.architecture", Text())
    if name not in _ARCHITECTURES:
        raise _unsupported(quote(name))
    return name


def _unsupported(architecture: str) -> ModelError:
    return ModelError(
        f"the architecture {architecture} is not supported in a GGUF file",
        note=f"the {len(_ARCHITECTURES)} supported are {', '.join(_ARCHITECTURES)}",
        hint="pass the model's safetensors checkpoint; `--quantization` can quantize it at load",
        kind="unknown-architecture",
    )


def read_config(gguf: Gguf) -> dict[str, Any]:
    architecture = read_architecture(gguf)
    own = _Section(gguf, architecture)
    if "token_embd.weight" not in gguf.tensors:
        raise damaged(gguf.name, f"none of its {len(gguf.tensors)} tensors is the embedding, `token_embd.weight`")
    hidden, heads = own.get("embedding_length", COUNT), own.get("attention.head_count", COUNT)
    head_dim = own.get("attention.key_length", COUNT, hidden // heads)
    own.require("attention.value_length", head_dim)
    own.require("rope.dimension_count", head_dim)
    own.require("attention.causal", True)
    if (pooling := own.get("pooling_type", Integer(), 0)) not in (0, _LAST_TOKEN):
        raise _unsupported(f"{quote(architecture)} with pooling other than by the last token")
    types = {FORMATS[tensor.type].name for _, tensor in gguf.tensors.values() if tensor.type in FORMATS}
    config = {
        "architectures": [_ARCHITECTURES[architecture] + ("Model" if pooling else "ForCausalLM")],
        # Quantized blocks have float16 scales, so whatever of them is dequantized is within its range.
        "dtype": "bfloat16" if "BF16" in types else "float32" if types == {"F32"} else "float16",
        "vocab_size": gguf.tensors["token_embd.weight"][1].shape[0],
        "hidden_size": hidden,
        "intermediate_size": own.get("feed_forward_length", COUNT, None),
        "num_hidden_layers": own.get("block_count", COUNT),
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", COUNT, heads),
        "head_dim": head_dim,
        "max_position_embeddings": own.get("context_length", COUNT),
        "rms_norm_eps": own.get("attention.layer_norm_rms_epsilon", POSITIVE),
        "rope_theta": own.get("rope.freq_base", POSITIVE, 10000.0),
        "rope_parameters": _read_rope(gguf, own, head_dim // 2),
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        "attention_bias": "blk.0.attn_output.bias" in gguf.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in gguf.tensors,
        **_read_experts(own, architecture),
    }
    if own.unread:
        logger.warning(
            "these settings in %s are unknown, and are not applied: %s", gguf.name, quote(sorted(own.unread))
        )
    return config


def _read_experts(own: _Section, architecture: str) -> dict[str, Any]:
    if architecture != "qwen3moe":
        if own.get("expert_count", Integer(), 0):
            raise _unsupported(f"{quote(architecture)} with experts")
        own.require("expert_used_count", 0)
        return {}
    return {
        "num_experts": own.get("expert_count", COUNT),
        "num_experts_per_tok": own.get("expert_used_count", COUNT),
        "moe_intermediate_size": own.get("expert_feed_forward_length", COUNT),
        "norm_topk_prob": True,
    }


def _read_rope(gguf: Gguf, own: _Section, pairs: int) -> dict[str, Any]:
    factor = own.get("rope.scaling.factor", Number(0), 0) or own.get("rope.scale_linear", Number(0), 0) or 1
    kind = own.get("rope.scaling.type", OneOf("none", "linear", "yarn"), "linear")
    own.require("rope.scaling.attn_factor", 1)
    rope: dict[str, Any] = {} if kind == "none" or factor == 1 else {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        own.require("rope.scaling.yarn_ext_factor", 1)
        rope |= {key: own.get(f"rope.scaling.{name}", reader, None) for key, (name, reader) in _YARN.items()}
    if ROPE_DIVISORS in gguf.tensors:  # how Llama 3 is stretched: the settings that led to these are not kept
        part, tensor = gguf.tensors[ROPE_DIVISORS]
        is_plain = tensor.type in FORMATS and FORMATS[tensor.type].name == "F32" and pairs <= 4096
        data = gguf.headers[part].file.read(tensor.offset, 4 * pairs) if is_plain else b""
        if tensor.shape != (pairs,) or len(data) != 4 * pairs:
            raise damaged(gguf.name, f"`{ROPE_DIVISORS}` is not {pairs} numbers of 32 bits")
        rope["frequency_divisors"] = list(struct.unpack(f"<{pairs}f", data))
    return rope


def read_generation_config(gguf: Gguf) -> dict[str, Any]:
    found = {key: gguf.get(f"general.sampling.{name}", Number(), None) for name, key in _SAMPLING.items()}
    sampling = {key: round(value, 6) for key, value in found.items() if value is not None}  # they are float32
    if "top_k" in sampling:
        sampling["top_k"] = int(sampling["top_k"])
    return sampling | {"eos_token_id": find_end_tokens(gguf)}
