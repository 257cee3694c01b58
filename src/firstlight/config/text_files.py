"""Reads text files as people save them: with a byte-order mark, in UTF-16, with CRLF."""

import json
from pathlib import Path
from typing import Any

from firstlight.exceptions import ModelError

LFS_POINTER = b"version https://git-lfs"


def unreadable(path: Path | str, error: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {error.strerror}")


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


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        refuse_lfs_pointer(path, data[:1024])
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeDecodeError as error:
        raise ModelError(
            f"{path} is not text: byte {error.start:,} is not valid {error.encoding}", hint="save it as UTF-8"
        ) from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The JSON object in a file. An optional file that is absent reads as empty."""
    if optional and not path.exists():
        return {}
    try:
        found = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON", note=str(error), hint="mend the file, or download it again"
        ) from None
    if not isinstance(found, dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(found).__name__}")
    return found
