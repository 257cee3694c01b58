"""DeepSeek-V3: latent attention, and experts chosen by group after a few dense layers."""

from firstlight.config.families import parts
from firstlight.config.families.family import Family
from firstlight.config.model_config import COUNT, EVEN, ModelConfig
from firstlight.config.rope import read_rope
from firstlight.config.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec
from firstlight.readers import Integer


def read_mlps(config: ModelConfig) -> list[MlpSpec | MoeSpec]:
    """One for each layer."""
    config.require(moe_layer_freq=1)
    router = parts.read_grouped_router(config, config.get("n_routed_experts", COUNT))
    width = config.get("moe_intermediate_size", COUNT)
    moe = MoeSpec(router, width, width * config.get("n_shared_experts", Integer()))
    num_dense = config.get("first_k_dense_replace", Integer())
    return [parts.read_mlp(config) if index < num_dense else moe for index in range(parts.count_layers(config))]


def _read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=4096, q_lora_rank=1536)
    attention = parts.read_latent_attention(config, read_rope(config, config.get("qk_rope_head_dim", EVEN)))
    layers = (LayerSpec(attention, mlp) for mlp in read_mlps(config))
    return parts.read_model(config, layers, num_draft_layers=config.get("num_nextn_predict_layers", Integer(), 1))


FAMILIES = {"DeepseekV3ForCausalLM": Family(_read, parts.without_draft_layers)}
