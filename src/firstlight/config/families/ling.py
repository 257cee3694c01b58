"""Ling-2.6: lightning attention, latent attention in every few layers, and experts chosen by group."""

from msgspec import structs

from firstlight.config.families import parts
from firstlight.config.families.family import Family
from firstlight.config.model_config import COUNT, EVEN, ModelConfig
from firstlight.config.rope import read_rope
from firstlight.config.spec import LayerSpec, LightningSpec, ModelSpec, MoeSpec, Names
from firstlight.exceptions import ModelError
from firstlight.readers import Integer

# The decay rates are not in the checkpoint. Layer N of L scales them by 1 - (N - offset) / (L - 1) + 1e-5, where vLLM
# and SGLang have an offset of 0 and the vendor's modelling file has 1.
DECAY_LAYER_OFFSET = 0
_NAMES = Names(
    embedding="model.word_embeddings",
    attention="attention",
    recurrent="attention",
    latent_output="dense",
    router_bias="expert_bias",
)


def _lightning(config: ModelConfig, index: int, num_layers: int) -> LightningSpec:
    heads, head_dim = config.get("num_attention_heads", COUNT), config.get("head_dim", COUNT)
    config.require(num_kv_heads_for_linear_attn=heads, use_qk_norm=True, linear_rope=True)
    config.require(linear_silu=False, use_linear_silu=False)
    groups = config.get("group_norm_size", COUNT)
    if heads.bit_count() != 1 or heads % groups:
        raise ModelError(
            f"{config.origin} has {heads} `num_attention_heads`, and `group_norm_size` is {groups}",
            note="the heads must be a power of two, and the groups must divide them",
        )
    decay_scale = 1 - (index - DECAY_LAYER_OFFSET) / max(num_layers - 1, 1) + 1e-5
    return LightningSpec(heads, head_dim, groups, read_rope(config, head_dim, partial=True), decay_scale)


def _moe(config: ModelConfig) -> MoeSpec:
    config.require(score_function="sigmoid", moe_router_enable_expert_bias=True)
    router = parts.read_grouped_router(config, config.get("num_experts", COUNT))
    width = config.get("moe_intermediate_size", COUNT)
    shared_width = config.get("moe_shared_expert_intermediate_size", COUNT, width)
    return MoeSpec(router, width, shared_width * config.get("num_shared_experts", Integer()))


def _read(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=32768, rope_theta=600000.0, partial_rotary_factor=0.5)
    config.require(use_bias=False, use_qkv_bias=False, norm_head=False)
    count, interval = parts.count_layers(config), config.get("layer_group_size", COUNT)
    # `partial_rotary_factor` is for the lightning layers: the latent ones turn all of `qk_rope_head_dim`.
    rope_dim = config.get("qk_rope_head_dim", EVEN)
    rope = structs.replace(read_rope(config, config.get("head_dim", COUNT), partial=True), dims=rope_dim)
    latent, moe = parts.read_latent_attention(config, rope), _moe(config)
    num_dense = config.get("first_k_dense_replace", Integer())

    def layer(index: int) -> LayerSpec:
        mixer = _lightning(config, index, count) if (index + 1) % interval else latent
        return LayerSpec(mixer, parts.read_mlp(config) if index < num_dense else moe)

    num_draft_layers = config.get("num_nextn_predict_layers", Integer(), 0)
    return parts.read_model(config, map(layer, range(count)), names=_NAMES, num_draft_layers=num_draft_layers)


FAMILIES = {"BailingMoeV2_5ForCausalLM": Family(_read, parts.without_draft_layers)}
