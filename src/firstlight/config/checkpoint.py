"""Finds and checks a model's tensors, from the safetensors headers alone.

The headers are read here rather than by the safetensors library because the loader needs offsets,
to stream a tensor in pieces, and errors need the numbers.
"""

import math
import os
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Annotated

import msgspec

from firstlight.config.source import OnDownload, Source
from firstlight.config.text_files import read_json, read_text, refuse_lfs_pointer, unreadable
from firstlight.exceptions import ModelError
from firstlight.log import quote

Rename = Callable[[str], str | None]  # from a tensor's name in the checkpoint to the model's; None skips it

FLOATS = ("float32", "float16", "bfloat16")
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "int8": 1, "int32": 4, "int64": 8}
_DTYPES = dict(zip(("F32", "F16", "BF16", "F8_E4M3", "I8", "I32", "I64"), DTYPE_BYTES, strict=True))
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class StoredTensor(msgspec.Struct, frozen=True, array_like=True, tag="plain"):
    path: str
    offset: int
    dtype: str
    shape: tuple[int, ...]
    stamp: tuple[int, int]  # of the file, when its header was read
    # Of a GGUF file's q and k: the size of a head whose rows are stored as pairs, one from each of its halves.
    paired_rows: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]  # as many axes as torch takes
    data_offsets: tuple[_Count, _Count]


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    """An engine that restarts days later must not read a replaced file at the old offsets."""
    return status.st_size, status.st_mtime_ns


def weight_files(source: Source, rename: Rename) -> list[str]:
    """Those that hold a tensor which is not skipped."""
    return _shards(_read_index(source, rename))


def file_that_lacks(source: Source, part: str) -> str | None:
    """The index or the single file, if it is at hand and lists no tensor with this in its name."""
    if (source.folder / _INDEX).exists():
        return None if part in read_text(source.folder / _INDEX) else _INDEX
    path = source.folder / _SINGLE
    return _SINGLE if path.is_file() and not any(part in name for name in read_header(path)) else None


def find_tensors(source: Source, rename: Rename, on_download: OnDownload | None = None) -> dict[str, StoredTensor]:
    """Every tensor that is not skipped, by its name in the checkpoint. An index says which file's copy counts."""
    files = _read_index(source, rename)
    shards = _shards(files)
    source.fetch(shards, on_download)
    if files is None:
        if not (source.folder / _SINGLE).is_file():
            raise ModelError(
                f"{quote(source.name)} has no {_SINGLE} and no {_INDEX}",
                note="only safetensors weights are read: .bin and .pt files can run code",
                hint="load it with transformers and call `save_pretrained`, or pass `--load-format dummy`",
            )
        return {name: tensor for name, tensor in read_header(source.folder / _SINGLE).items() if rename(name)}

    headers = {}
    for shard in shards:
        if not os.path.isfile(source.folder / shard):
            raise ModelError(
                f"the weight file {quote(shard)} is missing from {source.folder}",
                note=f"it is one of the {len(shards)} that {_INDEX} names",
                hint="download the model again",
                kind="corrupt-weights",
            )
        headers[shard] = read_header(source.folder / shard)
    for name, shard in files.items():
        if name not in headers[shard]:
            raise _damaged(source.folder / shard, f"the index puts {quote(name)} in it, but it is not there")
    return {name: headers[shard][name] for name, shard in files.items()}


def _read_index(source: Source, rename: Rename) -> dict[str, str] | None:
    path = source.folder / _INDEX
    if not path.exists():
        return None
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not _are_inside(list(files.values())):
        raise ModelError(f"{path} has no `weight_map` from tensor names to files of the model")
    return {name: file for name, file in files.items() if rename(name)}


def _shards(files: dict[str, str] | None) -> list[str]:
    return [_SINGLE] if files is None else sorted(set(files.values()))


def _are_inside(names: list[str]) -> bool:
    if not all(isinstance(name, str) for name in names):
        return False
    return not any(path.is_absolute() or ".." in path.parts for path in map(PurePath, set(names)))


def _damaged(path: Path, evidence: str) -> ModelError:
    copies = " and the file it links to" if path.is_symlink() else ""
    return ModelError(
        f"the weight file {path} is damaged",
        note=evidence,
        hint=f"delete it{copies}, and download it again",
        kind="corrupt-weights",
    )


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        size, _ = stamp = stamp_of(path.stat())
        with path.open("rb") as file:
            head = file.read(1024)
            refuse_lfs_pointer(path, head)
            start = 8 + int.from_bytes(head[:8], "little")
            if start > min(size, _MAX_HEADER_BYTES):
                raise _damaged(path, f"it has {size:,} bytes, and its header alone claims {start:,}")
            file.seek(8)
            raw = msgspec.json.decode(file.read(start - 8), type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(text, type=_Entry) for name, text in raw.items()}
    except OSError as error:
        raise unreadable(path, error) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(path, f"its header of {start - 8:,} bytes cannot be read: {error}") from None

    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        first, last = entry.data_offsets
        tensor = StoredTensor(str(path), start + first, _DTYPES.get(entry.dtype, entry.dtype), entry.shape, stamp)
        if first != end or (entry.dtype in _DTYPES and last - first != tensor.nbytes):
            raise _damaged(path, f"{quote(name)} of shape {entry.shape} does not fit bytes {first} to {last}")
        tensors[name], end = tensor, last
    if start + end != size:
        raise _damaged(path, f"it has {size:,} bytes, and its header describes {start + end:,}")
    return tensors
