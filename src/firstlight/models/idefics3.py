"""Idefics3, which SmolVLM is: a SigLIP tower for square tiles, and one product into a Llama."""

import torch
from torch import Tensor

from firstlight.config.vision import TowerSpec
from firstlight.layers.base import Backend
from firstlight.layers.encoder import attach
from firstlight.layers.linear import Linear
from firstlight.layers.norm import LayerNorm
from firstlight.layers.tower import Tower
from firstlight.models.seeing import SeeingDecoder


class Idefics3Tower(Tower):
    def __init__(self, backend: Backend, spec: TowerSpec) -> None:
        super().__init__(backend, spec)
        self.post_layernorm = LayerNorm(backend, spec.blocks.width, spec.blocks.eps)
        self._merged_width = spec.merge**2 * spec.blocks.width
        projection = Linear(backend, self._merged_width, spec.outputs)
        self._connect = attach(self, "connector.modality_projection.proj", projection).forward

    def spread(self, count: int) -> Tensor:
        """Every tile is as large as the table."""
        return torch.arange(count).float()

    def project(self, x: Tensor) -> Tensor:
        return self._connect(self.post_layernorm.forward(x).view(-1, self._merged_width))


class Idefics3(SeeingDecoder):
    tower_class = Idefics3Tower
