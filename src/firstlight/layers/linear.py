from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from firstlight.config.adapters import AdapterLimits
from firstlight.config.sharding import Cut
from firstlight.kernels.adapters import AdapterBank, BankShape
from firstlight.kernels.interface import Matrix
from firstlight.layers.base import Backend, Elsewhere, Layer, Portion, Projections, Side, Wanted, Weight, tensor_weight
from firstlight.layers.exchange import add_up, join, widen
from firstlight.layers.fused import Fused


class Linear(Layer):
    """A projection. `outputs` as a mapping fuses several that are siblings in the checkpoint.

    Every shard holds all of a side that is given as a number, and its own part of a cut one. A gated projection fuses
    two of equal size, and yields silu(first) * second. With a `dtype`, it is held in that, even if the checkpoint
    has it quantized. Without one, it gets its memory as it is loaded.
    """

    def __init__(
        self,
        backend: Backend,
        inputs: int | Cut,
        outputs: Side | Mapping[str, Side],
        *,
        bias: bool = False,
        gated: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.backend, self.kernels = backend, backend.kernels
        self._names = list(outputs) if isinstance(outputs, Mapping) else None
        sides = outputs.values() if isinstance(outputs, Mapping) else [outputs]
        self._portions = [Portion.of(side, inputs) for side in sides]
        self.widths = [portion.num_rows for portion in self._portions]  # of each part, on this shard
        held = replace(backend, dtype=dtype or backend.dtype)
        self.fused = Fused(held, len(self._portions[0].inputs), self.widths, gated=gated)
        self.bias = torch.zeros(sum(self.widths), device=self.kernels.device) if bias else None
        self._dense_writers = self.fused.allocate([None] * len(self.widths)) if dtype else None
        self._gated = gated
        self._adapters: tuple[AdapterBank, Tensor] | None = None

    @property
    def matrix(self) -> Matrix:
        """Of a projection whose parts are all held alike."""
        (matrix,) = self.fused.matrices
        return matrix

    def take_adapters(self, limits: AdapterLimits, row_slots: Tensor) -> AdapterBank:
        """Before it is loaded. From then on, each row also gets the product of the adapter that `row_slots` names."""
        assert not self.fused.matrices
        self.fused.gated = False  # an adapter comes before the activation
        shape = BankShape(
            self.fused.inputs, self.widths, limits.num_slots, limits.max_rank, getattr(torch, limits.dtype)
        )
        bank = self.kernels.new_adapter_bank(shape)
        self._adapters = bank, row_slots
        return bank

    def forward(self, x: Tensor) -> Tensor:
        matrices = self.fused.matrices
        if len(matrices) == 1:
            y = self.kernels.linear(x, matrices[0], self.bias)
        else:
            sizes = [matrix.outputs for matrix in matrices]
            y = self.kernels.linears(x, matrices, [None] * len(sizes) if self.bias is None else self.bias.split(sizes))
        if self._adapters is not None:
            bank, row_slots = self._adapters
            bank.add(x, row_slots[: len(x)], y)
        if self._gated and not matrices[0].gated:
            return self.kernels.silu_multiply(y[:, : self.widths[0]], y[:, self.widths[0] :])
        return y

    def portions_at(self, path: str) -> dict[str, Portion]:
        """What this shard holds of each part, by the checkpoint's name for its module."""
        return dict(zip(self._modules_at(path), self._portions, strict=True))

    def weights(self, path: str) -> Iterator[Wanted]:
        modules = self._modules_at(path)
        portions = {f"{module}.weight": portion for module, portion in self.portions_at(path).items()}
        if self._dense_writers is None:
            yield Projections(portions, self.fused.allocate)
        else:
            yield from map(Weight, portions, portions.values(), self._dense_writers)
        if self.bias is not None:
            for module, bias, portion in zip(modules, self.bias.split(self.widths), self._portions, strict=True):
                yield tensor_weight(f"{module}.bias", bias, Portion(portion.shape[:1], portion.rows))

    def _modules_at(self, path: str) -> list[str]:
        return [path] if self._names is None else [path[: path.rfind(".") + 1] + name for name in self._names]


class SummedLinear(Linear):
    """From each shard's own channels to outputs that all of them get. `name` is its checkpoint's, if not its path's.

    A shard holds the columns for its channels, and the first shard adds the bias. Where that would take quantized
    groups apart, the shards gather all the channels instead, and each holds some rows.
    """

    def __init__(
        self, backend: Backend, inputs: Cut, outputs: int, *, bias: bool = False, name: str | None = None
    ) -> None:
        own_rows = None if backend.share.can_cut_inputs(inputs) else backend.share.channels(outputs)
        adds_bias = bias and (own_rows is not None or inputs.shard == 0)
        rows = own_rows or outputs
        super().__init__(backend, inputs.total if own_rows else inputs, {name: rows} if name else rows, bias=adds_bias)
        self._inputs, self._own_rows, self._bias_is_elsewhere = inputs, own_rows, bias and not adds_bias

    def forward(self, x: Tensor) -> Tensor:
        if self._own_rows is None:
            return add_up(self.backend, super().forward(x))
        return join(self.backend, super().forward(join(self.backend, x, self._inputs)), self._own_rows)

    def summand(self, x: Tensor) -> Tensor:
        """This shard's term of the result, for a caller that has more to add up."""
        if self._own_rows is None:
            return super().forward(x)
        return widen(self.backend, super().forward(join(self.backend, x, self._inputs)), self._own_rows)

    def weights(self, path: str) -> Iterator[Wanted]:
        yield from super().weights(path)
        if self._bias_is_elsewhere:
            yield from (Elsewhere(f"{module}.bias") for module in self._modules_at(path))
