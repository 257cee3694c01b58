"""GLM-4.5: attention that turns half of each head, with DeepSeek-V3's experts."""

from firstlight.config.families import deepseek_v3, parts
from firstlight.config.families.family import Family
from firstlight.config.model_config import ModelConfig
from firstlight.config.spec import LayerSpec, ModelSpec
from firstlight.readers import Boolean, Integer


def _read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=131072, num_key_value_heads=8, partial_rotary_factor=0.5, rms_norm_eps=1e-5
    )
    bias, qk_norm = config.get("attention_bias", Boolean(), False), config.get("use_qk_norm", Boolean(), False)
    attention = parts.read_attention(config, partial_rope=True, qkv_bias=bias, qk_norm=qk_norm)
    layers = (LayerSpec(attention, mlp) for mlp in deepseek_v3.read_mlps(config))
    return parts.read_model(config, layers, num_draft_layers=config.get("num_nextn_predict_layers", Integer(), 1))


FAMILIES = {"Glm4MoeForCausalLM": Family(_read, parts.without_draft_layers)}
