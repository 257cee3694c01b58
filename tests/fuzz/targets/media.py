"""A media file of any kind, read as the kind that its first byte chooses. It is refused, or is within the limits."""

import base64
import warnings
from contextlib import suppress

import numpy as np

from firstlight.exceptions import ValidationError
from firstlight.frontend.media import mp4, ogg, pictures, sniffing, sounds, videos
from firstlight.frontend.media.fetching import decode_base64
from firstlight.frontend.media.items import WHITE, Limits
from tests.fuzz.properties import refusing

COVERS = ("firstlight.frontend.media",)
RUNS = 1500
WORDS = ["ftyp", "moov", "mdat", "trak", "hdlr", "soun", "elst", "stts", "stsz", "stz2", "trun", "cmov", "udta", "meta"]
WORDS += ["ilst", "covr", "OggS", "RIFF", "Xing", "ID3"]
WORDS += [b"\0\0\0\0", b"\0\0\0\1", b"\x7f\xff\xff\xff", b"\xff\xff\xff\xff", b"\xff\xda", "DURATION", "%3D", "=="]
_LIMITS = Limits(max_pixels=2**16, max_seconds=10, max_kept_pixels=2**16, max_packets=2**12)


def seeds(_):
    from tests.support import media

    for format in ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP"):
        yield b"\0" + media.picture_file(media.pixels(8, 8), format)
    for format in ("wav", "aiff", "caf", "flac", "mp3", "ogg", "m4a", "aac", "webm"):
        yield b"\1" + media.sound_file(media.tones(0.3, 8000), 8000, format)
    for format in ("mp4", "mpeg4", "webm", "lossless", "mjpeg", "ts", "gif"):
        yield b"\2" + media.video_file(media.frames(3, 16, 16), format=format)
    yield b"\3QUJD%2B-_A\r\nQQ=="


def check(data):
    kind, file = sum(data[:1]) % 4, data[1:]
    sniffing.sniff(file)
    with suppress(ValidationError):
        mp4.check_index(file, _LIMITS)
    with suppress(ValidationError):
        ogg.check_pages(file, _LIMITS.max_packets)
    with refusing(ValidationError), warnings.catch_warnings(action="ignore"):
        if kind == 0:
            pixels = pictures.read(file, _LIMITS, WHITE).pixels
            assert (pixels.dtype, pixels.shape[2:]) == (np.uint8, (3,))
            assert 0 < pixels.size <= 3 * _LIMITS.max_pixels
        elif kind == 1:
            samples = sounds.read(file, 16000, _LIMITS).samples
            assert np.isfinite(samples).all()
            assert 0 < len(samples) <= 16000 * (_LIMITS.max_seconds + 0.1)
        elif kind == 2:
            video = videos.read(file, lambda count, _: sorted({0, count - 1}), _LIMITS)
            assert video.frames.size <= 3 * _LIMITS.max_kept_pixels
            assert 0 <= video.seconds[0] <= video.seconds[-1] <= _LIMITS.max_seconds, video.seconds
        else:
            decode_base64(file.decode(errors="replace"), _LIMITS)
    if kind == 3:
        assert decode_base64(base64.encodebytes(file).decode(), _LIMITS) == file
