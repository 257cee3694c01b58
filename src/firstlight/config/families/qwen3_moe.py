"""Qwen3 with experts in place of most or all of its MLPs."""

from firstlight.config.families import parts
from firstlight.config.families.family import Family
from firstlight.config.model_config import COUNT, ModelConfig
from firstlight.config.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec
from firstlight.readers import Boolean, Integer, ListOf


def _mlp(config: ModelConfig, index: int) -> MlpSpec | MoeSpec:
    dense_layers = config.get("mlp_only_layers", ListOf(Integer()), [])
    if index in dense_layers or (index + 1) % config.get("decoder_sparse_step", COUNT, 1):
        return parts.read_mlp(config)
    # transformers saves the count under a second name.
    num_experts = config.get("num_local_experts" if "num_experts" not in config.values else "num_experts", COUNT)
    router = parts.read_router(config, num_experts, renormalize=config.get("norm_topk_prob", Boolean(), False))
    return MoeSpec(router, config.get("moe_intermediate_size", COUNT))


def _read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=32768, num_key_value_heads=4, sliding_window=4096)
    window = config.get("sliding_window", COUNT, None) if config.get("use_sliding_window", Boolean(), False) else None
    attention = parts.read_attention(config, window, qk_norm=True, **parts.read_attention_biases(config))
    layers = (LayerSpec(attention, _mlp(config, index)) for index in range(parts.count_layers(config)))
    return parts.read_model(config, layers)


FAMILIES = {"Qwen3MoeForCausalLM": Family(_read)}
