"""Reads the metadata and the list of tensors at the start of a GGUF file, on disk or on the hub.

The `gguf` package takes seconds for a vocabulary, and believes every count that it reads. Here each count is checked
against the file's size and a limit before anything is done for it, and arrays are decoded only when they are asked for.
"""

import math
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from firstlight.config.gguf.formats import FORMATS
from firstlight.config.text_files import refuse_lfs_pointer, unreadable
from firstlight.exceptions import ModelError
from firstlight.log import format_bytes, quote

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 2**26  # a vocabulary of 262,144 tokens takes a quarter of this
_MAX_ENTRIES = 2**16  # of keys, and of tensors
_MAX_ITEMS = 2**21  # in an array
_FIRST_READ_BYTES = 2**21
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_read_length = struct.Struct("<Q").unpack_from


class File(NamedTuple):
    name: str  # for messages
    size: int
    read: Callable[[int, int], bytes]  # takes an offset and a count


class TensorInfo(NamedTuple):
    type: int
    shape: tuple[int, ...]  # the slowest axis first, as in torch; the file has them the other way round
    offset: int  # from the start of the file


@dataclass(frozen=True, repr=False)
class Array:
    type: int
    count: int
    data: bytes

    def __repr__(self) -> str:
        return f"a list of {self.count}"

    def decode(self) -> list[Any]:
        if self.type != _STRING:
            return list(struct.unpack(f"<{self.count}{_NUMBERS[self.type]}", self.data))
        data, texts, end = self.data, [], 0
        for _ in range(self.count):
            start = end + 8
            end = start + _read_length(data, end)[0]
            texts.append(data[start:end].decode(errors="replace"))
        return texts


@dataclass(frozen=True)
class Header:
    file: File
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def damaged(name: str, evidence: str) -> ModelError:
    return ModelError(
        f"the GGUF file {name} is damaged",
        note=evidence,
        hint="delete it, and download or convert it again",
        kind="corrupt-weights",
    )


def is_gguf(path: Path) -> bool:
    """By its name, or else by its first bytes: Ollama names its files by their hashes."""
    if path.suffix.lower() == ".gguf":
        return True
    try:
        return path.is_file() and open_file(path).read(0, len(MAGIC)) == MAGIC
    except ModelError:
        return False


def open_file(path: Path) -> File:
    def read(offset: int, count: int) -> bytes:
        try:
            with path.open("rb") as file:
                return os.pread(file.fileno(), count, offset)
        except OSError as error:
            raise unreadable(path, error) from None

    if not path.is_file():  # opening a pipe would wait for ever
        raise ModelError(f"{path} is missing, or is not a regular file", kind="model-path-not-found")
    refuse_lfs_pointer(path, read(0, 1024))
    return File(str(path), path.stat().st_size, read)


def read_header(file: File) -> Header:
    cursor = _Cursor(file)
    _check_kind(file, cursor)
    num_tensors, num_keys = cursor.count("tensors", _MAX_ENTRIES), cursor.count("keys", _MAX_ENTRIES)
    metadata = _named(file, "key", [(cursor.string(), cursor.value()) for _ in range(num_keys)])
    tensors = _named(file, "tensor", [(cursor.string(), cursor.tensor()) for _ in range(num_tensors)])
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(file.name, f"its alignment is {quote(alignment)}, which is no power of two")
    start = -(-cursor.position // alignment) * alignment
    tensors = {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}
    _check_places(file, tensors)
    return Header(file, metadata, tensors)


def _check_kind(file: File, cursor: "_Cursor") -> None:
    if (head := cursor.take(min(file.size, len(MAGIC)))) != MAGIC:
        raise ModelError(
            f"{file.name} is not a GGUF file",
            note=f"it has {file.size:,} bytes, and starts with {quote(head)} where {quote(MAGIC)} belongs",
            hint="download it again: an error page may have been saved in its place",
            kind="corrupt-weights",
        )
    if (version := cursor.number("I")) not in (2, 3):
        found = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise ModelError(
            f"the GGUF file {file.name} is {found}, which is not supported",
            hint="use a little-endian file of version 2 or 3",
        )


def _named(file: File, what: str, entries: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in entries:
        if name in found:
            raise damaged(file.name, f"it has the {what} {quote(name)} twice")
        found[name] = value
    return found


def _check_places(file: File, tensors: dict[str, TensorInfo]) -> None:
    """Of the types that can be read. The others are refused by whoever wants the weights."""
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if format := FORMATS.get(tensor.type):
            if 0 in tensor.shape or tensor.shape[-1] % format.values:
                raise damaged(file.name, f"{quote(name)} has the shape {tensor.shape}, which {format.name} cannot hold")
            if tensor.offset < end:
                raise damaged(file.name, f"{quote(name)} overlaps the tensor before it")
            end = tensor.offset + math.prod(tensor.shape) // format.values * format.nbytes
    if end > file.size:
        raise damaged(file.name, f"it has {file.size:,} bytes, and its header describes {end:,}")


class _Cursor:
    def __init__(self, file: File) -> None:
        self._file = file
        self._data = b""  # the start of the file
        self.position = 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        self._reach(self.position)
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise damaged(self._file.name, f"it claims {count:,} {what}, and at most {limit:,} are read")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _ARRAY:
            return self._array()
        return self.string() if kind == _STRING else self.number(self._code(kind))

    def tensor(self) -> TensorInfo:
        shape = [self.number("Q") for _ in range(self.count("axes for a tensor", 4, "I"))]
        return TensorInfo(self.number("I"), tuple(reversed(shape)) or (1,), self.number("Q"))

    def _array(self) -> Array:
        kind, count = self.number("I"), self.count("items in a list", _MAX_ITEMS)
        if kind != _STRING:
            return Array(kind, count, self.take(count * struct.calcsize(self._code(kind))))
        data, end = self._data, self.position
        for _ in range(count):
            if end + 8 > len(data):
                self._reach(end + 8)
                data = self._data
            end += 8 + _read_length(data, end)[0]
        return Array(kind, count, self.take(end - self.position))

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self._file.name, f"near byte {self.position:,} it has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _reach(self, end: int) -> None:
        file, have = self._file, len(self._data)
        if end <= have:
            return
        if end > file.size:
            raise damaged(file.name, f"it has {file.size:,} bytes, and its header alone claims {end:,} or more")
        if end > MAX_HEADER_BYTES:
            raise damaged(file.name, f"its header is longer than the limit of {format_bytes(MAX_HEADER_BYTES)}")
        self._data += file.read(have, min(max(end, 2 * have, _FIRST_READ_BYTES), file.size, MAX_HEADER_BYTES) - have)
        if len(self._data) < end:
            raise damaged(file.name, "it became shorter while it was being read")
