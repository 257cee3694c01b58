"""The bytes of a GGUF header. What is accepted can be decoded, and its tensors lie apart and inside the file."""

import itertools
import math
import struct

from firstlight.config.gguf.formats import FORMATS
from firstlight.config.gguf.header import Array, File, read_header
from firstlight.exceptions import ModelError
from tests.fuzz.properties import refusing
from tests.fuzz.targets.gguf_models import encode_header

COVERS = ("firstlight.config.gguf.header",)
RUNS = 10000
WORDS = [b"general.alignment", *(struct.pack("<Q", number) for number in (0, 1, 32, 2**21, 2**26, 2**63, 2**64 - 1))]
WORDS += [struct.pack("<I", kind) for kind in range(14)]
_DATA_BYTES = 4096


def seeds(_):
    metadata = {"general.alignment": 64, "a": "é", "b": 0.5, "c": True, "d": ["x", ""], "e": [1, 2]}
    tensors = {"one": [0, 4], "two": [8, 2, 32], "three": [12, 1, 1, 256]}
    return [encode_header(metadata, tensors)[0], encode_header({}, {})[0]]


def check(data):
    whole = data + bytes(_DATA_BYTES)
    with refusing(ModelError):
        header = read_header(File("fuzzed", len(whole), lambda offset, count: whole[offset : offset + count]))
        for value in header.metadata.values():
            assert not isinstance(value, Array) or len(value.decode()) == value.count
        places = sorted(
            (tensor.offset, tensor.offset + math.prod(tensor.shape) // format.values * format.nbytes)
            for tensor in header.tensors.values()
            if (format := FORMATS.get(tensor.type))
        )
        edges = [24, *itertools.chain(*places), len(whole)]
        assert edges == sorted(edges)
