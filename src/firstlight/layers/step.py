"""What layers are given at each step."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from firstlight.kernels.interface import KvCache, Sequences, StateCache

Cache = KvCache | StateCache
# Encodes a medium in small pieces, yielding the multiplies that each took, so that other work can come between them.
# It returns [medium.num_tokens, hidden_size] or, for an encoder that is attended to, whatever the model needs then.
Encoding = Generator[int, None, Any]


@dataclass(frozen=True)
class Step:
    """One flat batch: the rows of all sequences, end to end."""

    positions: Tensor
    caches: Mapping[int, Cache]  # by layer, of the kind that its spec asks for
    rope_positions: Tensor | None = None  # [3, rows], int32: time, row and column. Only where a rope has `axes`
    # For an encoder that is attended to: each sequence's rows, and its encoding. The list is refilled before each step,
    # so a recorded model reads it in a call-out. A sequence without one, such as the warm-up's, is not listed.
    encodings: list[tuple[slice, Any]] = field(default_factory=list)
    sequences: Sequences | None = None  # for layers that have no cache; None while a CPU's rung records them
