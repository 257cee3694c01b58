"""Large inputs that take little work to make."""

import io
import json
import struct
import wave
import zlib

from PIL import Image

KI, MI = 2**10, 2**20


def with_raw(fields, raw):
    """The JSON of `fields`, with `raw` in place of the string "RAW"."""
    return json.dumps(fields).encode().replace(b'"RAW"', raw)


def array_of(item, count):
    return b"[" + (item + b",") * (count - 1) + item + b"]"


def words(count):
    return ("once upon a time " * (count // 17 + 1))[:count]


def png(width, height):
    """Black, at one bit a pixel."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = zlib.compress(bytes((1 + -(-width // 8)) * height), 1)
    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def jpeg(num_scans):
    """Its last scan is repeated."""
    Image.new("L", (2048, 2048)).save(file := io.BytesIO(), "JPEG", progressive=True)
    data = file.getvalue()
    last = data[data.rindex(b"\xff\xda") : -2]
    return data[:-2] + last * (num_scans - data.count(b"\xff\xda")) + data[-2:]


def wav(num_frames, rate, channels=1, width=1):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((channels, width, rate, 0, "NONE", ""))
        writer.writeframes(bytes(num_frames * channels * width))
    return file.getvalue()
