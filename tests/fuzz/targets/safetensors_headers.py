"""A safetensors header, against the format's own library. The file has as many bytes after it as the last offset."""

import json
import re
from pathlib import Path

import safetensors

from firstlight.config.checkpoint import DTYPE_BYTES, read_header
from firstlight.exceptions import ModelError
from tests.fuzz.properties import refusing

COVERS = ("firstlight.config.checkpoint",)
RUNS = 5000
WORDS = ['"dtype":', '"shape":', '"data_offsets":', '"__metadata__":', '"F32"', '"BF16"', '"U8"', "[0,0]", "[]", "null"]
WORDS += [",0", ",4294967296", "18446744073709551616", "-1", "1.0", "\\ud800", "\\n", "{}"]


def seeds(_):
    tensors = {
        "b": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [4, 16]},
        "a": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
        "empty": {"dtype": "I8", "shape": [0, 5], "data_offsets": [16, 16]},
    }
    headers = [{"__metadata__": {"format": "pt"}} | tensors, {"a": tensors["a"]}, {}]
    return [json.dumps(header, separators=(",", ":")) for header in headers]


def check(data):
    size = max(map(int, re.findall(rb'offsets":\[\d{1,4},(\d{1,4})\]', data)), default=0)
    whole = len(data).to_bytes(8, "little") + data + bytes(index % 251 for index in range(size))
    (path := Path("model.safetensors")).write_bytes(whole)
    try:
        expected = dict(safetensors.deserialize(whole))
    except safetensors.SafetensorError:
        expected = None
    found = None
    with refusing(ModelError):
        found = read_header(path)
    if expected is not None:
        assert found is not None, "the library reads it"
        assert found.keys() == expected.keys()
    for name, tensor in (found or {}).items():
        if tensor.dtype in DTYPE_BYTES:
            stored = whole[tensor.offset : tensor.offset + tensor.nbytes]
            assert len(stored) == tensor.nbytes
            assert all(size < 2**63 for size in tensor.shape), "the engine cannot be sent this"
            assert expected is None or (list(tensor.shape), stored) == (expected[name]["shape"], expected[name]["data"])
