"""The paged cache as operators see it, and attention over tokens that are gathered from it.

A block holds token after token. A token is each KV head's key and then each one's value, or a latent and then its
rotated key. Each of those is padded with zeros to a multiple of 16, which fused attention needs.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from firstlight import progress
from firstlight.config.spec import KvSpec, padded
from firstlight.kernels.cuda.operators.batches import Batch, Piece, batches, sequences_of
from firstlight.kernels.interface import KvCache
from firstlight.kernels.reference.encoders import PREBUILT_ATTENTION

GATHERED_VALUES = 2**26  # taken out of the cache at a time
SCORES = 2**24  # the entries of a mask, or of scores that are written out
_SPANS = 4  # a span is this much shorter than what can be gathered: it is also widened to float32


def pad(x: Tensor) -> Tensor:
    return functional.pad(x, (0, -x.shape[-1] % 16)) if x.shape[-1] % 16 else x


def slots_of(cache: KvCache) -> Tensor:
    """[blocks, block_size, values]."""
    return torch.unflatten(cache.data, 1, (cache.block_size, -1))


def store(cache: KvCache, tokens: Tensor) -> None:
    blocks = cache.block_table[cache.table_starts + cache.positions // cache.block_size]
    slots_of(cache)[blocks, cache.positions % cache.block_size] = tokens.to(cache.data.dtype)


def attend_gathered(q: Tensor, cache: KvCache, scale: float) -> Tensor:
    """q and the result are [rows, heads, width], in the cache's type. A latent's value is the whole of its key."""
    rows, heads, width = q.shape
    kv_heads = cache.spec.heads if isinstance(cache.spec, KvSpec) else 1
    group, most_seen = heads // kv_heads, max(16, GATHERED_VALUES // cache.spec.values_per_token)

    def capacity(height: int, seen: int) -> int:
        return min(most_seen // seen, SCORES // (group * height * seen))

    out = q.new_empty(rows + 1, kv_heads, group, width)
    for batch in batches(_pieces(cache, heads, group, most_seen), capacity, q.device):
        progress.tick()
        # A group's heads become rows, so that their keys are read once.
        queries = q[batch.rows].unflatten(2, (kv_heads, group)).transpose(1, 2).flatten(2, 3)
        if batch.seen <= most_seen:
            mixed = _attend_at_once(queries, cache, batch, scale)
        else:
            mixed = _attend_in_spans(queries, cache, batch, most_seen // _SPANS, scale)
        out[batch.targets] = mixed.unflatten(2, (-1, group)).transpose(1, 2).to(out.dtype)
    return out[:rows].flatten(1, 2)


def _pieces(cache: KvCache, heads: int, group: int, most_seen: int) -> Iterator[Piece]:
    sequences, row = sequences_of(cache), 0
    assert sequences.contexts is not None, "gathered attention fits no graph"
    for length, context in zip(sequences.lengths, sequences.contexts, strict=True):
        window = cache.spec.window or context
        seen = padded(min(context, window + length - 1))
        tallest = max(1, SCORES // (group * seen if seen <= most_seen else heads * (most_seen // _SPANS)))
        for first in range(0, length, tallest):
            height = min(tallest, length - first)
            yield Piece(height, padded(min(context - length + first + height, window + height - 1)), row + first)
        row += length


def _gather(queries: Tensor, cache: KvCache, rows: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values, [pieces, kv_heads, tokens, width], counted from the first that a piece sees, and their mask.

    A piece's last token stands in for those after it, whose memory may hold anything.
    """
    kv_heads, group = queries.shape[1], queries.shape[2] // rows.shape[1]
    positions, window = cache.positions[rows][:, :, None], cache.spec.window
    tokens = torch.arange(start, stop, device=rows.device).expand(len(rows), -1)
    if window:
        tokens = tokens + (positions[:, 0] - window + 1).clamp(min=0)
    visible = tokens[:, None] <= positions
    if window:
        visible &= tokens[:, None] > positions - window
    tokens = tokens.minimum(positions[:, -1])
    blocks = cache.block_table[cache.table_starts[rows[:, :1]] + tokens // cache.block_size]
    found = slots_of(cache)[blocks, tokens % cache.block_size]
    found = found.unflatten(2, (1 + isinstance(cache.spec, KvSpec), kv_heads, -1)).permute(2, 0, 3, 1, 4)
    return found[0], found[-1], visible[:, None, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)


def _attend_at_once(queries: Tensor, cache: KvCache, batch: Batch, scale: float) -> Tensor:
    keys, values, visible = _gather(queries, cache, batch.rows, 0, batch.seen)
    with sdpa_kernel(PREBUILT_ATTENTION):
        return functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)


def _attend_in_spans(queries: Tensor, cache: KvCache, batch: Batch, span: int, scale: float) -> Tensor:
    """For a context too long to gather at once. Fused attention does not tell its weights' sum, which joining needs."""
    queries = queries.float() * scale
    top = torch.full_like(queries[..., :1], -1e30)  # finite, for a row that sees nothing of a span
    total, out = torch.zeros_like(top), torch.zeros_like(queries)
    for start in range(0, batch.seen, span):
        progress.tick()
        keys, values, visible = _gather(queries, cache, batch.rows, start, min(start + span, batch.seen))
        scores = (queries @ keys.float().mT).masked_fill_(~visible, -math.inf)
        new_top = top.maximum(scores.amax(-1, keepdim=True))
        weights, shrink = scores.sub_(new_top).exp_(), (top - new_top).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        out, top = out * shrink + weights @ values.float(), new_top
    return out / total
