import math

import torch
from torch import Tensor, nn

from firstlight.config.rope import RopeSpec
from firstlight.layers.base import Backend


class Rotary(nn.Module):
    """Computes a step's angles once, for all the layers that share them. There is no table to size."""

    def __init__(self, backend: Backend, rope: RopeSpec) -> None:
        super().__init__()
        self.kernels = backend.kernels
        self.scale = rope.scale
        plain = 1.0 / rope.theta ** (torch.arange(0, rope.dims, 2).float() / rope.dims)
        if rope.divisors:
            plain /= torch.tensor(rope.divisors)
        kept = _share_kept(rope, plain)
        self.frequencies = (plain * kept + plain / rope.factor * (1 - kept)).to(self.kernels.device)
        self.axes = torch.tensor(rope.axes, dtype=torch.int32).to(self.kernels.device) if rope.axes else None

    def forward(self, positions: Tensor, on_axes: Tensor | None = None) -> Tensor:
        """`on_axes` is [3, rows]. Without it, a row has the same position on every axis."""
        if self.axes is None or on_axes is None:
            return self.kernels.rotation(positions, self.frequencies, self.scale)
        return self.kernels.rotation_on_axes(on_axes, self.axes, self.frequencies, self.scale)


def _share_kept(rope: RopeSpec, frequencies: Tensor) -> Tensor:
    """For each pair of dimensions: 1 to keep its frequency, 0 to slow it by the whole factor."""
    if rope.kind == "llama3":
        turns = frequencies * rope.original_length / math.tau
        return ((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)
    if rope.kind == "yarn":
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(rope.original_length / (turns * math.tau), rope.theta)
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    return torch.zeros_like(frequencies)
