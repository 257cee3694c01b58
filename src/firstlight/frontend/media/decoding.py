"""Files, and the Python objects that vLLM takes, to items. What cannot be taken raises a `ValidationError`.

A file is known by its content alone. Pillow and PyAV are imported by the first call that needs them.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firstlight.exceptions import ValidationError
from firstlight.extras import how_to_install
from firstlight.frontend.media.items import WHITE, Color, Limits, Picture, Sound, Video

ChooseFrames = Callable[[int, float], list[int]]  # from a video's number of frames and their rate, those to keep

_ASSUMED_FRAME_RATE = 24.0  # of frames that come without one, as in transformers


def read_picture(data: bytes, limits: Limits, background: Color = WHITE) -> Picture:
    """The first frame or page, upright, with `background` showing through where it is transparent."""
    _check_file(data, limits)
    with _needing("Pillow", "PIL.Image"):
        from firstlight.frontend.media import pictures
    return pictures.read(data, limits, background)


def read_sound(data: bytes, rate: int, limits: Limits) -> Sound:
    """The mean of the channels, at this rate. The file may be a video."""
    _check_file(data, limits)
    with _needing("PyAV", "av"):
        from firstlight.frontend.media import sounds
    return sounds.read(data, rate, limits)


def read_video(data: bytes, choose_frames: ChooseFrames, limits: Limits) -> Video:
    _check_file(data, limits)
    with _needing("PyAV", "av"):
        from firstlight.frontend.media import videos
    return videos.read(data, choose_frames, limits)


def as_picture(value: object, limits: Limits, background: Color = WHITE) -> Picture:
    """From a PIL image, an array or tensor with channels last or first, or a file's bytes."""
    if isinstance(value, bytes | bytearray):
        return read_picture(bytes(value), limits, background)
    with _needing("Pillow", "PIL.Image"):
        from PIL import Image

        from firstlight.frontend.media import pictures
    if isinstance(value, Image.Image):
        return pictures.from_image(value, limits, background)
    return pictures.from_array(_as_array(value, "a PIL image, an array or a file's bytes"), limits, background)


def as_sound(value: object, rate: int, limits: Limits) -> Sound:
    """From `(samples, their rate)`, samples that are at `rate` already, or a file's bytes."""
    if isinstance(value, bytes | bytearray):
        return read_sound(bytes(value), rate, limits)
    given_rate = float(rate)
    if isinstance(value, tuple | list) and len(value) == 2 and not isinstance(value[0], Real):
        value, given_rate = value[0], _as_rate(value[1], "the sampling rate")
    samples = _as_array(value, "`(samples, sampling rate)`, an array or a file's bytes")
    with _needing("PyAV", "av"):
        from firstlight.frontend.media import sounds
    return sounds.from_array(samples, round(given_rate), rate, limits)


def as_video(value: object, choose_frames: ChooseFrames, limits: Limits) -> Video:
    """From frames (an array, or a list of pictures), `(frames, metadata)`, or a file's bytes.

    Frames are all kept if the metadata says that they have been chosen already.
    """
    if isinstance(value, bytes | bytearray):
        return read_video(bytes(value), choose_frames, limits)
    metadata: Mapping[str, Any] = {}
    if isinstance(value, tuple) and len(value) == 2 and (described := _as_metadata(value[1])) is not None:
        value, metadata = value[0], described
    frames = value if isinstance(value, list | tuple) else _as_array(value, "frames or a file's bytes")
    if isinstance(frames, np.ndarray) and frames.ndim != 4:
        raise ValidationError(f"a video's shape must be [frames, height, width, channels], not {list(frames.shape)}")
    if not len(frames):
        raise ValidationError("the video has no frames")

    rate = _ASSUMED_FRAME_RATE if metadata.get("fps") is None else _as_rate(metadata["fps"], "`fps`")
    places = _places(metadata.get("frames_indices"), len(frames))
    limits.check_seconds(max(places) / rate)
    is_whole = list(places) == list(range(len(frames))) and metadata.get("total_num_frames") in (None, len(frames))
    chosen = choose_frames(len(frames), rate) if metadata.get("do_sample_frames", is_whole) else range(len(frames))
    limits.check_frames(len(chosen))
    kept = [as_picture(frames[index], limits).pixels for index in chosen]
    if len(sizes := {f"{frame.shape[1]} x {frame.shape[0]}" for frame in kept}) != 1:
        raise ValidationError(f"a video's frames must have one size, and these have {', '.join(sorted(sizes)[:4])}")
    return Video(np.stack(kept), tuple(places[index] / rate for index in chosen))


def _check_file(data: bytes, limits: Limits) -> None:
    if not data:
        raise ValidationError("the file is empty")
    limits.check_bytes(len(data))


@contextmanager
def _needing(library: str, module: str) -> Iterator[None]:
    try:
        importlib.import_module(module)
        yield
    except ImportError as error:
        raise ValidationError(f"reading it needs {library}", note=str(error), hint=how_to_install("media")) from None


def _as_array(value: Any, expected: str) -> NDArray[Any]:
    if hasattr(value, "detach"):  # a tensor, which may be on a GPU or of a type that numpy lacks
        value = (value.float() if value.is_floating_point() else value).detach().cpu()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind not in "buif" or not array.ndim:
        raise ValidationError(f"expected {expected}, not this {type(value).__name__}")
    return array


def _as_rate(value: object, name: str) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < float("inf"):
        raise ValidationError(f"{name} must be a positive number, not {value!r:.40}")
    return float(value)


def _as_metadata(value: object) -> Mapping[str, Any] | None:
    if value is None:
        return {}
    if hasattr(value, "total_num_frames"):  # transformers' `VideoMetadata`
        return vars(value)
    return value if isinstance(value, Mapping) else None


def _places(indices: object, count: int) -> Sequence[int]:
    """Where each frame stood in the video that it was taken from."""
    if indices is None:
        return range(count)
    places = _as_array(indices, "numbers in `frames_indices`")
    if places.shape != (count,) or places.dtype.kind not in "ui" or places.min() < 0:
        raise ValidationError(f"`frames_indices` must hold one index for each of the {count} frames")
    return [int(place) for place in places]
