"""From a request's parts to what the encoder takes: fetches, decodes and prepares each, within the limits."""

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from firstlight.config.declare import flag, suggest
from firstlight.config.host import count_threads
from firstlight.config.options import MediaIo, MediaOptions
from firstlight.config.text_files import user_path
from firstlight.exceptions import OptionError, ValidationError
from firstlight.frontend.media import decoding
from firstlight.frontend.media.cache import PreparedCache
from firstlight.frontend.media.fetching import Fetcher
from firstlight.frontend.media.items import WHITE, Color, Item, Limits, Picture, Sound, Video
from firstlight.frontend.media.parts import MediaRequest, Part
from firstlight.frontend.media.processor import Prepared, Processor
from firstlight.inputs import MediaKind
from firstlight.log import quote
from firstlight.readers import JsonObject, Maybe, read_field

_URLS_AHEAD = 4  # of one request, so that it leaves threads for others
_MAX_DECODING = 8  # at once: each may hold a whole file's pixels or samples
_ABANDONED = "the request was abandoned"


class _Settings(NamedTuple):
    processor: Mapping[str, Any]
    video: Mapping[str, Any]
    background: Color
    salt: str | None  # so that one tenant cannot tell by the time taken what another has sent


class MediaLoader:
    """Any thread may call it."""

    def __init__(self, processor: Processor, options: MediaOptions) -> None:
        self.processor = processor
        self.limits = Limits(
            max_bytes=int(options.max_media_file_mb * 2**20),
            max_pixels=options.max_image_pixels,
            max_frames=options.max_video_frames,
            max_seconds=options.max_media_seconds,
            image_timeout_s=options.image_fetch_timeout,
            audio_timeout_s=options.audio_fetch_timeout,
            video_timeout_s=options.video_fetch_timeout,
            max_redirects=Limits.max_redirects if options.media_url_allow_redirects else 0,
        )
        self.decoding = threading.BoundedSemaphore(min(max(2, count_threads() // 2), _MAX_DECODING))
        self._options = options
        self._cache = PreparedCache(int(options.mm_processor_cache_gb * 2**30))
        self._fetcher = _new_fetcher(options, self.limits)
        self._fetching = ThreadPoolExecutor(options.media_loading_thread_count, "fetch")
        try:
            self._check_names(options.mm_processor_kwargs or {}, flag("mm_processor_kwargs"))
        except ValidationError as error:
            raise OptionError(error.message, note=error.note, hint=error.hint) from None

    def check(self, parts: Sequence[Part]) -> None:
        """What can be refused before anything is read."""
        kinds, counts = self.processor.encoder.kinds, Counter[MediaKind]()
        for part in parts:
            if part.kind not in kinds:
                raise part.refuse(f"this model takes no {part.kind}, only {' and '.join(kinds)}")
            counts[part.kind] += 1
            if counts[part.kind] > (limit := self._options.media_limit(part.kind)):
                raise part.refuse(
                    f"At most {limit} {part.kind}(s) may be provided in one prompt.",  # clients match vLLM's words
                    hint=f"""raise `--limit-mm-per-prompt '{{"{part.kind}": {limit}}}'`""",
                )

    def load(self, parts: Sequence[Part], request: MediaRequest, salt: str | None) -> Generator[Prepared, None, None]:
        """In order. Whoever stops early closes the iterator, and the rest are not read."""
        self.check(parts)
        settings = self._settings(request, salt)
        ahead: dict[Part, Future[Prepared]] = {}
        try:
            for index, part in enumerate(parts):
                if request.abandoned and request.abandoned.is_set():
                    raise part.refuse(_ABANDONED)
                for later in filter(_is_elsewhere, parts[index : index + _URLS_AHEAD]):
                    if later not in ahead:
                        ahead[later] = self._fetching.submit(self._load, later, settings, request.abandoned)
                yield ahead.pop(part).result() if part in ahead else self._load(part, settings, request.abandoned)
        finally:
            for future in ahead.values():
                future.cancel()

    def _settings(self, request: MediaRequest, salt: str | None) -> _Settings:
        own = read_field("mm_processor_kwargs", Maybe(JsonObject()), request.mm_processor_kwargs) or {}
        self._check_names(own, "mm_processor_kwargs")
        io = read_field("media_io_kwargs", Maybe(MediaIo()), request.media_io_kwargs) or {}
        image, video = (
            io.get(kind) or (self._options.media_io_kwargs or {}).get(kind, {}) for kind in ("image", "video")
        )
        red, green, blue = image.get("rgba_background_color", WHITE)
        return _Settings((self._options.mm_processor_kwargs or {}) | own, video, (red, green, blue), salt)

    def _check_names(self, settings: Mapping[str, Any], param: str) -> None:
        known = self.processor.settings
        for name in settings.keys() - known:
            raise ValidationError(
                f"{quote(name)} in `{param}` is not supported for this model",
                param=param,
                note=f"it takes {', '.join(sorted(known)) or 'none'}",
                hint=suggest(str(name), known),
            )

    def _load(self, part: Part, settings: _Settings, abandoned: threading.Event | None) -> Prepared:
        try:
            source = self._fetcher.fetch(part.source, part.kind) if isinstance(part.source, str) else part.source
            if not isinstance(source, bytes | bytearray | memoryview):
                with self.decoding:
                    item = self._convert(part.kind, source, settings)
                    key = _key(part.kind, settings, *_content(item))
                    return self._cache.get(key) or self._prepare(key, item, settings)
            key = _key(part.kind, settings, "file", source)
            if cached := self._cache.get(key):
                return cached
            with self.decoding:  # whoever had the turn before may have brought the same file
                if abandoned and abandoned.is_set():
                    raise ValidationError(_ABANDONED)
                return self._cache.get(key) or self._prepare(
                    key, self._decode(part.kind, bytes(source), settings), settings
                )
        except ValidationError as error:
            raise part.refuse(error.message, note=error.note, hint=error.hint) from None

    def _prepare(self, key: bytes, item: Item, settings: _Settings) -> Prepared:
        prepared = self.processor.prepare(item, settings.processor)
        self._cache.put(key, prepared)
        return prepared

    def _decode(self, kind: MediaKind, data: bytes, settings: _Settings) -> Item:
        if kind == "image":
            return decoding.read_picture(data, self.limits, settings.background)
        if kind == "audio":
            return decoding.read_sound(data, self.processor.sample_rate, self.limits)
        return decoding.read_video(data, partial(self._choose_frames, settings), self.limits)

    def _convert(self, kind: MediaKind, given: object, settings: _Settings) -> Item:
        if kind == "image":
            return decoding.as_picture(given, self.limits, settings.background)
        if kind == "audio":
            if isinstance(given, Sound):
                if given.rate == self.processor.sample_rate:
                    return given
                given = given.samples, given.rate
            return decoding.as_sound(given, self.processor.sample_rate, self.limits)
        return decoding.as_video(given, partial(self._choose_frames, settings), self.limits)

    def _choose_frames(self, settings: _Settings, count: int, rate: float) -> list[int]:
        num_frames, fps = settings.video.get("num_frames", -1), settings.video.get("fps", -1)
        if num_frames <= 0 and fps <= 0:
            return self.processor.choose_frames(count, rate, settings.processor)
        wanted = min(count, num_frames if num_frames > 0 else count, count / rate * fps if fps > 0 else count)
        return [int(index) for index in np.linspace(0, count - 1, max(1, int(wanted)))]


def _new_fetcher(options: MediaOptions, limits: Limits) -> Fetcher:
    folder = options.allowed_local_media_path
    if folder is not None and not os.path.isdir(os.path.expanduser(folder)):
        raise OptionError(f"`--allowed-local-media-path` is {quote(folder)}, which is not a folder")
    return Fetcher(
        user_path(folder) if folder else None,
        options.allowed_media_domains,
        options.allow_private_media_addresses,
        limits,
    )


def _is_elsewhere(part: Part) -> bool:
    """Its bytes have yet to come into memory, and may be slow to."""
    return isinstance(part.source, str) and part.source[:5].lower() != "data:"


def _content(item: Item) -> tuple[str, memoryview]:
    """All that tells it from another item of its kind."""
    values = item.pixels if isinstance(item, Picture) else item.frames if isinstance(item, Video) else item.samples
    return f"{values.shape} {item.seconds if isinstance(item, Video) else ''}", np.ascontiguousarray(values).data


def _key(kind: MediaKind, settings: _Settings, form: str, data: bytes | bytearray | memoryview) -> bytes:
    key = hashlib.sha256(repr((kind, settings, form)).encode())
    key.update(data)
    return key.digest()
