"""Turns tensors into the arguments of native calls. Shapes, types and strides are checked here, and nowhere below."""

import ctypes
import functools
import math
from collections.abc import Sequence
from ctypes import Array, Structure

import torch
from torch import Tensor

from firstlight.config.quantization.scheme import HeldLayout
from firstlight.config.spec import KvSpec, StateSpec
from firstlight.kernels.cpu import library as c
from firstlight.kernels.cpu.tape import Tape
from firstlight.kernels.interface import Context, HeadNorms, KvCache, Matrix, Norm, Quantized, StateCache

PANEL = 16
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CODES = (None, "fp8", "int8", "int4", "int5", "int6")
_OVERREAD_BYTES = 2


def stored_group_size(layout: Quantized, inputs: int) -> int:
    return _held(layout).stored_group_size(inputs)


def packed_bytes(layout: Quantized, padded_rows: int, inputs: int) -> int:
    return _held(layout).nbytes(padded_rows, inputs) + _OVERREAD_BYTES


def _held(layout: Quantized) -> HeldLayout:
    scale_dtype = str(layout.scale_dtype).removeprefix("torch.")
    return HeldLayout(
        layout.kind, layout.group_size, layout.zero_points, scale_dtype, False, layout.offsets, layout.integer
    )


def context_shape(tokens: int, heads: int, head_dim: int) -> tuple[int, int]:
    """Of the layout in csrc/ops/full_attention.h."""
    return heads, math.ceil(tokens / PANEL) * PANEL * (head_dim + math.ceil(head_dim / PANEL) * PANEL)


class Binding:
    """While a tape records, it gives the outputs their memory and keeps alive all that a call points at."""

    def __init__(self) -> None:
        self.tape: Tape | None = None
        self._table = functools.lru_cache(maxsize=1024)(_table)  # a layer may have hundreds of experts

    def new_output(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width) if self.tape is None else self.tape.new_output(rows, width)

    def address(self, tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int | None:
        if tensor is None:
            return None
        assert (tensor.shape, tensor.dtype, tensor.is_contiguous()) == (shape, dtype, True)
        self._keep(tensor)
        return tensor.data_ptr()

    def rows(self, tensor: Tensor | None, rows: int, width: int) -> Structure:
        if tensor is None:
            return c.Rows()
        assert (tensor.shape, tensor.dtype) == ((rows, width), torch.float32)
        assert width == 1 or tensor.stride(1) == 1
        self._keep(tensor)
        return c.Rows(tensor.data_ptr(), tensor.stride(0))

    def matrix(self, matrix: Matrix) -> Structure:
        self._keep(matrix)
        return _matrix(matrix)

    def matrices(self, matrices: Sequence[Matrix]) -> int:
        table = self._table(tuple(matrices))
        self._keep((table, matrices))
        return ctypes.addressof(table)

    def norm(self, norm: Norm, width: int) -> Structure:
        return c.Norm(self.address(norm.weight, width), norm.eps)

    def head_transform(self, norms: HeadNorms | None, rotation: Tensor | None, rows: int, dim: int) -> Structure:
        pairs = 0 if rotation is None else rotation.shape[1] // 2
        assert 2 * pairs <= dim
        q_norm = self.norm(Norm(norms.q_weight, norms.eps), dim) if norms else c.Norm()
        k_norm = self.norm(Norm(norms.k_weight, norms.eps), dim) if norms else c.Norm()
        return c.HeadTransform(q_norm, k_norm, self.rows(rotation, rows, 2 * pairs), pairs)

    def kv_cache(self, cache: KvCache, rows: int) -> Structure:
        data, spec = cache.data, cache.spec
        assert cache.block_size % PANEL == 0
        heads = (
            (spec.heads, spec.head_dim, 0) if isinstance(spec, KvSpec) else (1, spec.rank + spec.rope_dim, spec.rank)
        )
        return c.KvCache(
            self.address(data[0], data.shape[1], dtype=data.dtype),
            _DTYPES.index(torch.float32 if cache.is_scaled else data.dtype),
            cache.is_scaled,
            data.stride(0),
            cache.block_size,
            *heads,
            spec.window or 0,
            self.address(cache.positions, rows, dtype=torch.int32),
            self.address(cache.table_starts, rows, dtype=torch.int32),
            self.address(cache.block_table, len(cache.block_table), dtype=torch.int32),
        )

    def state_cache(self, state: StateCache, spec: StateSpec, rows: int) -> Structure:
        return c.StateCache(
            self.rows(state.data, len(state.data), spec.values),
            self.address(state.positions, rows, dtype=torch.int32),
            self.address(state.slots, rows, dtype=torch.int32),
        )

    def context(self, context: Context) -> Structure:
        sizes, dtype = (context.tokens, context.heads, context.head_dim), context.data.dtype
        assert context.tokens > 0
        address = self.address(context.data, *context_shape(*sizes), dtype=dtype)
        return c.FullContext(address, _DTYPES.index(dtype), *sizes)

    def _keep(self, thing: object) -> None:
        if self.tape is not None:
            self.tape.keep(thing)


def _matrix(matrix: Matrix) -> Structure:
    data, layout, shape = matrix.data.data_ptr(), matrix.layout, (matrix.outputs, matrix.inputs, matrix.gated)
    if not isinstance(layout, Quantized):
        return c.Matrix(data, _DTYPES.index(layout), *shape)
    codes = _CODES.index(layout.kind), stored_group_size(layout, matrix.inputs)
    shift = 2 if layout.offsets else layout.zero_points
    order = None if matrix.order is None else matrix.order.data_ptr()
    return c.Matrix(data, _DTYPES.index(layout.scale_dtype), *shape, *codes, shift, layout.integer, order)


def _table(matrices: tuple[Matrix, ...]) -> "Array[Structure]":
    return (c.Matrix * len(matrices))(*map(_matrix, matrices))
