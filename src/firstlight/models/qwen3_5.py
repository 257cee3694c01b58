"""Qwen3.5's tower for pictures and video."""

import torch
from torch import Tensor

from firstlight.config.vision import TowerSpec
from firstlight.layers.base import Backend
from firstlight.layers.encoder import BlockNames
from firstlight.layers.tower import Merger, Tower, TowerNames
from firstlight.models.seeing import SeeingDecoder


class Qwen3_5Tower(Tower):
    names = TowerNames(
        "patch_embed.proj",
        "pos_embed",
        "blocks",
        BlockNames("norm1", "attn", ("qkv",), "proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2"),
    )

    def __init__(self, backend: Backend, spec: TowerSpec) -> None:
        super().__init__(backend, spec)
        self.merger = Merger(backend, spec, 1e-6, names=("norm", "linear_fc1", "linear_fc2"))

    def window(self) -> tuple[int, ...]:
        return self.spec.frames, *super().window()

    def spread(self, count: int) -> Tensor:
        """The first and the last patch lie on the table's corners."""
        return torch.arange(count) * (self.spec.table_side - 1) / max(count - 1, 1)

    def project(self, x: Tensor) -> Tensor:
        return self.merger.forward(x)


class Qwen3_5(SeeingDecoder):
    tower_class = Qwen3_5Tower
