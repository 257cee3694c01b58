"""Readers for the parts that several families spell alike in config.json."""

from collections.abc import Iterable
from typing import Any

from msgspec import structs

from firstlight.config.model_config import COUNT, POSITIVE, ModelConfig
from firstlight.config.rope import LAYER_TYPES, RopeSpec, read_rope
from firstlight.config.spec import AttentionSpec, LatentAttentionSpec, LayerSpec, MlpSpec, ModelSpec, RouterSpec
from firstlight.exceptions import ModelError
from firstlight.readers import Boolean, Integer, ListOf, OneOf


def read_model(config: ModelConfig, layers: Iterable[LayerSpec], **traits: Any) -> ModelSpec:
    """`traits` are further fields of the spec."""
    config.get("hidden_act", OneOf("silu", swish="silu"), "silu")
    trained = config.get("max_position_embeddings", COUNT)
    spec = ModelSpec(
        vocab_size=config.get("vocab_size", COUNT),
        hidden_size=config.get("hidden_size", COUNT),
        layers=tuple(layers),
        max_positions=trained,
        rms_norm_eps=config.get("rms_norm_eps", POSITIVE, 1e-6),
        tied_embeddings=config.get("tie_word_embeddings", Boolean(), False),
        **traits,
    )
    context = min((_context(rope, trained) for rope in spec.ropes), default=trained)
    return structs.replace(spec, max_positions=min(max(context, 1), COUNT.high))


def _context(rope: RopeSpec, trained: int) -> int:
    if rope.kind == "linear":
        return int(trained * rope.factor)
    if rope.kind == "yarn":  # users add YaRN to a config in order to go past `max_position_embeddings`
        return max(trained, int(rope.original_length * rope.factor))
    return trained


def count_layers(config: ModelConfig) -> int:
    count: int = config.get("num_hidden_layers", Integer(1, 4096))
    return count


def read_layer_types(config: ModelConfig, *kinds: str) -> list[str] | None:
    count = count_layers(config)
    types: list[str] | None = config.get("layer_types", ListOf(OneOf(*kinds)), None)
    if types is not None and len(types) < count:
        raise ModelError(f"{config.origin} has {count} layers, but {len(types)} `layer_types`")
    return types and types[:count]


def read_attention(
    config: ModelConfig, window: int | None = None, *, partial_rope: bool = False, **traits: Any
) -> AttentionSpec:
    heads = config.get("num_attention_heads", COUNT)
    kv_heads = config.get("num_key_value_heads", COUNT, heads)
    head_dim = config.get("head_dim", COUNT, config.get("hidden_size", COUNT) // heads)
    if heads % kv_heads or head_dim % 2 or not head_dim:
        raise ModelError(
            f"{config.origin} has {heads} heads, {kv_heads} KV heads and a head size of {head_dim}",
            note="the KV heads must divide the heads, and the head size must be even",
        )
    rope = read_rope(config, head_dim, LAYER_TYPES[bool(window)], partial=partial_rope)
    return AttentionSpec(heads, kv_heads, head_dim, rope, window, **traits)


def read_attention_biases(config: ModelConfig) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), config.get("attention_bias", Boolean(), False))


def read_latent_attention(config: ModelConfig, rope: RopeSpec) -> LatentAttentionSpec:
    config.require(attention_bias=False, rope_interleave=True)
    nope_dim = config.get("qk_nope_head_dim", COUNT)
    return LatentAttentionSpec(
        heads=config.get("num_attention_heads", COUNT),
        q_rank=config.get("q_lora_rank", COUNT, None),
        kv_rank=config.get("kv_lora_rank", COUNT),
        nope_dim=nope_dim,
        value_dim=config.get("v_head_dim", COUNT),
        rope=rope,
        scale=(nope_dim + rope.dims) ** -0.5 * rope.latent_score_scale,
    )


def read_mlp(config: ModelConfig, *, bias: bool = False) -> MlpSpec:
    return MlpSpec(config.get("intermediate_size", COUNT), bias)


def read_router(config: ModelConfig, num_experts: int, *, renormalize: bool) -> RouterSpec:
    return RouterSpec(num_experts, config.get("num_experts_per_tok", Integer(1, num_experts)), renormalize)


def read_grouped_router(config: ModelConfig, num_experts: int) -> RouterSpec:
    config.require(scoring_func="sigmoid", topk_method="noaux_tc")
    groups = config.get("n_group", COUNT)
    if num_experts % groups or num_experts < 2 * groups:
        raise ModelError(
            f"{config.origin} has {num_experts} experts, and `n_group` is {groups}",
            note="the groups must be of one size, with two experts or more",
        )
    top_groups = config.get("topk_group", Integer(1, groups))
    top_k = config.get("num_experts_per_tok", Integer(1, num_experts // groups * top_groups))
    renormalize = config.get("norm_topk_prob", Boolean(), True)
    return RouterSpec(
        num_experts, top_k, renormalize, config.get("routed_scaling_factor", POSITIVE), groups, top_groups
    )


def without_draft_layers(name: str, spec: ModelSpec) -> str | None:
    """Some checkpoints number the layers of their multi-token prediction head on from the last real one."""
    index = name.removeprefix("model.layers.").partition(".")[0]
    first = len(spec.layers)
    is_number = index.isdecimal() and len(index) < 10
    return None if is_number and first <= int(index) < first + spec.num_draft_layers else name
