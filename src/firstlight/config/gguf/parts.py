"""Which files make up a GGUF model, and their headers as one."""

import re
from collections.abc import Callable, Iterable
from dataclasses import MISSING
from pathlib import Path, PurePath
from typing import Any

from firstlight.config.gguf.header import Array, File, Header, TensorInfo, damaged, open_file, read_header
from firstlight.config.model_config import ModelConfig
from firstlight.exceptions import ModelError
from firstlight.log import printable, quote
from firstlight.readers import Reader

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_MOST_LISTED = 30


def split_selector(name: str) -> tuple[str, str | None]:
    """From `org/model:Q4_K_M` to the model and the quantization."""
    match = re.fullmatch(r"(.+):([A-Za-z][\w-]*)", name)
    return (match[1], match[2]) if match else (name, None)


def parts_of(filename: str) -> list[str]:
    """All the files of a split model, from the name of any."""
    count = int(match[2]) if (match := _PART.search(filename)) else 0
    return [_PART.sub(rf"-{number:05}-of-\2", filename) for number in range(1, count + 1)] or [filename]


def choose_file(place: str, filenames: Iterable[str], selector: str | None) -> str | None:
    """The one model among a folder's or a repository's GGUF files that the selector names. None if there is none."""
    models = sorted({_PART.sub(r"-00001-of-\2", name) for name in filenames if "mmproj" not in PurePath(name).name})
    ending = re.compile(rf"(^|[-._/]){re.escape(selector or '')}\.gguf$", re.IGNORECASE)
    chosen = [name for name in models if selector is None or ending.search(_PART.sub("", name))]
    if len(chosen) == 1 or (not models and selector is None):
        return next(iter(chosen), None)
    listed = chosen or models
    names = printable(", ".join(listed[:_MOST_LISTED])) + ", ..." * (len(listed) > _MOST_LISTED)
    raise ModelError(
        f"{quote(place)} has {len(chosen) or 'no'} GGUF models" + (f" in {quote(selector)}" if selector else ""),
        note=f"it has {names}" if names else None,
        hint=f"name one, as in `{printable(str(PurePath(place, listed[0])))}`" if listed else "check the name",
        kind="model-path-not-found",
    )


class Gguf:
    """A model's metadata, which its first part has, and the tensors of all its parts."""

    def __init__(self, folder: Path, filename: str, open_remote: Callable[[str], File] | None = None) -> None:
        """`open_remote` takes the name of a part that has not been downloaded to the folder yet."""
        self.folder = folder
        self.headers: dict[str, Header] = {}  # by filename
        for name in parts_of(filename):
            file = open_remote(name) if open_remote and not (folder / name).exists() else open_file(folder / name)
            self.headers[name] = read_header(file)
        self.path = folder / next(iter(self.headers))
        first = next(iter(self.headers.values()))
        self.name, self.metadata = first.file.name, first.metadata
        self.tensors: dict[str, tuple[str, TensorInfo]] = {}  # each with its part's filename
        for number, (part, header) in enumerate(self.headers.items()):
            self._check_is_part(header.file.name, header.metadata, number)
            if twice := self.tensors.keys() & header.tensors.keys():
                raise damaged(header.file.name, f"{quote(min(twice))} is in an earlier part too")
            self.tensors |= {name: (part, tensor) for name, tensor in header.tensors.items()}

    def get(self, key: str, reader: Reader, default: Any = MISSING) -> Any:
        if default is MISSING and key not in self.metadata:
            raise damaged(self.name, f"it has no `{key}`")
        return ModelConfig(self.metadata, self.name).get(key, reader, default)

    def items(self, key: str, kind: type, count: int | None = None) -> list[Any]:
        """The list under a key, of that many items of that kind."""
        array = self.metadata.get(key)
        items = array.decode() if isinstance(array, Array) and count in (None, array.count) else None
        if items is None or (items and type(items[0]) is not kind):
            wanted = f"{'' if count is None else f'{count} '}items of the type {kind.__name__}"
            raise damaged(self.name, f"`{key}` is {'absent' if array is None else quote(array)}, and needs {wanted}")
        return items

    def _check_is_part(self, name: str, metadata: dict[str, Any], number: int) -> None:
        own_number, count = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if (own_number, count) != (number, len(self.headers)):
            raise ModelError(
                f"{name} is part {quote(own_number + 1 if type(own_number) is int else own_number)} of {quote(count)}, "
                f"and its name says {number + 1} of {len(self.headers)}",
                hint="keep all parts in one folder, under their own names, which end like `-00001-of-00003.gguf`",
            )
