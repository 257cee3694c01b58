"""The C++ rungs."""

import functools
import weakref
from array import array
from collections.abc import Callable, Sequence
from ctypes import Array, Structure
from itertools import chain

import torch
from torch import Tensor

from firstlight.config.spec import DeltaNetSpec, KvSpec, LatentAttentionSpec, LightningSpec, RouterSpec
from firstlight.kernels.adapters import AdapterBank, BankShape
from firstlight.kernels.cpu import library as c
from firstlight.kernels.cpu.adapters import NativeBank
from firstlight.kernels.cpu.binding import PANEL, Binding, packed_bytes, stored_group_size
from firstlight.kernels.cpu.encoders import NativeEncoderKernels
from firstlight.kernels.cpu.tape import CallOut, StrayOperation, Tape
from firstlight.kernels.interface import (
    DeltaWeights,
    Draw,
    Expert,
    Forward,
    HeadNorms,
    KvCache,
    LatentMaps,
    Layout,
    LightningWeights,
    Matrix,
    Norm,
    Quantized,
    Ranking,
    Routing,
    StateCache,
)
from firstlight.kernels.memory import Arena
from firstlight.log import logger


class NativeKernels(NativeEncoderKernels):
    def __init__(self, library: c.Library, rung: str, num_threads: int, fast_subnormals: bool | None = None) -> None:
        """`fast_subnormals` picks how quantized weights are decoded; by default, as suits this CPU."""
        self.name = rung
        self._library = library.c
        if fast_subnormals is None:
            fast_subnormals = library.c.fl_subnormals_are_fast()
        self._context = library.c.fl_open(library.rungs.index(rung), num_threads, fast_subnormals)
        if not self._context:
            raise OSError(f"cannot start {num_threads} threads")
        weakref.finalize(self, library.c.fl_close, self._context)
        self._weights = Arena()
        self._bind = Binding()

    def new_matrix(
        self, outputs: int, inputs: int, layout: Layout, *, gated: bool = False, order: Tensor | None = None
    ) -> Matrix:
        rows = -(-outputs // PANEL) * PANEL * (1 + gated)
        if isinstance(layout, Quantized):
            assert not (layout.kind == "fp8" and (layout.zero_points or layout.integer))
            assert layout.integer or not (layout.offsets or layout.bits % 4)
            data = self._weights.zeros(packed_bytes(layout, rows, inputs), torch.uint8)
        else:
            assert order is None
            data = self._weights.zeros(rows * (inputs + inputs % 2), layout)
        if order is not None:
            order = order.to(torch.int32).contiguous()
            assert order.shape == (inputs,)
            assert 0 <= order.min() <= order.max() < inputs
        return Matrix(data, layout, outputs, inputs, gated, order)

    def write_rows(self, matrix: Matrix, first_row: int, values: Tensor) -> None:
        rows, dtype = len(values), matrix.layout
        assert not isinstance(dtype, Quantized)
        assert 0 <= first_row <= matrix.stored_rows - rows
        values = values.to(dtype).contiguous()
        address = self._bind.address(values, rows, matrix.inputs, dtype=dtype)
        self._call(c.Pack(self._bind.matrix(matrix), address, first_row), rows)

    def write_codes(
        self, matrix: Matrix, first_row: int, codes: Tensor, scales: Tensor, zeros: Tensor | None = None
    ) -> None:
        bind, rows, layout = self._bind, len(codes), matrix.layout
        assert isinstance(layout, Quantized)
        assert (zeros is not None) == (layout.zero_points or layout.offsets)
        assert 0 <= first_row <= matrix.stored_rows - rows
        assert scales.shape[1] == layout.groups(matrix.inputs)
        groups = torch.arange(0, matrix.inputs, stored_group_size(layout, matrix.inputs)) // layout.group_size

        def stored(by_group: Tensor, dtype: torch.dtype) -> Tensor:
            by_group = by_group.to(dtype)
            return by_group.contiguous() if len(groups) == by_group.shape[1] else by_group.index_select(1, groups)

        shift_dtype = layout.scale_dtype if layout.offsets else torch.uint8
        codes, scales = codes.contiguous(), stored(scales, layout.scale_dtype)
        zeros = None if zeros is None else stored(zeros, shift_dtype)
        inputs = (
            bind.address(codes, rows, matrix.inputs, dtype=torch.uint8),
            bind.address(scales, rows, len(groups), dtype=layout.scale_dtype),
            bind.address(zeros, rows, len(groups), dtype=shift_dtype),
        )
        self._call(c.PackCodes(bind.matrix(matrix), *inputs, first_row), rows)

    def round_weights(self, values: Tensor, layout: Quantized) -> tuple[Tensor, Tensor]:
        (rows, inputs), values = values.shape, values.float().contiguous()
        codes = torch.empty(rows, inputs, dtype=torch.uint8)
        scales = torch.empty(rows, layout.groups(inputs), dtype=torch.float16)
        outputs, sizes = (codes.data_ptr(), scales.data_ptr()), (inputs, layout.group_size, layout.middle)
        self._call(c.RoundWeights(self._bind.rows(values, rows, inputs), *outputs, *sizes), rows)
        return codes, scales

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        bind, rows = self._bind, len(token_ids)
        assert not isinstance(matrix.layout, Quantized) or matrix.layout.integer
        out = bind.new_output(rows, matrix.inputs)
        self._call(c.Embed(bind.matrix(matrix), bind.address(token_ids, rows, dtype=torch.int32), out.data_ptr()), rows)
        return out

    def linears(self, x: Tensor, matrices: Sequence[Matrix], biases: Sequence[Tensor | None]) -> Tensor:
        bind, rows, widths = self._bind, len(x), [matrix.outputs for matrix in matrices]
        out = bind.new_output(rows, sum(widths))
        for matrix, bias, part in zip(matrices, biases, out.split(widths, dim=1), strict=True):
            inputs = bind.rows(x, rows, matrix.inputs), bind.address(bias, matrix.stored_rows)
            self._call(c.Linear(bind.matrix(matrix), *inputs, bind.rows(part, rows, matrix.outputs)), rows)
        return out

    def new_adapter_bank(self, shape: BankShape) -> AdapterBank:
        return NativeBank(shape, self, self._bind, self._call)

    def silu_multiply(self, gate: Tensor, up: Tensor) -> Tensor:
        bind, (rows, width) = self._bind, gate.shape
        out = bind.new_output(rows, width)
        self._call(c.SiluMultiply(*(bind.rows(each, rows, width) for each in (gate, up, out)), width), rows)
        return out

    def rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        bind, (rows, width) = self._bind, x.shape
        out = bind.new_output(rows, width)
        inputs = bind.rows(x, rows, width), bind.rows(residual, rows, width), bind.norm(Norm(weight, eps), width)
        self._call(c.RmsNorm(*inputs, bind.rows(out, rows, width), width), rows)
        return out

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        bind, rows, pairs = self._bind, len(positions), len(frequencies)
        out = bind.new_output(rows, 2 * pairs)
        inputs = bind.address(positions, rows, dtype=torch.int32), bind.address(frequencies, pairs)
        self._call(c.Rotation(*inputs, out.data_ptr(), pairs, scale), rows)
        return out

    def rotation_on_axes(self, positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        bind, rows, pairs = self._bind, positions.shape[1], len(frequencies)
        assert all(0 <= axis < len(positions) for axis in axes.tolist())
        if rows > 1 and positions.stride(1) != 1:
            positions = positions.contiguous()
        out = bind.new_output(rows, 2 * pairs)
        inputs = bind.address(positions[0], rows, dtype=torch.int32), bind.address(frequencies, pairs)
        rotation = c.Rotation(*inputs, out.data_ptr(), pairs, scale)
        self._call(c.RotationOnAxes(rotation, bind.address(axes, pairs, dtype=torch.int32), positions.stride(0)), rows)
        return out

    def attention(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: KvCache,
        norms: HeadNorms | None,
        scale: float | None = None,
        gated: bool = False,
    ) -> Tensor:
        assert isinstance(cache.spec, KvSpec)
        bind, rows, kv_heads, dim = self._bind, len(qkv), cache.spec.heads, cache.spec.head_dim
        heads = (qkv.shape[1] // dim - 2 * kv_heads) // (1 + gated)
        assert heads > 0
        assert heads % kv_heads == 0
        out = bind.new_output(rows, heads * dim)
        operation = c.Attend(
            bind.kv_cache(cache, rows),
            bind.rows(qkv, rows, (heads * (1 + gated) + 2 * kv_heads) * dim),
            bind.head_transform(norms, rotation, rows, dim),
            bind.rows(out, rows, heads * dim),
            heads,
            gated,
            dim**-0.5 if scale is None else scale,
        )
        self._call(operation, rows)
        return out

    def latent_attention(
        self,
        spec: LatentAttentionSpec,
        q: Tensor,
        kv: Tensor,
        rotation: Tensor,
        cache: KvCache,
        norm: Norm,
        maps: LatentMaps,
    ) -> Tensor:
        bind, rows = self._bind, len(q)
        assert cache.spec == spec.cache
        assert [(m.inputs, m.outputs) for m in maps.absorb] == [(spec.nope_dim, spec.kv_rank)] * spec.heads
        assert [(m.inputs, m.outputs) for m in maps.expand] == [(spec.kv_rank, spec.value_dim)] * spec.heads
        out = bind.new_output(rows, spec.heads * spec.value_dim)
        operation = c.LatentAttend(
            bind.kv_cache(cache, rows),
            bind.rows(q, rows, spec.q_size),
            bind.rows(kv, rows, spec.kv_rank + spec.rope.dims),
            bind.rows(rotation, rows, spec.rope.dims),
            bind.norm(norm, spec.kv_rank),
            bind.matrices(maps.absorb),
            bind.matrices(maps.expand),
            bind.rows(out, *out.shape),
            spec.heads,
            spec.scale,
        )
        self._call(operation, rows)
        return out

    def gated_delta(
        self, spec: DeltaNetSpec, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, state: StateCache, weights: DeltaWeights
    ) -> Tensor:
        bind, rows, heads = self._bind, len(qkv), spec.value_heads
        assert heads % spec.key_heads == 0
        out = bind.new_output(rows, spec.value_size)
        operation = c.GatedDelta(
            bind.state_cache(state, spec.cache, rows),
            bind.rows(qkv, rows, spec.channels),
            bind.rows(z, rows, spec.value_size),
            bind.rows(b, rows, heads),
            bind.rows(a, rows, heads),
            bind.address(weights.conv, spec.conv_size, spec.channels),
            bind.address(weights.a_log, heads),
            bind.address(weights.dt_bias, heads),
            bind.norm(weights.norm, spec.value_dim),
            bind.rows(out, rows, spec.value_size),
            *(spec.key_heads, heads, spec.key_dim, spec.value_dim, spec.conv_size),
        )
        self._call(operation, rows)
        return out

    def lightning_attention(
        self,
        spec: LightningSpec,
        qkv: Tensor,
        gate: Tensor,
        rotation: Tensor,
        state: StateCache,
        weights: LightningWeights,
    ) -> Tensor:
        bind, rows = self._bind, len(qkv)
        assert spec.size % spec.norm_groups == 0
        out = bind.new_output(rows, spec.size)
        operation = c.Lightning(
            bind.state_cache(state, spec.cache, rows),
            bind.rows(qkv, rows, 3 * spec.size),
            bind.rows(gate, rows, spec.size),
            bind.head_transform(weights.head_norms, rotation, rows, spec.head_dim),
            bind.address(weights.rates, spec.heads),
            bind.norm(weights.norm, spec.size),
            bind.rows(out, rows, spec.size),
            *(spec.heads, spec.head_dim, spec.norm_groups),
        )
        self._call(operation, rows)
        return out

    def route(self, spec: RouterSpec, logits: Tensor, bias: Tensor | None = None) -> Routing:
        bind, rows, count = self._bind, len(logits), spec.num_experts
        assert 0 < spec.top_k <= count
        assert spec.groups is None or (count % spec.groups == 0 and 0 < spec.top_groups <= spec.groups)
        routing = Routing(bind.new_output(rows, spec.top_k).view(torch.int32), bind.new_output(rows, spec.top_k))
        operation = c.Route(
            bind.rows(logits, rows, count),
            bind.address(bias, count),
            *(part.data_ptr() for part in routing),
            *(count, spec.top_k, spec.groups or 0, spec.top_groups, spec.renormalize, spec.scale),
        )
        self._call(operation, rows)
        return routing

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        experts: Sequence[Expert],
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        bind, (rows, hidden), top_k, width = self._bind, x.shape, routing.ids.shape[1], experts[0].down.inputs
        for gate_up, down in experts:
            assert [(m.inputs, m.outputs, 2 - m.gated) for m in gate_up] == [(hidden, width, len(gate_up))] * len(
                gate_up
            )
            assert (down.inputs, down.outputs, down.gated) == (width, hidden, False)
        out = bind.new_output(rows, hidden)
        operation = c.Experts(
            bind.rows(x, rows, hidden),
            bind.address(routing.ids, rows, top_k, dtype=torch.int32),
            bind.address(routing.weights, rows, top_k),
            bind.matrices([m for gate_up, down in experts for m in (gate_up[0], gate_up[-1], down)]),
            bind.rows(shared, rows, hidden),
            bind.rows(shared_gate, rows, 1),
            bind.rows(out, rows, hidden),
            len(experts),
            top_k,
        )
        self._call(operation, rows)
        return out

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        rows, vocab = len(draws), logits.shape[1]
        packed, token_ids = array("d", chain.from_iterable(draws)), array("i", [0]) * rows
        addresses = packed.buffer_info()[0], token_ids.buffer_info()[0]
        self._call(c.Sample(self._bind.address(logits, rows, vocab), *addresses, vocab), rows)
        return token_ids.tolist()

    def draw_into(self, logits: Tensor, draws: Tensor, token_ids: Tensor) -> None:
        address, (rows, vocab) = self._bind.address, logits.shape
        inputs = address(logits, rows, vocab), address(draws, rows, len(Draw._fields), dtype=torch.float64)
        self._call(c.Sample(*inputs, address(token_ids, rows, dtype=torch.int32), vocab), rows)

    def rank(self, logits: Tensor, token_ids: Sequence[int], top: int) -> Ranking:
        rows, vocab = len(token_ids), logits.shape[1]
        assert 0 <= top <= vocab
        assert all(0 <= token_id < vocab for token_id in token_ids)
        ids = array("i", token_ids)
        ranks, top_ids = torch.zeros(rows, dtype=torch.int32), torch.zeros(rows, top, dtype=torch.int32)
        ranking = Ranking(torch.empty(rows), ranks, top_ids)
        outputs = (tensor.data_ptr() for tensor in ranking)
        self._call(c.Score(self._bind.address(logits, rows, vocab), ids.buffer_info()[0], *outputs, vocab, top), rows)
        return ranking

    def new_rows(self, rows: int, width: int) -> Tensor:
        return self._bind.new_output(rows, width)

    def call_out(self, action: Callable[..., None], *tensors: Tensor) -> None:
        if self._bind.tape is None:
            action(*tensors)
        else:
            self._bind.tape.call_out(action, tensors)

    def record(self, forward: Forward, max_rows: int) -> Forward:
        self._bind.tape = tape = Tape()
        try:
            with tape:
                result = forward(max_rows)
        except StrayOperation as stray:
            logger.warning("the model calls %s outside the kernels, so steps run from Python, slower", stray)
            return forward
        finally:
            self._bind.tape = None
        segments = tape.segments()
        first_rows = functools.cache(lambda rows: result[:rows])  # with cold caches, a slice takes 50 microseconds

        def replay(rows: int) -> Tensor:
            assert rows <= max_rows
            if self._bind.tape is not None:
                self._bind.tape.include(tape)
                return first_rows(rows)
            for segment in segments:
                if isinstance(segment, CallOut):
                    segment(rows)
                else:
                    self._run(segment, rows)
            return first_rows(rows)

        return replay

    def _call(self, operation: Structure, rows: int) -> None:
        if self._bind.tape is None:
            self._run(c.as_calls([operation]), rows)
        else:
            self._bind.tape.operations.append(operation)

    def _run(self, calls: "Array[Structure]", rows: int) -> None:
        if self._library.fl_run(self._context, calls, len(calls), rows):
            raise MemoryError("the kernels ran out of scratch memory")
