"""A decoder with a vision tower before it."""

from typing import ClassVar

import msgspec
import numpy as np

from firstlight.config.spec import ModelSpec
from firstlight.config.vision import VisionSpec
from firstlight.layers.base import Absent, Backend
from firstlight.layers.step import Encoding
from firstlight.layers.tower import Tower
from firstlight.models.decoder import Decoder
from firstlight.plan import Medium


class SeeingDecoder(Decoder):
    tower_class: ClassVar[type[Tower]]

    def __init__(self, backend: Backend, spec: ModelSpec) -> None:
        super().__init__(backend, spec)
        self.visual: Tower | Absent = Absent()
        if spec.encoder and backend.share.place.is_first_stage:
            self.visual = self.tower_class(backend, msgspec.convert(spec.encoder.settings, VisionSpec).tower)

    def encode(self, medium: Medium) -> Encoding:
        assert isinstance(self.visual, Tower)
        return self.visual.encode(np.frombuffer(medium.data, np.uint8).reshape(medium.shape))
