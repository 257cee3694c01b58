"""Projections of the same input, held in as few matrices as their forms allow."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from firstlight.kernels.interface import Matrix, Quantized
from firstlight.layers.base import Backend, Codes, Form, WriteRows


class Fused:
    """`sizes` are the outputs of each part. Two gated parts of one form share a gated matrix."""

    def __init__(self, backend: Backend, inputs: int, sizes: Sequence[int], *, gated: bool = False) -> None:
        self.backend = backend
        self.inputs = inputs
        self.sizes = sizes
        self.gated = gated
        self.matrices: list[Matrix] = []

    def allocate(self, forms: Sequence[Form | None]) -> list[WriteRows]:
        starts = [part for part, form in enumerate(forms) if part == 0 or not _are_alike(form, forms[part - 1])]
        gated = self.gated and len(starts) == 1
        writers: list[WriteRows] = []
        for start, end in zip(starts, [*starts[1:], len(forms)], strict=True):
            layout, order = forms[start] or (self.backend.dtype, None)
            outputs = sum(self.sizes[start:end]) // (1 + gated)
            matrix = self.backend.kernels.new_matrix(outputs, self.inputs, layout, gated=gated, order=order)
            self.matrices.append(matrix)
            writers += (partial(self._write, matrix, sum(self.sizes[start:part])) for part in range(start, end))
        return writers

    def _write(self, matrix: Matrix, offset: int, first_row: int, rows: Tensor | Codes) -> None:
        kernels = self.backend.kernels
        if isinstance(matrix.layout, Quantized):
            codes = rows if isinstance(rows, Codes) else Codes(*kernels.round_weights(rows, matrix.layout))
            kernels.write_codes(matrix, offset + first_row, *codes)
        else:
            assert not isinstance(rows, Codes)
            kernels.write_rows(matrix, offset + first_row, rows)


def _are_alike(a: Form | None, b: Form | None) -> bool:
    if a is None or b is None:
        return a is b
    if a.order is None or b.order is None:
        return a.layout == b.layout and a.order is b.order
    return a.layout == b.layout and torch.equal(a.order, b.order)
