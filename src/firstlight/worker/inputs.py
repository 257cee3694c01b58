"""The fixed buffers through which a step reaches the kernels."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from firstlight.config.engine_config import EngineConfig
from firstlight.kernels.adapters import NO_ADAPTER
from firstlight.kernels.interface import Sequences
from firstlight.kernels.transfers import upload
from firstlight.plan import Advance, rope_shift

_ALIGNMENT = 16  # in numbers: each buffer starts on a cache line


class Inputs:
    """Filled through numpy, whose small writes cost a fraction of torch's. On a CPU the tensors are those arrays."""

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        memory = config.memory
        table_size = config.max_num_seqs * -(-memory.max_model_len // memory.block_size)
        self._device = device
        has_axes = config.spec.encoder is not None and any(rope.axes for rope in config.own_spec.ropes)
        self._rows = np.zeros((8 if has_axes else 5, _aligned(config.max_num_batched_tokens)), np.int32)
        self._tables = np.zeros((len(memory.pools), _aligned(table_size)), np.int32)
        self._device_rows, self._device_tables = (
            torch.from_numpy(each)
            if device.type == "cpu"
            else torch.zeros(each.shape, dtype=torch.int32, device=device)
            for each in (self._rows, self._tables)
        )
        self.token_ids, self.positions, self.table_starts, self.state_slots = self._device_rows[:4].unbind()
        self.adapter_slots = self._device_rows[4]
        self._has_adapters = config.adapters is not None
        self.rope_positions = self._device_rows[5:] if has_axes else None
        self.block_tables = self._device_tables.unbind()  # one for each pool
        self._one_row_each = torch.arange(config.max_num_seqs + 1, dtype=torch.int32, device=device)
        self._advances: Sequence[Advance] = ()
        self._token_ids = memoryview(self._rows[0])
        self._all_positions = [memoryview(each) for each in (self._rows[1], *self._rows[5:])]

    def fill(self, advances: Sequence[Advance]) -> int:
        """Returns the count of rows. A device gets them when it has done all that it was given before."""
        self._advances = advances
        token_ids, positions, table_starts, state_slots = self._rows[:4]
        row = table_start = 0
        for advance in advances:
            rows = slice(row, row + len(advance.token_ids))
            token_ids[rows] = advance.token_ids
            positions[rows] = range(advance.start, advance.start + len(advance.token_ids))
            if self.rope_positions is not None:
                _fill_axes(self._rows[5:, rows], positions[rows], advance)
            if advance.state_slot is not None:
                state_slots[rows] = advance.state_slot
            if self._has_adapters:
                self._rows[4, rows] = NO_ADAPTER if advance.adapter_slot is None else advance.adapter_slot
            if advance.block_tables:
                table_starts[rows] = table_start
                table_end = table_start + len(advance.block_tables[0])
                self._tables[:, table_start:table_end] = advance.block_tables
                table_start = table_end
            row = rows.stop
        if self._device.type != "cpu":
            self._device_rows[:, :row].copy_(upload(self._rows[:, :row], self._device))
            if table_start:
                self._device_tables[:, :table_start].copy_(upload(self._tables[:, :table_start], self._device))
        return row

    def move_on(self, rows: int) -> list[int]:
        """For a recorded step of one row a sequence, which drew its tokens into `token_ids`. Returns them."""
        for positions in self._all_positions:
            for row in range(rows):
                positions[row] += 1
        return self._token_ids[:rows].tolist()

    def fill_in(self, rows: list[int], drawn: Tensor, indices: list[int]) -> None:
        """Puts these of the drawn tokens in place of the placeholders in these rows."""
        targets, sources = upload([rows, indices], self._device, np.int64)
        # A draw that failed is negative. Its row is thrown away, but must not read outside the embedding.
        self.token_ids.index_copy_(0, targets, drawn.index_select(0, sources).clamp_(min=0))

    def sequences(self) -> Sequences | None:
        """None before the first step, while a CPU's rung records the model."""
        if not self._advances:
            return None
        lengths = tuple(len(advance.token_ids) for advance in self._advances)
        contexts = tuple(advance.start + len(advance.token_ids) for advance in self._advances)
        return Sequences(upload([0, *accumulate(lengths)], self._device, np.int32), lengths, contexts)

    def any_sequences(self, rows: int) -> Sequences:
        """Those of every step that has this many, with one row each."""
        return Sequences(self._one_row_each[: rows + 1], (1,) * rows, None)


def _fill_axes(axes: NDArray[np.int32], positions: NDArray[np.int32], advance: Advance) -> None:
    """Text moves along all three axes alike. A grid stands still in time, and spreads over the other two."""
    start, shift = advance.start, advance.rope_shift
    axes[:] = positions + shift
    for span in advance.spans:
        if span.grid is not None:
            first, end = max(0, span.start - start), span.start + span.num_tokens - start
            axes[:, first:end] = span.start + shift
            axes[1:, first:end] += np.divmod(positions[first:end] - span.start, span.grid[1])
            shift += rope_shift(span)
            axes[:, end:] = positions[end:] + shift


def _aligned(count: int) -> int:
    return count + -count % _ALIGNMENT
