"""Adapters as dense products over all slots, of which each row keeps its own. Nothing waits for a device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from firstlight.kernels.adapters import AdapterBank, BankShape, LowRank


class TorchBank(AdapterBank):
    def __init__(self, shape: BankShape, device: torch.device) -> None:
        self._widths = list(shape.widths)
        slots, rank, parts = shape.num_slots, shape.max_rank, len(shape.widths)
        self._down = torch.zeros(parts, slots, rank, shape.inputs, dtype=shape.dtype, device=device)
        self._up = [torch.zeros(slots, rank, width, dtype=shape.dtype, device=device) for width in shape.widths]
        self._scales = torch.zeros(parts, slots, 1, device=device)
        self._slots = torch.arange(slots, dtype=torch.int32, device=device)[:, None]

    def write(self, slot: int, parts: Sequence[LowRank | None]) -> None:
        for part, down, up, scales in zip(parts, self._down, self._up, self._scales, strict=True):
            down[slot].zero_()
            up[slot].zero_()
            if part is not None:
                down[slot, : len(part.down)].copy_(part.down)
                up[slot, : len(part.down)].copy_(part.up.T).nan_to_num_()  # every row multiplies it, if only by 0
                scales[slot].fill_(part.scale)

    def add(self, x: Tensor, slots: Tensor, out: Tensor) -> None:
        narrow = (x @ self._down.flatten(0, 2).float().T).view(len(x), *self._down.shape[:3]) * self._scales
        narrow = torch.where(slots[:, None, None, None] == self._slots, narrow, 0.0)  # another's may have overflowed
        for columns, part, up in zip(out.split(self._widths, dim=1), narrow.unbind(1), self._up, strict=True):
            columns.add_(part.flatten(1) @ up.flatten(0, 1).float())
