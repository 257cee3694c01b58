"""Reads tensors from their files in pieces. Files are never mapped, so loading adds little to the weights."""

import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from firstlight import progress
from firstlight.config.checkpoint import DTYPE_BYTES, StoredTensor, stamp_of
from firstlight.config.text_files import unreadable
from firstlight.exceptions import ModelError

Array = NDArray[Any]

_AS_BITS = {"bfloat16": "int16", "float8_e4m3fn": "uint8"}  # numpy lacks these types
PIECE_VALUES = 2**20  # small enough that a piece stays in cache from one pass over it to the next
PAGE_BYTES = 4096  # a disk delivers no less, so a shorter gap is read rather than skipped


def row_ranges(rows: range, shape: tuple[int, ...], multiple: int = 16, values: int | None = None) -> Iterator[range]:
    """Cuts some of a tensor's rows into pieces of about so many values, each but the last a multiple of so many."""
    step = max(1, (values or PIECE_VALUES) // (math.prod(shape[1:]) * multiple)) * multiple
    return (rows[first : first + step] for first in range(0, len(rows), step))


def covering(run: range, size: int) -> range:
    """The units of `size` (words, groups or blocks) that a run touches."""
    return range(run.start // size, -(-run.stop // size))


def within(run: range, first: int) -> slice:
    """Where a run lies in an array that starts at `first`."""
    return slice(run.start - first, run.stop - first)


def _typed(data: Array, stored: StoredTensor) -> Array:
    return data.view(_AS_BITS.get(stored.dtype, stored.dtype))


def as_tensor(array: Array, dtype: str) -> Tensor:
    """Of what `Files` read from a tensor of that `dtype`."""
    tensor = torch.from_numpy(array)
    return tensor.view(getattr(torch, dtype)) if dtype in _AS_BITS else tensor


class Files:
    """Gives numpy arrays: a mixture of experts has tens of thousands of matrices, and torch's calls cost far more."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}
        self._buffer = np.empty(0, np.uint8)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def whole(self, stored: StoredTensor) -> Array:
        """In the order of the file."""
        data = np.empty(stored.nbytes, np.uint8)
        self._read(stored, stored.offset, data.data)
        progress.tick(loaded_bytes=len(data))
        return _typed(data, stored).reshape(stored.shape)

    def part(self, stored: StoredTensor, rows: range, columns: range | None = None, *, again: bool = False) -> Array:
        """Valid until the next call. Only a matrix has `columns`. What is read `again` does not count as loaded."""
        if stored.paired_rows:
            return self._unpaired(stored, rows, columns, again)
        row_bytes, size = stored.nbytes // stored.shape[0], DTYPE_BYTES[stored.dtype]
        offset, wanted = stored.offset + rows.start * row_bytes, row_bytes if columns is None else len(columns) * size
        if columns is None or row_bytes - wanted < PAGE_BYTES:
            data = self._borrow(len(rows) * row_bytes)
            self._read(stored, offset, data.data)
            array = _typed(data, stored).reshape(len(rows), *stored.shape[1:])
            if columns is not None:
                array = np.ascontiguousarray(array[:, within(columns, 0)])
        else:
            data = self._borrow(len(rows) * wanted).reshape(len(rows), wanted)
            for row, line in enumerate(data):
                self._read(stored, offset + row * row_bytes + columns.start * size, line.data)
                progress.tick()
            array = _typed(data, stored)
        progress.tick(loaded_bytes=0 if again else array.nbytes)
        return array

    def _unpaired(self, stored: StoredTensor, rows: range, columns: range | None, again: bool) -> Array:
        size, heads = stored.paired_rows, covering(rows, stored.paired_rows)
        whole = range(heads.start * size, heads.stop * size)
        order = np.arange(len(whole)).reshape(-1, size // 2, 2).swapaxes(1, 2).reshape(-1)[within(rows, whole.start)]
        array = self.part(structs.replace(stored, paired_rows=0), whole, columns, again=True)[order]
        progress.tick(loaded_bytes=0 if again else array.nbytes)
        return array

    def _borrow(self, nbytes: int) -> Array:
        if nbytes > len(self._buffer):
            self._buffer = np.empty(nbytes, np.uint8)
        return self._buffer[:nbytes]

    def _read(self, stored: StoredTensor, offset: int, target: memoryview) -> None:
        path = stored.path
        try:
            if path not in self._descriptors:
                self._descriptors[path] = os.open(path, os.O_RDONLY)
                if stamp_of(os.fstat(self._descriptors[path])) != stored.stamp:
                    raise ModelError(f"{path} has changed since firstlight started", hint="start firstlight again")
            while len(target):
                count = os.preadv(self._descriptors[path], [target], offset)
                if not count:
                    raise ModelError(f"{path} became shorter while it was being read", kind="corrupt-weights")
                target, offset = target[count:], offset + count
        except OSError as error:
            raise unreadable(path, error) from None
