"""The C++ rungs' adapters: ordinary packed matrices, behind a table that each call reads anew."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from firstlight.config.adapters import MAX_RANK
from firstlight.kernels.adapters import AdapterBank, BankShape, LowRank
from firstlight.kernels.cpu import library as c
from firstlight.kernels.cpu.binding import Binding
from firstlight.kernels.interface import Kernels


class NativeBank(AdapterBank):
    """A slot has room for the largest rank. A smaller one is packed tight at its start, and costs only its own size."""

    def __init__(
        self, shape: BankShape, kernels: Kernels, bind: Binding, call: Callable[[ctypes.Structure, int], None]
    ) -> None:
        assert shape.max_rank <= MAX_RANK
        self._shape, self._kernels, self._bind, self._call = shape, kernels, bind, call
        inputs, widths, num_slots, rank, dtype = shape
        self._rooms = [
            [(kernels.new_matrix(rank, inputs, dtype), kernels.new_matrix(width, rank, dtype)) for width in widths]
            for _ in range(num_slots)
        ]
        self._table = (c.LowRank * len(widths) * num_slots)()

    def write(self, slot: int, parts: Sequence[LowRank | None]) -> None:
        firsts = list(accumulate(self._shape.widths, initial=0))
        for index, (part, (down, up)) in enumerate(zip(parts, self._rooms[slot], strict=True)):
            entry = c.LowRank()
            if part is not None:
                rank = len(part.down)
                assert (0 < rank <= down.outputs, len(part.up)) == (True, up.outputs)
                down, up = replace(down, outputs=rank), replace(up, inputs=rank)
                self._kernels.write_rows(down, 0, part.down)
                self._kernels.write_rows(up, 0, part.up)
                entry = c.LowRank(self._bind.matrix(down), self._bind.matrix(up), part.scale, firsts[index])
            self._table[slot][index] = entry

    def add(self, x: Tensor, slots: Tensor, out: Tensor) -> None:
        bind, rows, widths = self._bind, len(x), self._shape.widths
        if bind.tape is not None:
            bind.tape.keep(self)
        inputs = bind.rows(x, rows, self._shape.inputs), bind.address(slots, rows, dtype=torch.int32)
        table = ctypes.addressof(self._table), len(widths)
        self._call(c.AddAdapters(*inputs, *table, bind.rows(out, rows, sum(widths))), rows)
