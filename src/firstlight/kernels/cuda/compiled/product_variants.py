"""The compiled forms of the programs for matrices, norms and experts. All sizes but the tiles' are run-time values."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import torch

from firstlight.config.engine_config import EngineConfig
from firstlight.config.spec import MoeSpec
from firstlight.kernels.cuda.compiled.signatures import POINTERS, declare, tile_for
from firstlight.kernels.cuda.launching import Card, Variant
from firstlight.kernels.cuda.operators.matrices import FIELDS, scale_type
from firstlight.kernels.cuda.operators.products import precision_of

BLOCK = 1024  # the columns that a program of `FINISH` or `COMBINE` takes


class Operands(NamedTuple):
    kind: str  # of the codes, or "plain"
    inputs: torch.dtype
    scales: torch.dtype = torch.float16


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


# By arithmetic, not by measurement. The short tile is bound by memory: it is small, so that several share a
# multiprocessor and hide each other's loads. The taller ones decode a weight once for more rows.
_SHORT, _TALL, _TALLEST = Tile(16, 64, 4, 4), Tile(64, 128, 8, 3), Tile(128, 128, 8, 3)
_ROOMY_BYTES = 160 * 2**10  # three stages of the tallest tile take 120 KiB


def tiles(operands: Operands, card: Card, *, routed: bool) -> tuple[Tile, ...]:
    """Shortest first. Float32 uses no tensor cores, so its tiles must fit in registers."""
    if operands.inputs == torch.float32:
        return (_SHORT,)
    # From sm_100 on, Triton 3.6 gives the tallest tile of int4 544 columns of tensor memory, and a card has 512.
    has_room = card.shared_bytes >= _ROOMY_BYTES and card.capability < 100
    return (_SHORT, _TALL, _TALLEST) if has_room and not routed else (_SHORT, _TALL)


RMS_NORM = declare(
    "rows:rms_norm",
    "x:*fp32 x_stride residual:*fp32 residual_stride adds weight:*fp32 out:*fp32 width eps:fp32",
    warps=8,
    BLOCK=4096,
)
FINISH = declare(
    "rows:finish",
    "y:*fp32 y_stride up:*fp32 up_stride gated splits split_stride:i64 units:*fp32 in_units bias:*fp32 biased "
    "out:*fp32 out_stride width",
    BLOCK=BLOCK,
)
SORT_PAIRS = declare("experts:sort_pairs", "ids:*i32 pairs experts sorted_pairs:*i32 tiles:*i32 height", BLOCK=1024)
COMBINE = declare(
    "experts:combine",
    "y:*fp32 ids:*i32 weights:*fp32 top_k experts shared:*fp32 shared_stride has_shared gate:*fp32 gate_stride "
    "has_gate out:*fp32 width",
    BLOCK=BLOCK,
)


@cache
def route(experts: int) -> Variant:
    return declare(
        "experts:route",
        "logits:*fp32 stride bias:*fp32 biased ids:*i32 weights:*fp32 experts top_k groups top_groups renormalize "
        "scale:fp32",
        warps=1,
        EXPERTS=tile_for(experts, 256),
    )


@cache
def narrow(dtype: torch.dtype, gated: bool) -> Variant:
    """The gated form takes the hidden values of experts: many rows, and short ones."""
    return declare(
        "rows:narrow",
        "x:*fp32 x_stride splits split_stride:i64 inputs pairs_per_row ids:*i32 places:*i32 experts order:*i32 ordered "
        f"out:{_pointer(dtype)} units:*fp32 columns",
        warps=4 if gated else 8,
        GATED=gated,
        BLOCK=512 if gated else 4096,
    )


@cache
def multiply(operands: Operands, tile: Tile, routed: bool) -> Variant:
    rows = "pairs_per_row tiles:*i32 sorted_pairs:*i32 places:*i32" if routed else "rows"
    inputs = _pointer(operands.inputs)
    return declare(
        "products:multiply_pairs" if routed else "products:multiply",
        f"x:{inputs}! x_units:*fp32 {rows} out:*fp32 out_stride split_stride:i64 "
        f"data:{inputs if operands.kind == 'plain' else '*i16'}! scales:{_pointer(operands.scales)} zeros:*u8 "
        "units:*fp32 outputs words! groups chunks_per_group zero_points",
        warps=tile.warps,
        stages=tile.stages,
        KIND=operands.kind,
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
    )


def _pointer(dtype: torch.dtype) -> str:
    return POINTERS[str(dtype).removeprefix("torch.")]


def variants_for(config: EngineConfig, card: Card) -> Iterator[Variant]:
    precision = precision_of(config.dtype)
    forms = [Operands("plain", getattr(torch, config.dtype))]
    for layout in config.weights.layouts:
        forms.append(Operands(layout.kind, precision, scale_type(getattr(torch, layout.scale_dtype), precision)))
    routers = {layer.mlp.router.num_experts for layer in config.own_spec.layers if isinstance(layer.mlp, MoeSpec)}
    has_experts = bool(routers) or config.spec.is_hosted  # whose spec does not tell
    return _variants(forms, routers, has_experts, card)


def common_variants(card: Card) -> Iterator[Variant]:
    """Those of every 16-bit model with up to 512 experts."""
    plain = [Operands("plain", dtype) for dtype in (torch.bfloat16, torch.float16)]
    return _variants([*plain, *(Operands(kind, torch.float16) for kind in FIELDS)], {256, 512}, True, card)


def _variants(forms: Iterable[Operands], routers: set[int], has_experts: bool, card: Card) -> Iterator[Variant]:
    variants = [RMS_NORM, FINISH, *map(route, sorted(routers))]
    if has_experts:
        variants += SORT_PAIRS, COMBINE
    for operands in forms:
        if operands.kind != "plain":
            variants += (multiply(operands, tile, False) for tile in tiles(operands, card, routed=False))
        if operands.kind != "plain" or operands.inputs == torch.float16 or has_experts:
            variants.append(narrow(operands.inputs, False))
        if has_experts:
            variants += (multiply(operands, tile, True) for tile in tiles(operands, card, routed=True))
            variants.append(narrow(operands.inputs, True))
    return iter(dict.fromkeys(variants))
