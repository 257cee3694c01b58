"""Each limit that the docs state for a file, at the limit and far past it, in a process under caps."""

import gzip
import itertools
import os
import re
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from tests.fuzz.documents import LLAMA, write_folder
from tests.limits.caps import CPU_S, capped
from tests.limits.inputs import KI, MI, wav

pytestmark = pytest.mark.full


class Sparse(NamedTuple):
    """A file that is mostly a hole, which reads as zeros."""

    head: bytes
    size: int
    tail: bytes = b""


def gguf(entries, keys=0, tensors=0, more=4 * MI):
    head = b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + entries
    return Sparse(head, len(head) + more)


def named(count, rest):
    """No more are written than could be read."""
    return b"".join(struct.pack("<Q", 6) + b"%06d" % index + rest(index) for index in range(min(count, 64 * KI)))


def gguf_header(size):
    return gguf(named(1, lambda _: struct.pack("<IQ", 8, size - 50)), keys=1, more=size)


def gguf_list(count):
    return gguf(named(1, lambda _: struct.pack("<IIQ", 9, 8, count)), keys=1, more=8 * count)


def safetensors(size):
    if size > 10**8:
        return Sparse(size.to_bytes(8, "little"), size + 8)
    entry = b'"%0200d":{"dtype":"I8","shape":[0],"data_offsets":[0,0]}'
    header = b"{%b}" % b",".join(entry % index for index in range(size // (len(entry % 0) + 1) - 1))
    return len(header).to_bytes(8, "little") + header


def many_axes(count):
    header = b'{"a":{"dtype":"I8","shape":[%b1],"data_offsets":[0,0]}}' % (b"9999999999," * (count - 1))
    return len(header).to_bytes(8, "little") + header


def aliases(count):
    """Each level holds ten of the one before."""
    levels = [f"  a{i}: &a{i} [{', '.join([f'*a{i - 1}' if i else '0'] * 10)}]" for i in range(len(str(count)) - 1)]
    return "\n".join(["hf_overrides:", *levels]).encode()


def adapter(rank, padding=0):
    factor = "base_model.model.model.layers.0.self_attn.q_proj.lora_%s.weight"
    tensors = {factor % "A": ["F16", rank, 32], factor % "B": ["F16", 32, rank]}
    config = {"r": rank, "notes": "a" * padding}
    return {"model/config.json": LLAMA, "adapter_config.json": config, "adapter_model.safetensors": tensors}


def packed_log(size):
    member = gzip.compress(b"INFO 01-02 03:04:05 [loggers.py:1] Running: 0 reqs, Waiting: 0 reqs\n".ljust(128) * 8 * KI)
    return member * (size // MI)


def batch(size):
    start, line = (
        b'{"custom_id": "long", "url": "/score", "body": {"a": "',
        b'{"custom_id": "b", "url": "/score", "body": {}}',
    )
    if size > 256 * MI:
        return Sparse(start, size, b"\n" + line)
    return start + b"a" * (size - len(start) - 3) + b'"}}\n' + line


class Limit(NamedTuple):
    reader: str  # a function in reader.py
    make: Callable[[int], bytes | Sparse | dict]
    at: int
    past: int
    answer: str
    refusal: str


LIMITS = {
    "GGUF header": Limit("gguf", gguf_header, 64 * MI, 2**36, "read 1", "limit of 64.0 MiB"),
    "GGUF keys": Limit(
        "gguf", lambda n: gguf(named(n, lambda _: bytes(5)), keys=n), 64 * KI, 2**62, "read 65536", "at most 65,536"
    ),
    "GGUF tensors": Limit(
        "gguf",
        lambda n: gguf(named(n, lambda index: struct.pack("<IQIQ", 1, 8, 0, 32 * index)), tensors=n),
        *(64 * KI, 2**62, "read 65536", "at most 65,536"),
    ),
    "GGUF list": Limit("gguf", gguf_list, 2 * MI, 2**32, "read 2097152", "at most 2,097,152"),
    "safetensors header": Limit("safetensors", safetensors, 10**8, 2**36, r"read \d{6}", "header alone claims"),
    "safetensors axes": Limit("safetensors", many_axes, 64, MI, "does not fit", "cannot be read"),
    "options file": Limit(
        "options",
        lambda size: b"chat_template: " + b"a" * (size - 15) if size <= MI else Sparse(b"", size),
        *(MI, 2**36, "read 2", "limit of 1.0 MiB"),
    ),
    "options file's values": Limit("options", aliases, 10**4, 10**30, "read 2", "65,536 values"),
    "adapter's rank": Limit("adapter", adapter, 512, 256 * KI, "read 512", "its rank is 262144"),
    "adapter's config": Limit("adapter", lambda n: adapter(8, n - 50), 4 * MI, 64 * MI, "read 8", "over the limit"),
    "gzip log": Limit("log", packed_log, 128 * MI, 2**34, r"read \('truncated',\)", "only its first 128 MiB"),
    "batch line": Limit("batch", batch, 256 * MI, 512 * MI, r"\['long', 'b'\]", r"\['line_too_long', 'b'\]"),
    "recording's bytes": Limit(
        "sound",
        lambda size: wav(size // 8 - 6, 16000, 2, 4) if size <= 256 * MI else Sparse(b"", size),
        *(256 * MI, 512 * MI, "read 33554426", "limit of 256.0 MiB"),
    ),
    "recording's length": Limit(
        "sound", lambda seconds: wav(1000 * seconds, 1000), 10800, 10**5, "read 172800000", "10,800 seconds"
    ),
    "recording's rate": Limit("sound", lambda rate: wav(768000, rate), 768000, 2**30, "read 16000", "to 768,000"),
    "recording's channels": Limit("sound", lambda n: wav(1600, 16000, n), 64, 500, "read 1600", "limit is 64"),
}  # fmt: skip


def write(path, content):
    if isinstance(content, dict):
        write_folder(path, content, content)
    elif isinstance(content, Sparse):
        path.write_bytes(content.head)
        os.truncate(path, content.size)
        with path.open("ab") as file:
            file.write(content.tail)
    else:
        path.write_bytes(content)


@pytest.mark.parametrize(("name", "side"), list(itertools.product(LIMITS, CPU_S)))
def test_a_file_is_read_or_refused(name, side, tmp_path):
    limit, path = LIMITS[name], tmp_path / "input"
    write(path, limit.make(getattr(limit, side)))
    command = [sys.executable, Path(__file__).with_name("reader.py"), limit.reader]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with child, capped(name, side, psutil.Process(child.pid)):
        print(path, file=child.stdin, flush=True)
        answer = child.stdout.readline()
        assert answer, f"it ended with status {child.wait()}"
    if path.is_file():
        path.unlink()
    assert re.search(limit.answer if side == "at" else limit.refusal, answer), answer[:500]
    assert len(answer) < 2000
