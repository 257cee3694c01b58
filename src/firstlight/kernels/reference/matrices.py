"""Matrices stored row by row. A quantized row is bytes: its scales, its zero points or offsets, then its codes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from firstlight import progress
from firstlight.kernels.interface import Layout, Matrix, Quantized
from firstlight.kernels.reference.rows import silu_multiply
from firstlight.kernels.rounding import round_inputs

_WEIGHTS_PER_PIECE = 2**19  # widened to float32 at a time, so that the copy stays in a CPU's cache


def new_matrix(
    outputs: int, inputs: int, layout: Layout, gated: bool, order: Tensor | None, device: torch.device
) -> Matrix:
    rows = outputs * (1 + gated)
    if isinstance(layout, Quantized):
        data = torch.empty(rows, sum(_field_bytes(layout, inputs)), dtype=torch.uint8, device=device)
    else:
        assert order is None
        data = torch.empty(rows, inputs, dtype=layout, device=device)
    return Matrix(data, layout, outputs, inputs, gated, None if order is None else order.to(device))


def write_rows(matrix: Matrix, first_row: int, values: Tensor) -> None:
    assert not isinstance(matrix.layout, Quantized)
    matrix.data[first_row : first_row + len(values)] = values


def write_codes(matrix: Matrix, first_row: int, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> None:
    layout = matrix.layout
    assert isinstance(layout, Quantized)
    assert (zeros is not None) == (layout.zero_points or layout.offsets)

    def as_bytes(values: Tensor) -> Tensor:
        return values.to(layout.scale_dtype).flatten().contiguous().view(torch.uint8).view(len(codes), -1)

    if layout.kind == "int4":
        codes = functional.pad(codes, (0, matrix.inputs % 2))
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    shifts = [] if zeros is None else [as_bytes(zeros) if layout.offsets else zeros]
    matrix.data[first_row : first_row + len(codes)] = torch.cat([as_bytes(scales), *shifts, codes], dim=1)


def embed(token_ids: Tensor, matrix: Matrix) -> Tensor:
    rows = _widen(matrix.data[token_ids], matrix.layout, matrix.inputs)
    return rows if matrix.order is None else rows[:, matrix.order.argsort()]


def linears(x: Tensor, matrices: Sequence[Matrix], biases: Sequence[Tensor | None]) -> Tensor:
    return torch.cat([linear(x, matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)], dim=1)


def linear(x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
    progress.tick()
    if matrix.order is not None:
        x = x[:, matrix.order]
    if isinstance(matrix.layout, Quantized) and matrix.layout.integer:
        x = round_inputs(x, matrix.layout.kind)
    pieces = matrix.data.split(max(64, _WEIGHTS_PER_PIECE * (1 if x.is_cpu else 32) // matrix.inputs))
    y = torch.cat([x @ _widen(piece, matrix.layout, matrix.inputs).T for piece in pieces], dim=1)
    if bias is not None:
        y += bias
    return silu_multiply(*y.chunk(2, dim=1)) if matrix.gated else y


def _field_bytes(layout: Quantized, inputs: int) -> list[int]:
    groups = layout.groups(inputs)
    codes = -(-inputs // 2) if layout.kind == "int4" else inputs
    scales = groups * layout.scale_dtype.itemsize
    return [scales, scales if layout.offsets else groups * layout.zero_points, codes]


def _widen(rows: Tensor, layout: Layout, inputs: int) -> Tensor:
    if not isinstance(layout, Quantized):
        return rows.float()

    def as_floats(field: Tensor) -> Tensor:
        return field.flatten().clone().view(layout.scale_dtype).view(len(rows), -1)

    scales, shifts, codes = rows.split_with_sizes(_field_bytes(layout, inputs), dim=1)
    if layout.kind == "int4":
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)[:, :inputs]
    zeros = as_floats(shifts) if layout.offsets else shifts if layout.zero_points else None
    return layout.dequantize(codes, as_floats(scales), zeros)
