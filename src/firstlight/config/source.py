"""Where a model's files come from: a folder, a GGUF file, or the Hugging Face hub."""

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from firstlight.config.gguf.header import is_gguf
from firstlight.config.gguf.parts import Gguf, choose_file, split_selector
from firstlight.config.options import EngineOptions
from firstlight.config.text_files import user_path
from firstlight.exceptions import ModelError
from firstlight.log import quote

if TYPE_CHECKING:
    from firstlight.config.hub import Repository

OnDownload = Callable[[int, int], None]  # takes the bytes fetched, and the bytes to fetch in all


class Source:
    """`folder` holds the small files from the start. Weights come only when `fetch` asks for them."""

    def __init__(self, name: str, revision: str | None, options: EngineOptions, *, wants: str = ".safetensors") -> None:
        """A GGUF file that `name` does not point to is taken only where no file's name ends in `wants`."""
        self.name = name
        self._wants = wants
        self._hub: Repository | None = None
        self._filename: str | None = None
        try:
            self.place, self._selector = (name, None) if user_path(name).exists() else split_selector(name)
            path = user_path(self.place)
            is_local = path.exists() or _is_a_path(self.place)
        except OSError as error:
            raise ModelError(f"cannot open {quote(name)}: {error.strerror}", kind="model-path-not-found") from None
        if not is_local:
            from firstlight.config import hub  # slow to import, and a folder needs none of it

            if self.place.count("/") > 1:
                owner, repository, self._filename = self.place.split("/", 2)
                self.place = f"{owner}/{repository}"
            self._hub = hub.Repository(self.place, revision, options)
            self.folder = self._hub.folder
        elif path.is_dir():
            self.folder = path.absolute()
        elif path.exists() and is_gguf(path) and self._selector is None:
            self.folder, self._filename = path.absolute().parent, path.name
        else:
            raise _no_model_at(path, name)

    @property
    def commit(self) -> str | None:
        """Of a model on the hub."""
        return self.folder.name if self._hub else None

    @property
    def names_gguf(self) -> bool:
        return bool(self._filename or self._selector)

    @cached_property
    def gguf(self) -> Gguf | None:
        """If the model is a GGUF file, the others in `folder` are not its own. Only headers are downloaded for this."""
        if not self.names_gguf and self._list_files(self._wants):
            return None
        filename = self._filename or choose_file(self.place, self._list_files(".gguf"), self._selector)
        return Gguf(self.folder, filename, self._hub.open if self._hub else None) if filename else None

    def check_download(self, filenames: Iterable[str]) -> int:
        """The bytes that `fetch` would download. Raises if they are out of reach, or the disk has no room."""
        return sum(self._hub.plan_download(filenames).values()) if self._hub else 0

    def fetch_code(self) -> None:
        if self._hub is not None:
            self.fetch(self._hub.list_files(".py"))

    def fetch(self, filenames: Iterable[str], on_download: OnDownload | None = None) -> None:
        """Brings into `folder` those of these files that the model has."""
        if self._hub is not None:
            self._hub.download(self._hub.plan_download(filenames), on_download or (lambda done, total: None))

    def _list_files(self, suffix: str) -> list[str]:
        if self._hub is not None:
            return self._hub.list_files(suffix)
        patterns = [f"*{suffix}", f"*/*{suffix}"] if self._selector else [f"*{suffix}"]
        return [str(path.relative_to(self.folder)) for pattern in patterns for path in self.folder.glob(pattern)]


def _is_a_path(name: str) -> bool:
    """For a name that does not exist here. The hub's are `org/model` and `org/model/file.gguf`."""
    if name.startswith(("/", ".", "~")) or ".." in name.split("/"):
        return True
    if name.lower().endswith(".gguf"):
        return "/" not in name or Path(name.partition("/")[0]).is_dir()
    return name.count("/") > 1


def _no_model_at(path: Path, name: str) -> ModelError:
    hint = "pass a folder that holds config.json, a GGUF file, or a hub id such as `org/model`"
    if path.exists():
        return ModelError(f"{name} is a file, not a model", hint=hint, kind="model-path-not-found")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    return ModelError(
        f"there is no {'file' if is_gguf(path) else 'folder'} {quote(name)}",
        note=f"the nearest that exists is {nearest}",
        hint=hint,
        kind="model-path-not-found",
    )
