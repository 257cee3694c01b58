"""What the kernels' tests share."""

import math

import torch

from firstlight.kernels.interface import Quantized
from firstlight.kernels.reference import TorchKernels

TWIN = TorchKernels()
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# Results are of order 1, and float32 sums of up to 1,000 terms in another order differ by about 1e-6.
ROUNDING = {"atol": 2e-5, "rtol": 2e-5}


def new_matrix(kernels, values, dtype, gated=False):
    matrix = kernels.new_matrix(len(values) // (1 + gated), values.shape[1], dtype, gated=gated)
    for first in range(0, len(values), 37):
        kernels.write_rows(matrix, first, values[first : first + 37])
    return matrix


class RandomWeights:
    """Weights in any layout, whose products with unit inputs are of order 1. `dense` is what they stand for."""

    def __init__(self, outputs, inputs, layout, *, gated=False, ordered=False):
        self.outputs, self.inputs, self.layout, self.gated = outputs, inputs, layout, gated
        self.order = torch.randperm(inputs).int() if ordered else None
        rows = outputs * (1 + gated)
        if not isinstance(layout, Quantized):
            self.dense = (torch.randn(rows, inputs) / math.sqrt(inputs)).to(layout).float()
            return
        levels, spread = 2**layout.bits, 0.39 * 2**layout.bits
        groups, group_of = layout.groups(inputs), torch.arange(inputs) // layout.group_size
        self.codes = torch.randint(levels, (rows, inputs), dtype=torch.uint8)
        self.scales = (torch.randn(rows, groups) / spread / math.sqrt(inputs)).to(layout.scale_dtype)
        self.zeros = torch.randint(levels, (rows, groups), dtype=torch.uint8) if layout.zero_points else None
        if layout.kind == "fp8":
            self.codes[self.codes & 127 == 127] = 0  # NaN
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif layout.offsets:
            values, self.zeros = self.codes.float(), (-spread * self.scales).to(layout.scale_dtype)
        else:
            values = self.codes.float() - (levels // 2 if self.zeros is None else self.zeros[:, group_of].float())
        self.dense = values * self.scales.float()[:, group_of]
        if layout.offsets:
            self.dense += self.zeros.float()[:, group_of]
        if ordered:
            self.dense = self.dense[:, self.order.argsort()]

    def on(self, kernels):
        if not isinstance(self.layout, Quantized):
            return new_matrix(kernels, self.dense, self.layout, self.gated)
        matrix = kernels.new_matrix(self.outputs, self.inputs, self.layout, gated=self.gated, order=self.order)
        for first in range(0, len(self.codes), 37):
            rows = slice(first, first + 37)
            zeros = None if self.zeros is None else self.zeros[rows]
            kernels.write_codes(matrix, first, self.codes[rows], self.scales[rows], zeros)
        return matrix

    def times(self, x):
        y = x.double() @ self.dense.double().T
        return (torch.nn.functional.silu(y[:, : self.outputs]) * y[:, self.outputs :] if self.gated else y).float()


def side_by_side(sequences, chunks, step):
    """Calls step(rows, positions, the sequence of each row) with `chunks` tokens of each sequence at a time."""
    outputs, start = [[] for _ in sequences], 0
    while start < max(map(len, sequences)):
        size = chunks[0]
        parts = [sequence[start : start + size] for sequence in sequences]
        positions = torch.cat([torch.arange(start, start + len(part)) for part in parts]).int()
        owners = torch.cat([torch.full((len(part),), i) for i, part in enumerate(parts)]).int()
        out = step(torch.cat(parts), positions, owners).clone()
        for collected, part in zip(outputs, out.split([len(part) for part in parts]), strict=True):
            collected.append(part)
        start, chunks = start + size, [*chunks[1:], size]
    return torch.cat([torch.cat(parts) for parts in outputs])


def replayed(kernels, function, max_rows=1000):
    """`function` of tensors with equally many rows, recorded at its first call and replayed from then on."""
    buffers, tapes = [], []

    def replay(*inputs):
        if not tapes:
            buffers.extend(torch.zeros(max_rows, *each.shape[1:], dtype=each.dtype) for each in inputs)

            def forward(rows):
                return function(*(buffer[:rows] for buffer in buffers))

            tapes.append(kernels.record(forward, max_rows))
            assert tapes[0] is not forward
        for buffer, each in zip(buffers, inputs, strict=True):
            buffer[: len(each)] = each
        return tapes[0](len(inputs[0]))

    return replay
