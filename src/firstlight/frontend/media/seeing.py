"""What the processors of pictures share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from firstlight.config.model_config import ModelConfig
from firstlight.config.spec import EncoderSpec, ModelSpec
from firstlight.config.vision import MAX_ASPECT_RATIO, Area, VisionSpec
from firstlight.exceptions import ModelError, ValidationError
from firstlight.extras import how_to_install
from firstlight.frontend.media.processor import Processor, new_medium
from firstlight.inputs import MediaKind
from firstlight.plan import Medium

Pixels = NDArray[np.uint8]  # [height, width, 3]
_Read = TypeVar("_Read")


def read_settings(read: Callable[[ModelConfig], _Read], settings: Mapping[str, Any]) -> _Read:
    try:
        return read(ModelConfig(settings, "`mm_processor_kwargs`"))
    except ModelError as error:
        raise ValidationError(error.message, param="mm_processor_kwargs") from None


def fit_area(height: int, width: int, area: Area, multiple: int, count: int = 1) -> tuple[int, int]:
    """The nearest sides that are multiples, with which `count` such pictures together are within the area."""
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise ValidationError(
            f"it is over {MAX_ASPECT_RATIO} times as long as it is wide, which this model does not take",
            hint="cut it into parts, or pad it",
        )
    rows, columns = (round(side / multiple) for side in (height, width))
    if (pixels := count * rows * columns * multiple**2) > area.most:
        shrink = math.sqrt(count * height * width / area.most)
        rows, columns = (max(1, math.floor(side / shrink / multiple)) for side in (height, width))
    elif pixels < area.least:
        grow = math.sqrt(area.least / (count * height * width))
        rows, columns = (math.ceil(side * grow / multiple) for side in (height, width))
    return rows * multiple, columns * multiple


class PictureProcessor(Processor):
    def __init__(self, model: ModelSpec, encoder: EncoderSpec) -> None:
        super().__init__(model, encoder)
        self.vision = msgspec.convert(encoder.settings, VisionSpec)
        self.tower = self.vision.tower

    def resize(self, pixels: Pixels, height: int, width: int) -> Pixels:
        try:
            from PIL import Image
        except ImportError:  # a video is decoded without it
            raise ValidationError(
                "resizing it needs Pillow, which is not installed", hint=how_to_install("media")
            ) from None
        if pixels.shape[:2] == (height, width):
            return pixels
        return np.asarray(Image.fromarray(pixels).resize((width, height), self.vision.resample))

    def resized_medium(self, kind: MediaKind, frames: Sequence[Pixels], height: int, width: int) -> Medium:
        rows, columns = height // self.tower.token_side, width // self.tower.token_side
        if (tokens := rows * columns) > self.vision.max_tokens:
            raise ValidationError(
                f"at {width} x {height} pixels it takes {tokens} tokens, and the limit is {self.vision.max_tokens}",
                note="`--max-model-len` sets that limit, and so does `max_pixels` in `--mm-processor-kwargs`",
                hint="send a smaller one, or lower `max_pixels` in `mm_processor_kwargs`",
            )
        return new_medium(
            kind,
            np.stack([self.resize(frame, height, width) for frame in frames]),
            num_tokens=tokens,
            multiplies=self.tower.multiplies(tokens),
            encoded_bytes=self.tower.encoded_bytes(tokens),
            grid=(rows, columns) if any(rope.axes for rope in self.model.ropes) else None,
        )
