"""Reads text files as people save them: with a byte-order mark, in UTF-16, with CRLF."""

import json
import os
from pathlib import Path
from typing import Any

from firstlight.exceptions import ModelError
from firstlight.log import format_bytes
from firstlight.readers import check_json

LFS_POINTER = b"version https://git-lfs"
_MAX_BYTES = 2**29  # the largest tokenizers have under 100 MiB


def unreadable(path: Path | str, error: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {error.strerror}")


def user_path(name: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` raises for a user that does not exist, where a shell leaves the name."""
    return Path(os.path.expanduser(name))


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(LFS_POINTER):
        sizes = [line[5:] for line in head.splitlines() if line.startswith(b"size ") and line[5:].isdigit()]
        promised = f", and stands for a file of {int(sizes[0]):,} bytes" if sizes else ""
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself",
            note=f"it is {path.stat().st_size:,} bytes long{promised}",
            hint=f"run `git lfs install && git lfs pull` in {path.parent}",
            kind="corrupt-weights",
        )


def read_text(path: Path, max_bytes: int = _MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:  # a pipe has no size to ask for, and a device no end
            data = bytearray()
            while len(data) <= max_bytes and (piece := file.read(2**20)):
                data += piece
        if len(data) > max_bytes:
            raise ModelError(
                f"{path} is over the limit of {format_bytes(max_bytes)}", hint="check that it is the right file"
            )
        refuse_lfs_pointer(path, bytes(data[:1024]))
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeDecodeError as error:
        raise ModelError(
            f"{path} is not text: byte {error.start:,} is not valid {error.encoding}", hint="save it as UTF-8"
        ) from None
    except ValueError:
        raise ModelError(f"cannot read {path}: no file can have that name") from None


def read_json(path: Path, *, optional: bool = False, max_bytes: int = _MAX_BYTES) -> dict[str, Any]:
    """The JSON object in a file. An optional file that is absent reads as empty."""
    if optional and not os.path.exists(path):
        return {}
    try:
        found = check_json(json.loads(read_text(path, max_bytes)))
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON", note=str(error), hint="mend the file, or download it again"
        ) from None
    if not isinstance(found, dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(found).__name__}")
    return found
