"""A model on the Hugging Face hub. Where the hub is out of reach, its cache stands in."""

import atexit
import errno
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from firstlight.config.gguf.header import File
from firstlight.config.options import EngineOptions
from firstlight.config.text_files import user_path
from firstlight.exceptions import FirstlightError, ModelError, ResourceError
from firstlight.log import format_bytes, logger, quote
from firstlight.redaction import redact

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*Pooling/config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
# How long the hub has to answer. A firewall that drops packets would otherwise stall us for minutes.
_PATIENCE_S, _PATIENCE_WITH_CACHE_S = 20, 3
_ELSEWHERE = "pass `--download-dir` a folder that you can write in, or set HF_HOME"


class Repository:
    def __init__(self, name: str, revision: str | None, options: EngineOptions) -> None:
        self._name = name
        self._cache = user_path(options.download_dir or constants.HF_HUB_CACHE)
        token = options.hf_token.strip() if isinstance(options.hf_token, str) else options.hf_token
        self._keywords: dict[str, Any] = {"cache_dir": self._cache, "token": token, "revision": revision}
        self._files: set[str] | FirstlightError  # those on the hub, or why it cannot be asked
        with self._errors():
            cached = self._cached()
        try:
            with self._errors():
                self.folder = self._update(cached)
        except FirstlightError as error:
            if cached is None:
                raise
            self.folder, self._files = cached, error
            if not constants.HF_HUB_OFFLINE:
                logger.info("using the cached copy of %s: %s", name, error.note or error.message)
        self._keywords["revision"] = self.folder.name  # the commit, so that all files belong together

    def list_files(self, suffix: str) -> list[str]:
        """Those in the cache, if the hub cannot be asked."""
        if isinstance(self._files, set):
            return [name for name in self._files if name.endswith(suffix)]
        return [str(path.relative_to(self.folder)) for path in self.folder.rglob(f"*{suffix}")]

    def open(self, filename: str) -> File:
        """For reading a little of a large file, before it is downloaded."""
        if isinstance(self._files, FirstlightError):
            raise self._files
        if filename not in self._files:
            raise ModelError(
                f"{quote(self._name)} has no file {quote(filename)}",
                hint=f"see its files at https://huggingface.co/{self._name}/tree/{self.folder.name}",
                kind="model-path-not-found",
            )
        with self._errors():
            return File(f"{self._name}/{filename}", self._size(filename), partial(self._read, filename))

    def plan_download(self, filenames: Iterable[str]) -> dict[str, int]:
        """The sizes of those that the hub has and the cache lacks, once it is sure that they fit."""
        absent = [name for name in filenames if not (self.folder / name).exists()]
        if not absent:
            return {}
        if isinstance(self._files, FirstlightError):
            raise self._files
        wanted = [name for name in absent if name in self._files]
        with self._errors(), tempfile.TemporaryFile(dir=self.folder), ThreadPoolExecutor(8) as pool:
            sizes = dict(zip(wanted, pool.map(self._size, wanted), strict=True))
            need, free = sum(sizes.values()), shutil.disk_usage(self.folder).free
        if need > free:
            raise ResourceError(
                f"the download of {quote(self._name)} does not fit on the disk",
                note=f"it takes {format_bytes(need)}, and {self._cache} has {format_bytes(free)} free",
                hint=f"free {format_bytes(need - free)} there, or pass `--download-dir` a folder with room",
                kind="disk-full",
            )
        return sizes

    def download(self, sizes: Mapping[str, int], report: Callable[[int, int], None]) -> None:
        done, total = 0, sum(sizes.values())

        class Counter(_NoBar):
            def update(self, n: float | None = 1) -> None:
                nonlocal done
                done += int(n or 0)
                report(min(done, total), total)

            def update_transfer(self, n: float | None = 1) -> None:
                """Having this method keeps the hub's client from counting bytes twice, on a second bar."""

            def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
                pass

        atexit.unregister(_remove_partial_files)
        atexit.register(_remove_partial_files)
        for name, size in sizes.items():
            report(done, total)
            end = done + size
            with self._errors():
                hf_hub_download(self._name, name, tqdm_class=Counter, **self._keywords)
            done = end

    def _size(self, filename: str) -> int:
        return get_hf_file_metadata(self._url(filename), token=self._keywords["token"], timeout=_PATIENCE_S).size or 0

    def _url(self, filename: str) -> str:
        return hf_hub_url(self._name, filename, revision=self.folder.name)

    def _read(self, filename: str, offset: int, count: int) -> bytes:
        wanted = {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
        headers, url = build_hf_headers(token=self._keywords["token"]) | wanted, self._url(filename)
        with (
            self._errors(),
            get_session().stream("GET", url, headers=headers, timeout=_PATIENCE_S, follow_redirects=True) as reply,
        ):
            hf_raise_for_status(reply)
            data, unwanted = bytearray(), 0 if reply.status_code == 206 else offset  # a mirror may ignore ranges
            for chunk in reply.iter_bytes():
                data += chunk[unwanted:]
                unwanted = max(0, unwanted - len(chunk))
                if len(data) >= count:
                    break
        return bytes(data[:count])

    def _cached(self) -> Path | None:
        try:
            folder = snapshot_download(
                self._name, local_files_only=True, allow_patterns="config.json", **self._keywords
            )
        except FileNotFoundError:
            return None
        return Path(folder)

    def _update(self, cached: Path | None) -> Path:
        patience = _PATIENCE_WITH_CACHE_S if cached else _PATIENCE_S
        api, revision = HfApi(token=self._keywords["token"]), self._keywords["revision"]
        info = _within(patience, lambda: api.model_info(self._name, revision=revision))
        self._files = {file.rfilename for file in info.siblings or ()}
        small = [name for name in self._files if any(fnmatch(name, pattern) for pattern in _SMALL_FILES)]
        if cached and cached.name == info.sha and all((cached / name).exists() for name in small):
            return cached
        folder = Path(snapshot_download(self._name, allow_patterns=_SMALL_FILES, tqdm_class=_NoBar, **self._keywords))
        folder.mkdir(parents=True, exist_ok=True)  # a repository of GGUF files may have no small one
        return folder

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except FirstlightError:
            raise
        except Exception as error:  # the hub's client lets its HTTP library's own errors through
            raise self._translate(error) from None

    def _translate(self, error: Exception) -> FirstlightError:
        name, log_in = quote(self._name), "run `hf auth login` or set HF_TOKEN"
        reason = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        reason = redact(reason, [token] if isinstance(token := self._keywords["token"], str) else [])
        if isinstance(error, errors.GatedRepoError):
            return ModelError(
                f"the model {name} is gated",
                hint=f"accept its terms at https://huggingface.co/{self._name}, then {log_in}",
                kind="gated-repo",
            )
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return ModelError(
                f"{name} is neither a folder nor a model on the Hugging Face hub",
                hint=f"check the spelling; for a private model, {log_in}",
                kind="model-path-not-found",
            )
        if isinstance(error, errors.RevisionNotFoundError):
            message = f"the model {name} has no such revision"
            return ModelError(message, hint="check `--revision`", kind="model-path-not-found")
        if _is_one_of(error, errno.ENOSPC, errno.EDQUOT):
            hint = "free some space, or pass `--download-dir` a folder with room"
            return ResourceError(f"the disk that holds {self._cache} is full", note=reason, hint=hint, kind="disk-full")
        if _is_one_of(error, errno.EACCES, errno.EROFS, errno.ENOTDIR):
            message = f"cannot write in the download folder {self._cache}"
            return ResourceError(message, note=reason, hint=_ELSEWHERE, kind="cache-not-writable")
        return ModelError(
            f"{name} is not a folder, and cannot be downloaded from the Hugging Face hub",
            note=reason,
            hint="check the spelling, the network, HF_TOKEN and HF_HUB_OFFLINE; or pass a folder that holds the model",
            kind="hub-unreachable",
        )


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    @classmethod
    def get_lock(cls) -> Any:
        return threading.RLock()  # tqdm's own is a semaphore in /dev/shm


def _remove_partial_files() -> None:
    """A download on a daemon thread is cut off at exit. With a random part in its name, no later one resumes it."""
    with suppress(psutil.Error, OSError):
        for file in psutil.Process().open_files():
            if re.fullmatch(r"\w+\.\w+\.incomplete", os.path.basename(file.path)):
                os.unlink(file.path)


def _is_one_of(error: Exception, *numbers: int) -> bool:
    """The native downloader's errors carry only their text."""
    return getattr(error, "errno", None) in numbers or any(f"{os.strerror(n)} (os" in str(error) for n in numbers)


def _within(seconds: float, call: Callable[[], Any]) -> Any:
    """On a thread, since no HTTP timeout covers the look-up of a name."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not future.done():
        raise TimeoutError(f"{constants.ENDPOINT} did not answer in {seconds} s")
    return future.result()
