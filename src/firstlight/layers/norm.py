from collections.abc import Iterator

import torch
from torch import Tensor

from firstlight.config.sharding import Cut
from firstlight.kernels.interface import Norm
from firstlight.layers.base import Backend, Layer, Portion, Weight, tensor_weight


class RMSNorm(Layer):
    """`offset` is added to the checkpoint's weight as it is loaded."""

    def __init__(self, backend: Backend, width: int | Cut, eps: float, offset: float = 0.0) -> None:
        super().__init__()
        self.kernels = backend.kernels
        self._portion = Portion.of(width)
        self._offset = offset
        self.weight = torch.ones(self._portion.num_rows, device=self.kernels.device)
        self.eps = eps

    @property
    def fused(self) -> Norm:
        """For an operation that applies this norm itself."""
        return Norm(self.weight, self.eps)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds x to the residual in place, or starts the residual as x. Returns its norm, and it."""
        return self.kernels.rms_norm(x, residual, self.weight, self.eps), x if residual is None else residual

    def weights(self, path: str) -> Iterator[Weight]:
        yield tensor_weight(f"{path}.weight", self.weight, self._portion, plus=self._offset)


class LayerNorm(Layer):
    def __init__(self, backend: Backend, width: int, eps: float) -> None:
        super().__init__()
        self.kernels = backend.kernels
        self.weight = torch.ones(width, device=self.kernels.device)
        self.bias = torch.zeros(width, device=self.kernels.device)
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Normalises x, or adds x to `residual` in place and normalises that."""
        return self.kernels.layer_norm(x, residual, self.weight, self.bias, self.eps)

    def weights(self, path: str) -> Iterator[Weight]:
        yield tensor_weight(f"{path}.weight", self.weight)
        yield tensor_weight(f"{path}.bias", self.bias)
