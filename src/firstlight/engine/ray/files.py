"""A config names files by the front's paths. These find the same files on a node, and put its paths in."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, structs

from firstlight.config.checkpoint import StoredTensor, stamp_of
from firstlight.config.engine_config import EngineConfig
from firstlight.config.options import EngineOptions
from firstlight.config.source import OnDownload, Source
from firstlight.config.text_files import unreadable
from firstlight.exceptions import ModelError

_NUM_SAMPLES, _SAMPLE_BYTES = 64, 2**16
_Value = TypeVar("_Value")


class Wanted(Struct, frozen=True):
    path: str  # the front's
    fingerprint: bytes
    repository: str | None = None  # if it is from the hub, with:
    commit: str | None = None
    filename: str = ""


class Found(Struct, frozen=True):
    path: str
    stamp: tuple[int, int]


def fingerprint(path: str) -> bytes:
    """Of a file's size and up to 4 MiB of it. Two fine-tunes of one model have the same sizes and headers."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(b"%d:" % size)
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.digest()


def paths_in(config: EngineConfig) -> set[str]:
    paths: set[str] = set()

    def note(tensor: StoredTensor) -> StoredTensor:
        paths.add(tensor.path)
        return tensor

    for stored in (config.weights.tensors or {}).values():
        _each_tensor(stored, note)
    return paths | set(filter(None, (config.vocabulary.tokenizer_file, _hosted_config(config))))


def describe_file(path: str, sources: Iterable[Source]) -> Wanted:
    try:
        wanted = Wanted(path, fingerprint(path))
    except OSError as error:
        raise unreadable(path, error) from None
    for source in sources:
        if source.commit and Path(path).is_relative_to(source.folder):
            filename = str(Path(path).relative_to(source.folder))
            return Wanted(path, wanted.fingerprint, source.place, source.commit, filename)
    return wanted


def find_files(files: Sequence[Wanted], options: EngineOptions, on_download: OnDownload) -> dict[str, Found]:
    """On a node: at the front's path if it is there, and otherwise from the hub."""
    paths = {file.path: file.path for file in files}
    absent = [file for file in files if file.repository and not os.access(file.path, os.R_OK)]
    for repository, commit in {(file.repository or "", file.commit) for file in absent}:
        names = {file.path: file.filename for file in absent if (file.repository, file.commit) == (repository, commit)}
        source = Source(repository, commit, options)
        source.fetch(names.values(), on_download)
        if options.trust_remote_code:
            source.fetch_code()
        paths |= {path: str(source.folder / name) for path, name in names.items()}
    return {file.path: _check(paths[file.path], file) for file in files}


def relocated(config: EngineConfig, found: Mapping[str, Found]) -> EngineConfig:
    def move(tensor: StoredTensor) -> StoredTensor:
        return structs.replace(tensor, path=found[tensor.path].path, stamp=found[tensor.path].stamp)

    weights, vocabulary, spec = config.weights, config.vocabulary, config.spec
    if weights.tensors is not None:
        tensors = {name: _each_tensor(stored, move) for name, stored in weights.tensors.items()}
        weights = structs.replace(weights, tensors=tensors)
    if vocabulary.tokenizer_file is not None:
        vocabulary = structs.replace(vocabulary, tokenizer_file=found[vocabulary.tokenizer_file].path)
    if path := _hosted_config(config):
        spec = structs.replace(spec, settings={**spec.settings, "folder": os.path.dirname(found[path].path)})
    return structs.replace(config, weights=weights, vocabulary=vocabulary, spec=spec)


def _hosted_config(config: EngineConfig) -> str | None:
    """transformers reads the model's folder itself."""
    return os.path.join(config.spec.settings["folder"], "config.json") if config.spec.is_hosted else None


def _each_tensor(value: _Value, change: Callable[[StoredTensor], StoredTensor]) -> _Value:
    if isinstance(value, StoredTensor):
        return change(value)  # type: ignore[return-value]
    if isinstance(value, Struct):  # a quantized matrix of any kind
        parts = {name: _each_tensor(part, change) for name, part in structs.asdict(value).items()}
        return structs.replace(value, **parts)
    return value


def _check(path: str, wanted: Wanted) -> Found:
    try:
        stamp, is_same = stamp_of(os.stat(path)), fingerprint(path) == wanted.fingerprint
    except OSError as error:
        raise ModelError(
            f"cannot read {path}: {error.strerror}",
            hint="put the model at the same path on every node, or name one on the hub, which each node fetches",
            kind="model-path-not-found",
        ) from None
    if not is_same:
        raise ModelError(
            f"{path} differs from the file on the machine where firstlight was started",
            hint="copy or download the model again on that node",
            kind="corrupt-weights",
        )
    return Found(path, stamp)
