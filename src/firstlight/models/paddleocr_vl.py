"""PaddleOCR-VL: a SigLIP tower with rope for pictures of any shape, and an MLP into a Llama."""

import torch
from torch import Tensor

from firstlight.config.vision import TowerSpec
from firstlight.layers.base import Backend
from firstlight.layers.norm import LayerNorm
from firstlight.layers.tower import Merger, Tower
from firstlight.models.seeing import SeeingDecoder


class PaddleOcrTower(Tower):
    def __init__(self, backend: Backend, spec: TowerSpec) -> None:
        super().__init__(backend, spec)
        self.post_layernorm = LayerNorm(backend, spec.blocks.width, spec.blocks.eps)
        self.mlp_AR = Merger(backend, spec, 1e-5, names=("pre_norm", "linear_1", "linear_2"))

    def spread(self, count: int) -> Tensor:
        """The table covers the picture from edge to edge, and a patch lies at its own middle."""
        return (torch.arange(count) + 0.5) * self.spec.table_side / count - 0.5

    def project(self, x: Tensor) -> Tensor:
        return self.mlp_AR.forward(self.post_layernorm.forward(x))


class PaddleOcrVl(SeeingDecoder):
    tower_class = PaddleOcrTower
