"""Matrices, norms and experts, by PyTorch's operators."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from firstlight import progress
from firstlight.config.engine_config import EngineConfig
from firstlight.diagnose.out_of_memory import says_out_of_memory
from firstlight.kernels.cuda.operators import banks, matrices
from firstlight.kernels.cuda.operators.banks import Bank, Stack
from firstlight.kernels.cuda.operators.matrices import Coded, columns, decode, mapped, narrow
from firstlight.kernels.interface import Expert, Layout, Matrix, Quantized, Routing
from firstlight.kernels.reference import TorchKernels
from firstlight.log import logger

TILE_VALUES = 2**24  # weights that are decoded or gathered at a time, and likewise the experts' inputs and outputs

# Some matrices of a stack, and for each the pairs to multiply it by: [matrices, pairs]. A pair is a row and one of its
# choices, numbered as `Routing.ids` is laid out. The count of pairs stands for none.
Batch = tuple[slice | Tensor, Tensor]


def precision_of(dtype: str) -> torch.dtype:
    """What a model of this type multiplies its quantized weights in."""
    return torch.float32 if dtype == "float32" else torch.float16


class ProductOperators(TorchKernels):
    """`embed`, `rotation` and `route` are the plain rung's, which never wait for the device."""

    precision = torch.float32
    max_decode_rows = 0

    def prepare(self, config: EngineConfig) -> None:
        super().prepare(config)
        self.precision = precision_of(config.dtype)
        self.max_decode_rows = config.max_num_seqs

    def needs_host(self, config: EngineConfig) -> str | None:
        return None

    def new_matrix(
        self, outputs: int, inputs: int, layout: Layout, *, gated: bool = False, order: Tensor | None = None
    ) -> Matrix:
        if isinstance(layout, Quantized):
            return matrices.new_coded(outputs, inputs, layout, gated, order, self.precision, self.device)
        return super().new_matrix(outputs, inputs, layout, gated=gated, order=order)

    write_codes = staticmethod(matrices.write_codes)

    def join_experts(self, experts: Sequence[Expert]) -> None:
        self._bank(experts)
        torch.cuda.empty_cache()  # or what they took apart would stay with this process

    def rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x if residual is None else residual.add_(x), weight.shape, weight, eps)

    def linears(self, x: Tensor, matrices: Sequence[Matrix], biases: Sequence[Tensor | None]) -> Tensor:
        parts = []
        for matrix, bias in zip(matrices, biases, strict=True):
            narrowed, units = narrow(x, self._input_type(matrix))
            y = self._multiply(narrowed, matrix)
            if units is not None:
                y.mul_(units)
            if bias is not None:
                y.add_(bias)
            parts.append(self.silu_multiply(*y.chunk(2, dim=1)) if matrix.gated else y)
        return _side_by_side(parts)

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        experts: Sequence[Expert],
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        bank, (rows, top_k) = self._bank(experts), routing.ids.shape
        foreign = (routing.ids < 0) | (routing.ids >= len(experts))
        ids = routing.ids.long().masked_fill(foreign, len(experts))
        hidden = self.silu_multiply(*self._project(x, top_k, ids, bank.gate_ups, 2 * bank.width).chunk(2, dim=1))
        y = self._project(hidden, 1, ids, bank.downs, x.shape[1]).view(rows, top_k, x.shape[1])
        out = y.mul_(routing.weights.masked_fill(foreign, 0)[:, :, None]).sum(1)
        if shared is None:
            return out
        return out.add_(shared) if shared_gate is None else out.addcmul_(shared, shared_gate.sigmoid())

    def _project(self, x: Tensor, pairs_per_row: int, ids: Tensor, stacks: Sequence[Stack], outputs: int) -> Tensor:
        """[pairs, outputs]: each pair's row of x times its expert's matrices, or zeros if it has none here."""
        out = x.new_zeros(ids.numel() + 1, outputs)
        for stack in stacks:
            matrix = stack.matrices
            narrowed, units = narrow(x, self._input_type(matrix))
            own_outputs = out[:, stack.first_output : stack.first_output + matrix.stored_rows]
            for which, pairs in self._batches(ids, stack):
                rows = (pairs // pairs_per_row).clamp_(max=len(x) - 1)
                y = self._multiply(narrowed[rows], matrix, which)
                own_outputs[pairs] = y if units is None else y.mul_(units[rows])
        return out[:-1]

    def _batches(self, ids: Tensor, stack: Stack) -> Iterator[Batch]:
        """Only a step that is too long to be one of decoding waits for the device."""
        rows, count, matrix = len(ids), len(stack.members), stack.matrices
        pairs, none = torch.arange(ids.numel(), device=ids.device), ids.numel()

        def runs(total: int, height: int) -> list[slice]:
            most_values = max(columns(matrix) * matrix.stored_rows, 2 * height * (columns(matrix) + matrix.stored_rows))
            return _slices(total, TILE_VALUES // most_values)

        if 2 * len(pairs) <= count:  # so few that each pair gets a copy of its matrix
            places = stack.places[ids.flatten()].long()
            places, pairs = places.clamp(min=0), pairs.masked_fill(places < 0, none)
            yield from ((places[run], pairs[run, None]) for run in runs(len(pairs), 1))
            return
        table = pairs.new_full((len(stack.places), rows), none).scatter_(0, ids.T, pairs.view(ids.shape).T)
        table = table[stack.members]
        if rows <= self.max_decode_rows:  # every matrix meets every row, which costs little more than reading it
            yield from ((run, table[run]) for run in runs(count, rows))
            return
        table, heights = table.sort(dim=1).values, (table != none).sum(1).tolist()
        for run in runs(count, max(heights)):
            if height := max(heights[run]):
                yield run, table[run, :height]

    def _multiply(self, x: Tensor, matrix: Matrix, *which: slice | Tensor) -> Tensor:
        """Narrowed rows times a matrix, or batches of them times those of a stack that `which` picks."""
        progress.tick()
        if not (which or isinstance(matrix, Coded)) and self._can_multiply(x.dtype):
            return self._product(x, matrix.data)
        if matrix.order is not None:
            order = matrix.order[which].long().unsqueeze(-2).expand(*x.shape[:-1], -1)
            x = functional.pad(x, (0, 1)).gather(-1, order)
        elif missing := columns(matrix) - matrix.inputs:
            x = functional.pad(x, (0, missing))
        parts = []
        for rows in _slices(matrix.stored_rows, TILE_VALUES // (x.shape[:-2].numel() * columns(matrix))):
            tile = _select(matrix, (*which, rows))
            if isinstance(tile, Coded):
                parts.append(self._product(x, decode(tile, x.dtype)).mul_(tile.units.unsqueeze(-2)))
            else:
                parts.append(self._product(x, tile.data))
        return _side_by_side(parts)

    def _product(self, x: Tensor, weights: Tensor) -> Tensor:
        """x times the transpose of `weights`, summed and returned in float32."""
        multiply = torch.mm if x.dim() == 2 else torch.bmm
        if x.dtype != torch.float32 and self._can_multiply(x.dtype):
            return multiply(x, weights.mT, out_dtype=torch.float32)
        return multiply(x.float(), weights.float().mT)

    def _can_multiply(self, dtype: torch.dtype) -> bool:
        """Whether weights of this type are used as they are, with no float32 copy."""
        if dtype not in self._multiplies:
            self._multiplies[dtype] = self._has_mixed_products(dtype)
        return self._multiplies[dtype]

    @cached_property
    def _multiplies(self) -> dict[torch.dtype, bool]:
        return {torch.float32: True}

    def _has_mixed_products(self, dtype: torch.dtype) -> bool:
        """Those of bfloat16 need compute capability 8.0."""
        probe = torch.zeros(1, 8, 8, dtype=dtype, device=self.device)
        try:
            torch.mm(probe[0], probe[0], out_dtype=torch.float32)
            torch.bmm(probe, probe, out_dtype=torch.float32)
        except (RuntimeError, TypeError) as error:
            if says_out_of_memory(repr(error)):
                raise
            if self.device.type == "cuda" and all(self._multiplies.values()):
                logger.warning("PyTorch cannot sum products of %s here: multiplying in float32, far slower", dtype)
            return False
        return True

    def _input_type(self, matrix: Matrix) -> torch.dtype:
        return self.precision if isinstance(matrix, Coded) else matrix.data.dtype

    def _bank(self, experts: Sequence[Expert]) -> Bank:
        bank = self._banks.get(experts[0].down)
        if bank is None or bank.identity != banks.identity(experts):
            bank = self._banks[experts[0].down] = banks.join(experts)
        return bank

    @cached_property
    def _banks(self) -> WeakKeyDictionary[Matrix, Bank]:
        return WeakKeyDictionary()


def _select(matrix: Matrix, index: tuple[slice | Tensor, ...]) -> Matrix:
    return mapped(matrix, lambda name, tensor: tensor if name == "order" else tensor[index])


def _slices(total: int, most: int) -> list[slice]:
    """Of a multiple of 16 where they are long, which keeps cuBLAS on its aligned kernels."""
    size = max(1, most) if most < 64 else most // 16 * 16
    return [slice(first, first + size) for first in range(0, total, size)]


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
