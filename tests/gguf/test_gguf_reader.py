"""The header of a GGUF file: whole, cut short, and with any bytes changed."""

import os
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.config.gguf.formats import FORMATS, name_of_type
from firstlight.config.gguf.header import MAX_HEADER_BYTES, Array, File, open_file, read_header
from firstlight.config.gguf.parts import Gguf
from firstlight.config.gguf.settings import read_config, read_generation_config
from firstlight.config.gguf.tensors import GgufTensors
from firstlight.exceptions import ModelError
from firstlight.frontend.tokenizer import Tokenizer


def in_memory(data, size=None):
    """Zeros follow the data, up to `size`."""

    def read(offset, count):
        return data[offset : offset + count].ljust(count, b"\0")

    return File("made-up.gguf", size or len(data), read)


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def tensor(name, inputs, kind=0, offset=0):
    return text(name) + struct.pack("<IQIQ", 1, inputs, kind, offset)


def test_it_reads_what_the_gguf_package_reads(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(256)
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = "é\n" if kind.name == "STRING" else -2 if kind.name.startswith(("INT", "FLOAT")) else 1
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    for number, format in FORMATS.items():
        writer.add_tensor(
            format.name, np.zeros((3, 2 * format.nbytes), np.uint8), raw_dtype=gguf.GGMLQuantizationType(number)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    ours, oracle = read_header(open_file(path)), gguf.GGUFReader(path)
    values = {key: value.decode() if isinstance(value, Array) else value for key, value in ours.metadata.items()}
    assert values == {key: field.contents() for key, field in oracle.fields.items() if not key.startswith("GGUF.")}
    expected = {each.name: (each.tensor_type, tuple(each.shape[::-1]), each.data_offset) for each in oracle.tensors}
    assert ours.tensors == expected
    assert all(gguf.GGML_QUANT_SIZES[number] == format[1:3] for number, format in FORMATS.items())
    assert all(name_of_type(kind) in (kind.name, f"type {kind.value}") for kind in gguf.GGMLQuantizationType)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<!DOCTYPE html>", "is not a GGUF file\nnote: .* starts with b'<!DO'"),
        (start(version=1), "of version 1, which is not supported"),
        (start(version=3 << 24), "big-endian"),
        (start(tensors=2**63), "claims 9,223,372,036,854,775,808 tensors"),
        (start(keys=2**20), "claims 1,048,576 keys"),
        (start(keys=1) + struct.pack("<Q", 2**64 - 1), "its header alone claims"),
        (start(keys=1) + struct.pack("<Q", MAX_HEADER_BYTES), "longer than the limit of 64"),
        (start(keys=1) + text(b"a") + struct.pack("<IIQ", 9, 8, 2**32), "4,294,967,296 items in a list"),
        (start(keys=1) + text(b"a") + struct.pack("<IIQQ", 9, 8, 2, 2**63), "its header alone claims"),
        (start(keys=1) + text(b"a") + struct.pack("<IIQ", 9, 9, 1), "unknown type 9"),
        (start(keys=2), "the key '' twice"),
        (start(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "alignment is 0"),
        (start(1) + text(b"a") + struct.pack("<I", 2**31), "axes for a tensor"),
        (start(1) + tensor(b"a", 48, kind=8), r"shape \(48,\), which Q8_0 cannot hold"),
        (start(1) + tensor(b"a", 2**62), "its header describes"),
        (start(2) + tensor(b"a", 16) + tensor(b"b", 16, offset=32), "'b' overlaps"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_false_claim_is_refused_before_anything_is_done_for_it(data, message):
    with pytest.raises(ModelError, match=message):
        read_header(in_memory(data, size=2**40))


def test_a_file_that_is_cut_anywhere_is_refused(tiny_file):
    data = tiny_file.read_bytes()
    for size in (*range(40), *range(40, 12_000, 307), len(data) // 2, len(data) - 32):
        with pytest.raises(ModelError, match=f"it has {size:,} bytes") as failure:
            read_header(in_memory(data[:size]))
        assert failure.value.kind == "corrupt-weights"


def test_what_stands_in_for_a_file_is_named(tmp_path):
    (tmp_path / "lfs.gguf").write_text("version https://git-lfs.github.com/spec/v1\nsize 5000\n")
    os.mkfifo(tmp_path / "pipe.gguf")
    for name, message in {"lfs": "Git LFS pointer", "pipe": "not a regular file"}.items():
        with pytest.raises(ModelError, match=message):
            open_file(tmp_path / f"{name}.gguf")


@settings(max_examples=60)
@given(seed=st.integers(0, 2**32))
def test_changed_bytes_give_a_model_or_an_error_about_it(tiny_file, seed):
    data, rng = bytearray(tiny_file.read_bytes()), np.random.default_rng(seed)
    tokens, types = data.index(b"tokenizer.ggml.tokens"), data.index(b"tokenizer.ggml.bos")
    low, high = [(0, tokens), (tokens, types), (types, types + 2200)][seed % 3]
    for place in rng.integers(low, high, size=2):
        data[place] = rng.choice([0, 1, 2, 8, 9, 255, data[place] ^ 1])
    with suppress(ModelError):
        file = Gguf(tiny_file.parent, "absent.gguf", lambda _: in_memory(bytes(data)))
        read_config(file)
        read_generation_config(file)
        GgufTensors(file).locate(64, integer=True, downloaded=False)
        Tokenizer(file).encode("once upon a time é", add_special_tokens=True)
