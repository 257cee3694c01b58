"""Which projections of a model take LoRA adapters. The front and the engine both go by this."""

import re
from typing import NamedTuple

from msgspec import Struct

from firstlight.config.spec import (
    AttentionSpec,
    DeltaNetSpec,
    LatentAttentionSpec,
    LightningSpec,
    MixerSpec,
    MlpSpec,
    ModelSpec,
)
from firstlight.exceptions import OptionError

MAX_RANK = 512  # as in csrc/api.h
_IN_LAYER = re.compile(
    r"(?:model\.)?layers\.(\d{1,9})\.(?:self_attn|linear_attn|attention|mlp|mlp\.shared_experts?)\.(\w+)"
)
_SYNONYMS = {"dense": "o_proj"}


class AdapterLimits(Struct, frozen=True):
    num_slots: int  # adapters in one step
    max_rank: int
    num_kept: int  # adapters that no request uses, and that an engine need not be sent again
    dtype: str


class Shape(NamedTuple):
    outputs: int
    inputs: int


def target_of(module: str) -> str | None:
    """From a module's name in the model to its name in `targets`, which is the same in every family."""
    match = _IN_LAYER.fullmatch(module)
    return match and f"{int(match[1])}.{_SYNONYMS.get(match[2], match[2])}"


def targets(spec: ModelSpec) -> dict[str, Shape]:
    """The projections that an adapter may change, as `layer.name`."""
    hidden = spec.hidden_size
    found: dict[str, Shape] = {}
    for index, layer in enumerate(spec.layers):
        shapes = _of_mixer(layer.mixer, hidden)
        if width := layer.mlp.width if isinstance(layer.mlp, MlpSpec) else layer.mlp.shared_width:
            shapes |= {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
        found |= {f"{index}.{name}": Shape(*shape) for name, shape in shapes.items()}
    return found


def num_slot_values(spec: ModelSpec, rank: int) -> int:
    """Of one adapter that changes every target, with its rank padded to whole vectors."""
    return -(-rank // 16) * 16 * sum(map(sum, targets(spec).values()))


def cannot_adapt(spec: ModelSpec, reason: str) -> OptionError:
    return OptionError(
        f"`--enable-lora` is not supported for {spec.architecture}",
        note=reason,
        hint="merge the adapter into the model with PEFT's `merge_and_unload`, and serve that",
    )


def _of_mixer(spec: MixerSpec, hidden: int) -> dict[str, tuple[int, int]]:
    match spec:
        case AttentionSpec():
            sizes = {"q_proj": spec.q_size, "k_proj": spec.kv_size, "v_proj": spec.kv_size}
            rest = {"o_proj": (hidden, spec.heads * spec.head_dim)}
        case LatentAttentionSpec():  # kv_b_proj is absorbed into attention, where no row has a matrix of its own
            sizes = {"kv_a_proj_with_mqa": spec.kv_rank + spec.rope.dims}
            rest = {"o_proj": (hidden, spec.heads * spec.value_dim)}
            if spec.q_rank is None:
                sizes["q_proj"] = spec.q_size
            else:
                sizes["q_a_proj"], rest["q_b_proj"] = spec.q_rank, (spec.q_size, spec.q_rank)
        case DeltaNetSpec():
            sizes = {"in_proj_qkv": spec.channels, "in_proj_z": spec.value_size}
            sizes |= dict.fromkeys(("in_proj_b", "in_proj_a"), spec.value_heads)
            rest = {"out_proj": (hidden, spec.value_size)}
        case LightningSpec():
            sizes, rest = {"query_key_value": 3 * spec.size, "g_proj": spec.size}, {"o_proj": (hidden, spec.size)}
    return {name: (size, hidden) for name, size in sizes.items()} | rest
