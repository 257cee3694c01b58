"""The C++ rungs' operations for encoders."""

from abc import abstractmethod
from ctypes import Structure

import torch
from torch import Tensor

from firstlight.kernels.cpu import library as c
from firstlight.kernels.cpu.binding import Binding, context_shape
from firstlight.kernels.interface import Context, Kernels, Norm, Texts


class NativeEncoderKernels(Kernels):
    _bind: Binding

    @abstractmethod
    def _call(self, operation: Structure, rows: int) -> None:
        """Runs or records it."""

    def layer_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        bind, (rows, width) = self._bind, x.shape
        out = bind.new_output(rows, width)
        inputs = bind.rows(x, rows, width), bind.rows(residual, rows, width), bind.norm(Norm(weight, eps), width)
        self._call(c.LayerNorm(*inputs, bind.address(bias, width), bind.rows(out, rows, width), width), rows)
        return out

    def gelu(self, x: Tensor, *, exact: bool) -> Tensor:
        rows, width = x.shape
        self._call(c.Gelu(self._bind.rows(x, rows, width), width, exact), rows)
        return x

    def rotate(self, x: Tensor, rotation: Tensor, head_dim: int) -> None:
        bind, rows, heads, pairs = self._bind, len(x), x.shape[1] // head_dim, rotation.shape[1] // 2
        assert 2 * pairs <= head_dim
        inputs = bind.rows(x, rows, heads * head_dim), bind.rows(rotation, rows, 2 * pairs)
        self._call(c.Rotate(*inputs, heads, head_dim, pairs), rows)

    def depthwise_convolution(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        bind, (size, width) = self._bind, weight.shape
        rows = len(x) - size + 1
        out = bind.new_output(rows, width)
        inputs = bind.rows(x, len(x), width), bind.address(weight, size, width), bind.address(bias, width)
        self._call(c.Depthwise(*inputs, bind.rows(out, rows, width), width, size), rows)
        return out

    def new_context(self, tokens: int, heads: int, head_dim: int, dtype: torch.dtype = torch.float32) -> Context:
        return Context(torch.empty(context_shape(tokens, heads, head_dim), dtype=dtype), tokens, heads, head_dim)

    def write_context(self, context: Context, first: int, k: Tensor, v: Tensor) -> None:
        bind, rows, width = self._bind, len(k), context.heads * context.head_dim
        assert 0 <= first <= context.tokens - rows
        inputs = bind.rows(k, rows, width), bind.rows(v, rows, width)
        self._call(c.WriteContext(bind.context(context), *inputs, first), rows)

    def attend_fully(self, q: Tensor, context: Context) -> Tensor:
        bind, rows, width = self._bind, len(q), context.heads * context.head_dim
        out = bind.new_output(rows, width)
        self._call(c.AttendFully(bind.context(context), bind.rows(q, rows, width), bind.rows(out, rows, width)), rows)
        return out

    def attend_within_texts(self, qkv: Tensor, texts: Texts, heads: int) -> Tensor:
        bind, rows, dim = self._bind, len(qkv), qkv.shape[1] // (3 * heads)
        out = bind.new_output(rows, heads * dim)
        inputs = bind.rows(qkv, rows, 3 * heads * dim), bind.address(texts.positions, rows, dtype=torch.int32)
        self._call(c.AttendWithinTexts(*inputs, bind.rows(out, rows, heads * dim), heads, dim), rows)
        return out

    def pool_texts(self, x: Tensor, texts: Texts, mode: str) -> None:
        bind, (rows, width) = self._bind, x.shape
        inputs = bind.rows(x, rows, width), bind.address(texts.positions, rows, dtype=torch.int32)
        self._call(c.PoolTexts(*inputs, width, ("first", "mean", "max").index(mode)), rows)
