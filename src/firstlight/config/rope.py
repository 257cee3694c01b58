"""One description of the rotary embedding, from any of the ways that configs spell it."""

import math

from msgspec import Struct

from firstlight.config.model_config import COUNT, POSITIVE, ModelConfig
from firstlight.exceptions import ModelError
from firstlight.readers import Boolean, JsonObject, ListOf, Number, OneOf

LAYER_TYPES = ("full_attention", "sliding_attention")
_FACTOR, _MSCALE = Number(1e-3, 1e6), Number(0, 1e3)  # far wider than any model's, and what follows stays finite


class RopeSpec(Struct, frozen=True):
    dims: int  # how many of a head's values turn
    theta: float
    kind: str = "default"
    factor: float = 1.0
    original_length: int = 0
    # llama3 and yarn blend by the turns that a pair of dimensions makes over the original length:
    # under `slow_turns` it is stretched by `factor`, and over `fast_turns` it is left alone.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    whole_pairs: bool = True  # yarn: round the ends of the blend outwards
    scale: float = 1.0  # multiplies cosines and sines
    latent_score_scale: float = 1.0  # yarn: latent attention, and no other kind, multiplies its scores by this
    axes: tuple[int, ...] = ()  # for each pair: the axis of a token's three positions that turns it. Empty: it has one
    divisors: tuple[float, ...] = ()  # for each pair: what its frequency is divided by, as a GGUF file may say


def read_rope(
    config: ModelConfig, head_dim: int, layer_type: str = LAYER_TYPES[0], *, partial: bool = False
) -> RopeSpec:
    """`partial` says whether the family honours `partial_rotary_factor`."""
    max_positions = config.get("max_position_embeddings", COUNT)
    # Innermost wins: the old `rope_scaling`, then `rope_parameters`, then the top level.
    values = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for key in ("rope_parameters", "rope_scaling"):
        block = config.get(key, JsonObject(), {})
        if any(name in block for name in LAYER_TYPES):
            block = ModelConfig(block, f"`{key}` of config.json").get(layer_type, JsonObject())
        values |= {name: value for name, value in block.items() if value is not None}
        if kind := block.get("rope_type") or block.get("type"):
            values["rope_type"] = kind
    rope = ModelConfig(values, "the rope settings of config.json")
    share = rope.get("partial_rotary_factor", Number(0, 1, above=True) if partial else Number(1, 1), 1)
    dims = int(head_dim * share)
    if dims % 2 or not dims:
        raise ModelError(f"{rope.origin} turn {dims} of a head's {head_dim} values, which is not a number of pairs")
    theta = rope.get("rope_theta", Number(1, above=True), 10000.0)
    if "rope_type" not in values and rope.get("factor", _FACTOR, 1) != 1:
        raise ModelError(f"{rope.origin} have a `factor`, but no `rope_type` to say how it applies")
    kind = rope.get("rope_type", OneOf("default", "linear", "llama3", "yarn"), "default")
    divisors = tuple(rope.get("frequency_divisors", ListOf(POSITIVE), ()))
    if divisors and (kind != "default" or len(divisors) != dims // 2):
        raise ModelError(f"{rope.origin} have `frequency_divisors`, which need to be {dims // 2} and the only scaling")
    if kind == "default":
        return RopeSpec(dims, theta, divisors=divisors)
    if kind == "linear":
        return RopeSpec(dims, theta, kind, rope.get("factor", _FACTOR))

    key = "original_max_position_embeddings"
    original = config.get(key, COUNT, rope.get(key, COUNT, max_positions))
    if kind == "llama3":
        slow = rope.get("low_freq_factor", POSITIVE)
        fast = rope.get("high_freq_factor", Number(slow, above=True))
        return RopeSpec(dims, theta, kind, rope.get("factor", _FACTOR), original, slow, fast)
    factor = rope.get("factor", _FACTOR, max_positions / original)
    growth = 0.1 * math.log(max(factor, 1))
    mscale, all_dims = rope.get("mscale", _MSCALE, 0), rope.get("mscale_all_dim", _MSCALE, 0)
    scale = (1 + mscale * growth) / (1 + all_dims * growth) if mscale and all_dims else 1 + growth
    return RopeSpec(
        dims,
        theta,
        kind,
        factor,
        original,
        slow_turns=rope.get("beta_slow", Number(0), 0) or 1.0,
        fast_turns=rope.get("beta_fast", Number(0), 0) or 32.0,
        whole_pairs=rope.get("truncate", Boolean(), True),
        scale=rope.get("attention_factor", POSITIVE, scale),
        latent_score_scale=(1 + all_dims * growth) ** 2,
    )
