import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from firstlight.exceptions import ValidationError
from firstlight.frontend.media.decoding import as_picture, read_picture, read_sound
from firstlight.frontend.media.items import Limits
from tests.support.media import picture_file, pixels, sound_file, tones

CLEAN = pixels()
GREY = CLEAN[..., 0]
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF"]


def read(data: bytes, **limits) -> np.ndarray:
    return read_picture(data, Limits(**limits)).pixels


def distance(first: np.ndarray, second: np.ndarray) -> float:
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


def png(width: int, height: int, depth: int, color_type: int, rows: bytes) -> bytes:
    """By hand, for what Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def exif(orientation: int) -> bytes:
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("PNG", "RGB", {}),
        ("PNG", "RGBA", {}),
        ("BMP", "RGB", {}),
        ("WEBP", "RGB", {"lossless": True}),
        ("TIFF", "RGB", {}),
        ("TIFF", "CMYK", {"compression": "tiff_lzw"}),
    ],
)
def test_a_lossless_file_gives_the_clean_pixels(format, mode, options):
    found = read(picture_file(Image.fromarray(CLEAN).convert(mode), format, **options))
    np.testing.assert_array_equal(found, CLEAN, strict=True)


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [("JPEG", "RGB", {}), ("JPEG", "CMYK", {}), ("JPEG", "RGB", {"progressive": True}), ("WEBP", "RGB", {})],
)
def test_a_lossy_file_gives_nearly_the_clean_pixels(format, mode, options):
    file = picture_file(Image.fromarray(CLEAN).convert(mode), format, quality=98, **options)
    assert distance(read(file), CLEAN) < 3  # halved colour resolution; a flipped or inverted picture is past 50


@pytest.mark.parametrize("format", ["PNG", "GIF", "BMP", "TIFF"])
def test_a_palette_is_looked_up(format):
    indexed = Image.fromarray(CLEAN).quantize(16)
    palette = np.array(indexed.getpalette(), np.uint8).reshape(-1, 3)
    np.testing.assert_array_equal(read(picture_file(indexed, format)), palette[np.asarray(indexed)])


@pytest.mark.parametrize(
    ("format", "values"),
    [
        ("PNG", GREY),
        ("PNG", GREY.astype("<u2") * 257),
        ("TIFF", (GREY.astype("<u2") * 257).astype(">u2")),
        ("TIFF", GREY.astype(np.int32) * 257),
        ("TIFF", GREY.astype(np.float32) / 255),
    ],
)
def test_grey_of_any_depth_is_scaled_not_clipped(format, values):
    np.testing.assert_array_equal(read(picture_file(values, format)), np.dstack([GREY] * 3))


def test_colour_of_16_bits_is_scaled():
    rows = b"".join(b"\0" + row.tobytes() for row in (CLEAN.astype(np.uint16) * 257).astype(">u2"))
    np.testing.assert_array_equal(read(png(64, 48, 16, 2, rows)), CLEAN)


@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("WEBP", {"lossless": True}), ("TIFF", {})])
@pytest.mark.parametrize("background", [(255, 255, 255), (0, 40, 80)])
def test_the_background_shows_through_alpha(format, options, background):
    alpha = pixels(seed=1)[..., :1]
    file = picture_file(np.dstack([CLEAN, alpha]), format, **options)
    expected = CLEAN * (alpha / 255) + np.array(background) * (1 - alpha / 255)
    assert np.abs(read_picture(file, Limits(), background).pixels - expected).max() <= 0.5


@pytest.mark.parametrize(
    ("format", "mode", "clear"), [("PNG", "P", 0), ("GIF", "P", 0), ("PNG", "L", 0), ("PNG", "RGB", (0, 0, 0))]
)
def test_a_transparent_colour_becomes_white(format, mode, clear):
    image = Image.fromarray(np.array([[0, 100]], np.uint8)).convert(mode)
    assert read(picture_file(image, format, transparency=clear)).tolist() == [[[255] * 3, [100] * 3]]


def test_a_transparent_grey_of_16_bits_becomes_white():
    file = picture_file(np.array([[1, 2, 25700]], np.uint16), transparency=1)
    assert read(file)[0, :, 0].tolist() == [255, 0, 100]


STORED = {  # how a camera stores an upright picture under each tag, from the EXIF standard
    1: CLEAN,
    2: CLEAN[:, ::-1],
    3: CLEAN[::-1, ::-1],
    4: CLEAN[::-1],
    5: CLEAN.swapaxes(0, 1),
    6: np.rot90(CLEAN),
    7: CLEAN[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(CLEAN, -1),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_exif_orientation_is_undone_once(format):
    for orientation, stored in STORED.items():
        file = picture_file(stored, format, exif=exif(orientation), **({} if format == "TIFF" else {"quality": 98}))
        assert distance(read(file), CLEAN) < 3, orientation
        assert distance(as_picture(Image.open(io.BytesIO(file)), Limits()).pixels, CLEAN) < 3, orientation


def test_broken_metadata_does_not_spoil_a_picture():
    np.testing.assert_array_equal(read(picture_file(CLEAN, exif=b"Exif\0\0nonsense")), CLEAN)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "GIF", "MPO"])
def test_the_first_of_several_frames_is_taken(format):
    file = picture_file(CLEAN, format, save_all=True, append_images=[Image.fromarray(255 - CLEAN)])
    assert distance(read(file), CLEAN) < 6


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_a_file_cut_short_is_called_damaged(format):
    file = picture_file(CLEAN, format)
    assert distance(read(file), CLEAN) < 6
    for size in (16, len(file) * 3 // 4):
        with pytest.raises(ValidationError, match="damaged or cut short"):
            read(file[:size])


def test_a_png_that_fails_its_checksum_is_called_damaged():
    file = bytearray(picture_file(CLEAN))
    file[-13] ^= 1
    with pytest.raises(ValidationError, match=r"(?s)damaged.*checksum"):
        read(bytes(file))


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "the file is empty"),
        (b"<!DOCTYPE html><html>Sign in", "seems to be a web page"),
        (b'<?xml version="1.0"?>\n<svg/>', "seems to be an SVG drawing"),
        (b"%PDF-1.7\n", "seems to be a PDF document"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "seems to be a HEIC picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not a picture in a supported format"),
        (picture_file(CLEAN, "PCX"), "starts with the bytes 0a 05"),
        (sound_file(tones(0.01)), "seems to be a WAV recording\nhint: send JPEG, PNG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_as_what_they_are(file, words):
    with pytest.raises(ValidationError, match=words):
        read(file)


def test_limits_are_checked_before_any_pixel_is_decoded(monkeypatch):
    file = picture_file(CLEAN)
    read(file, max_pixels=64 * 48, max_bytes=len(file))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(ValidationError, match="64 x 48 pixels are more than the limit of 3,071"):
        read(file, max_pixels=64 * 48 - 1)
    with pytest.raises(ValidationError, match="larger than the limit"):
        read(file, max_bytes=len(file) - 1)
    for side in (9_000, 100_000):
        with pytest.raises(ValidationError, match="more than the limit of 67,108,864"):
            read(png(side, side, 8, 2, b""))
    for size in ((60_000_000, 1), (1, 2**18 + 1)):
        with pytest.raises(ValidationError, match="the limit for a side is 262,144"):
            read(png(*size, 8, 2, b""))


def test_a_jpeg_of_endless_scans_is_refused():
    file = picture_file(CLEAN, "JPEG", progressive=True)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    with pytest.raises(ValidationError, match="limit of 500 scans"):
        read(file[:-2] + last_scan * 500 + file[-2:])


def test_python_objects_give_the_clean_pixels():
    import torch

    planes = torch.from_numpy(CLEAN).permute(2, 0, 1)
    for value in (CLEAN, Image.fromarray(CLEAN), CLEAN / 255, CLEAN * 1.0, CLEAN.tolist(), planes, planes.bfloat16()):
        np.testing.assert_array_equal(as_picture(value, Limits()).pixels, CLEAN, strict=True)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (None, "not this NoneType"),
        ("cat.png", "not this str"),
        ([[1], [1, 2]], "not this list"),
        (np.zeros((8, 8, 5)), r"not \[8, 8, 5\]"),
        (np.zeros((0, 8, 3)), "empty"),
        (Image.new("RGB", (0, 0)), "empty"),
        (np.full((8, 8, 3), np.nan), "from nan to nan"),
        (np.full((8, 8, 3), -0.5), "from -0.5"),
        (np.broadcast_to(np.uint8(0), (10**5, 10**5, 3)), "more than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_objects_that_are_no_picture_are_refused(value, words):
    with pytest.raises(ValidationError, match=words):
        as_picture(value, Limits())


def test_a_missing_library_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ValidationError, match=r"(?s)needs Pillow.*pip install .*'pillow>="):
        read(b"?")
    with pytest.raises(ValidationError, match=r"(?s)needs PyAV.*pip install 'av>="):
        read_sound(b"?", 16000, Limits())


@pytest.mark.full
def test_the_libraries_are_not_imported_until_needed():
    script = "import sys, firstlight.frontend.media.decoding; print({'av', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
