"""Llama, and the families that differ from it only in their spec: Mistral, Qwen2 and Qwen3."""

from typing import Any

from firstlight.config.families import parts
from firstlight.config.families.family import Family
from firstlight.config.model_config import COUNT, ModelConfig
from firstlight.config.rope import LAYER_TYPES
from firstlight.config.spec import LayerSpec, ModelSpec
from firstlight.exceptions import ModelError
from firstlight.readers import Boolean, Integer


def _decoder(config: ModelConfig, windows: list[int | None], *, mlp_bias: bool = False, **traits: Any) -> ModelSpec:
    mlp = parts.read_mlp(config, bias=mlp_bias)
    layers = (LayerSpec(parts.read_attention(config, window, **traits), mlp) for window in windows)
    return parts.read_model(config, layers)


def _windows(config: ModelConfig, *, enabled: bool, first_sliding: int) -> list[int | None]:
    window = config.with_defaults(sliding_window=4096).get("sliding_window", COUNT, None) if enabled else None
    types = parts.read_layer_types(config, *LAYER_TYPES)
    if types is None:
        return [window if layer >= first_sliding else None for layer in range(parts.count_layers(config))]
    if window is None and "sliding_attention" in types:
        raise ModelError(f"{config.origin} has sliding layers in `layer_types`, but no sliding window in use")
    return [window if kind == "sliding_attention" else None for kind in types]


def _qwen_windows(config: ModelConfig) -> list[int | None]:
    return _windows(
        config,
        enabled=config.get("use_sliding_window", Boolean(), False),
        first_sliding=config.get("max_window_layers", Integer(), 28),
    )


def read_llama(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=2048)
    biases = parts.read_attention_biases(config) | {"mlp_bias": config.get("mlp_bias", Boolean(), False)}
    return _decoder(config, [None] * parts.count_layers(config), **biases)


def read_mistral(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=131072, num_key_value_heads=8)
    return _decoder(config, _windows(config, enabled=True, first_sliding=0))


def read_qwen2(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=32768, num_key_value_heads=32)
    return _decoder(config, _qwen_windows(config), qkv_bias=True)


def read_qwen3(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=32768, num_key_value_heads=32, head_dim=128)
    return _decoder(config, _qwen_windows(config), qk_norm=True, **parts.read_attention_biases(config))


FAMILIES = {
    "LlamaForCausalLM": Family(read_llama),
    "MistralForCausalLM": Family(read_mistral),
    "Qwen2ForCausalLM": Family(read_qwen2),
    "Qwen3ForCausalLM": Family(read_qwen3),
}
