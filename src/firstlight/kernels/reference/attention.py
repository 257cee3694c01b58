"""Attention over the paged cache, whose blocks hold token after token."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from firstlight import progress
from firstlight.config.spec import KV_SCALE_BYTES, KvSpec, LatentAttentionSpec
from firstlight.kernels.interface import HeadNorms, KvCache, LatentMaps, Matrix, Norm
from firstlight.kernels.reference.matrices import linear
from firstlight.kernels.reference.rows import norm_and_rotate, rms_norm, rotate, sequences

_SCORES_PER_PIECE = 2**23
_LEAST_MAGNITUDE = 2**-40


def attention(
    qkv: Tensor,
    rotation: Tensor | None,
    cache: KvCache,
    norms: HeadNorms | None,
    scale: float | None = None,
    gated: bool = False,
) -> Tensor:
    assert isinstance(cache.spec, KvSpec)
    kv_heads, dim = cache.spec.heads, cache.spec.head_dim
    q, k, v = qkv.unflatten(1, (-1, dim)).tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    q, gate = (q[:, ::2], q[:, 1::2]) if gated else (q, None)
    q, k = norm_and_rotate(q, k, norms, rotation)

    slots = cache.data.unflatten(1, (cache.block_size, 2, kv_heads, -1))
    keys, values = (_Slots.of(half, dim, cache.is_scaled) for half in slots.unbind(2))
    keys.store(cache, k)
    values.store(cache, v)
    out = _attend(q * (dim**-0.5 if scale is None else scale), cache, keys, values)
    return (out if gate is None else out * gate.sigmoid()).flatten(1)


def latent_attention(
    spec: LatentAttentionSpec, q: Tensor, kv: Tensor, rotation: Tensor, cache: KvCache, norm: Norm, maps: LatentMaps
) -> Tensor:
    def turn(x: Tensor) -> Tensor:  # a dot product does not mind that both its sides are reordered
        return rotate(torch.cat([x[..., ::2], x[..., 1::2]], dim=-1), rotation)

    def by_head(x: Tensor, matrices: tuple[Matrix, ...]) -> Tensor:
        return torch.stack([linear(x[:, head], matrix) for head, matrix in enumerate(matrices)], dim=1)

    q_nope, q_rope = q.unflatten(1, (spec.heads, -1)).split([spec.nope_dim, spec.rope.dims], dim=2)
    latent, k_rope = kv[:, None].split([spec.kv_rank, spec.rope.dims], dim=2)
    slots = cache.data.unflatten(1, (cache.block_size, 1, -1))
    keys, values = (_Slots.of(slots, dim) for dim in (spec.kv_rank + spec.rope.dims, spec.kv_rank))
    keys.store(cache, torch.cat([rms_norm(latent, None, *norm), turn(k_rope)], dim=2))
    queries = torch.cat([by_head(q_nope, maps.absorb), turn(q_rope)], dim=2)
    return by_head(_attend(queries * spec.scale, cache, keys, values), maps.expand).flatten(1)


class _Slots(NamedTuple):
    data: Tensor  # [blocks, block_size, kv_heads, dim]
    scales: Tensor | None  # [blocks, block_size, kv_heads, 1], if those are codes

    @classmethod
    def of(cls, padded: Tensor, dim: int, is_scaled: bool = False) -> "_Slots":
        return cls(padded[..., :dim], padded[..., -KV_SCALE_BYTES:].view(torch.float32) if is_scaled else None)

    def store(self, cache: KvCache, x: Tensor) -> None:
        size = cache.block_size
        where = cache.block_table[cache.table_starts + cache.positions // size], cache.positions % size
        if self.scales is not None:
            self.scales[where] = scales = x.abs().amax(-1, keepdim=True).clamp(min=_LEAST_MAGNITUDE) / 127
            x = (x * scales.reciprocal()).round()
        self.data[where] = x.to(self.data.dtype)

    def read(self, blocks: Tensor, slots: Tensor) -> Tensor:
        x = self.data[blocks, slots].float()
        return x if self.scales is None else x * self.scales[blocks, slots]


def _attend(q: Tensor, cache: KvCache, keys: _Slots, values: _Slots) -> Tensor:
    """q is [rows, heads, dim], already scaled."""
    pieces = []
    for rows in sequences(cache.table_starts):
        table = cache.block_table[int(cache.table_starts[rows.start]) :]
        height = max(1, _SCORES_PER_PIECE // (q.shape[1] * (int(cache.positions[rows.stop - 1]) + 1)))
        for queries, positions in zip(q[rows].split(height), cache.positions[rows].split(height), strict=True):
            progress.tick()
            end = int(positions[-1]) + 1
            window = cache.spec.window or end
            seen = torch.arange(max(0, int(positions[0]) - window + 1), end, device=q.device)
            k, v = (slots.read(table[seen // cache.block_size], seen % cache.block_size) for slots in (keys, values))
            scores = torch.einsum("rhgd,thd->hgrt", queries.unflatten(1, (k.shape[1], -1)), k)
            distance = positions[:, None] - seen
            scores.masked_fill_((distance < 0) | (distance >= window), -math.inf)
            pieces.append(torch.einsum("hgrt,thd->rhgd", scores.softmax(-1), v).flatten(1, 2))
    return torch.cat(pieces)
