"""FlashAttention as PyTorch ships it, which reads the cache in place through a block table."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from firstlight.config.spec import KvSpec, padded
from firstlight.kernels.cuda.operators.batches import sequences_of
from firstlight.kernels.cuda.operators.paged import attend_gathered, pad, slots_of, store
from firstlight.kernels.interface import KvCache, Sequences

PAGE = 256  # blocks must be a multiple of this many tokens
_TOLERANCE = 0.05  # values are within 1, and both sides round them to bfloat16; a wrong mask gives about 1

Operator = Callable[..., Tensor]


def find_operator() -> Operator | None:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    operator = cast(Operator, varlen_attn)  # it returns a pair only when asked to
    return operator if "block_table" in inspect.signature(operator).parameters else None


def suits(spec: KvSpec, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and padded(spec.head_dim) <= 256


def attend_in_place(operator: Operator, q: Tensor, cache: KvCache, scale: float, max_context: int) -> Tensor:
    """As `attend_gathered`. `max_context` bounds the contexts that a graph is to serve."""
    assert isinstance(cache.spec, KvSpec)
    sequences, window = sequences_of(cache), cache.spec.window
    longest, tallest = max(sequences.contexts or (max_context,)), max(sequences.lengths)
    assert longest, "a graph is captured only after `prepare`"
    keys, values = slots_of(cache).unflatten(2, (2, cache.spec.heads, -1)).unbind(2)
    last_rows = sequences.starts[1:] - 1
    contexts = cache.positions[last_rows] + 1
    pages = torch.arange(-(-longest // cache.block_size), device=q.device)
    # Entries beyond a sequence's end repeat its last, and blocks that have left the window become 0. Neither is used.
    pages = pages.minimum((contexts[:, None] - 1) // cache.block_size)
    table = cache.block_table[cache.table_starts[last_rows][:, None] + pages].clamp(min=0)
    # A last row sees all of its context. Only without a mask is that context split between thread blocks.
    reach = (window - 1, 0) if window else (-1, 0 if tallest > 1 else -1)
    ends = functional.pad(contexts.cumsum(0, dtype=torch.int32), (1, 0))
    return operator(
        *(q, keys, values, sequences.starts, ends, tallest, longest),
        scale=scale,
        window_size=reach,
        enable_gqa=True,
        seqused_k=contexts,
        block_table=table,
    )


def probe(operator: Operator, head_dim: int, windowed: bool, dtype: torch.dtype, device: torch.device) -> str | None:
    """What is wrong with the operator, if anything, where the cache is strided, shuffled and NaN beyond its ends."""
    spec = KvSpec(2, head_dim, 9 if windowed else None)
    owners = torch.tensor([0] * (PAGE + 44) + [2] * 7, dtype=torch.int32, device=device)
    positions = torch.cat([torch.arange(PAGE + 44), torch.arange(7)]).int().to(device)
    data = torch.full((4, 2, PAGE * spec.values_per_token), math.nan, dtype=dtype, device=device)[:, 1]
    whole = KvCache(spec, data, positions, owners, torch.tensor([3, 1, 2], dtype=torch.int32, device=device))
    noise = torch.rand(len(owners), 8, spec.head_dim, generator=torch.Generator().manual_seed(0))
    q, kv = pad(2 * noise - 1).to(device, dtype).chunk(2, dim=1)
    store(whole, kv.flatten(1))
    scale = 8 * spec.head_dim**-0.5  # so that a few tokens get most of the weight
    for rows in (slice(PAGE + 20, None), slice(PAGE + 43, PAGE + 45)):  # two prompts; one row of each
        sequences = Sequences.find(owners[rows], positions[rows])
        cache = replace(whole, positions=positions[rows], table_starts=owners[rows], sequences=sequences)
        queries = q[rows].contiguous()
        try:
            got = attend_in_place(operator, queries, cache, scale, 0).float().cpu()
        except (RuntimeError, TypeError, ValueError) as error:
            return f"{type(error).__name__}: {error}".splitlines()[0]
        error_size = float((got - attend_gathered(queries, cache, scale).float().cpu()).abs().max())
        if not error_size < _TOLERANCE:
            return f"its result is off by {error_size:.3g}"
    return None
