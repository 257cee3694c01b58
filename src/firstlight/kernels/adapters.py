"""What a rung provides for LoRA adapters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NO_ADAPTER = -1  # in place of a slot


class LowRank(NamedTuple):
    """Adds scale * up @ down to a matrix. Its tensors are the host's."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class BankShape(NamedTuple):
    inputs: int
    widths: Sequence[int]  # the outputs of each of the projections that are fused
    num_slots: int
    max_rank: int
    dtype: torch.dtype


class AdapterBank(ABC):
    """What several adapters add to one fused projection. Its memory never moves, so a recorded step sees each write."""

    @abstractmethod
    def write(self, slot: int, parts: Sequence[LowRank | None]) -> None:
        """Replaces all that the slot holds. None is for a projection that the adapter leaves alone."""

    @abstractmethod
    def add(self, x: Tensor, slots: Tensor, out: Tensor) -> None:
        """Adds to each row of `out` the product of x's with its own adapter. `slots` is [rows], int32."""
