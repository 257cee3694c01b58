"""Where a batch comes from and goes to: a file, a pipe or a URL. No message shows a URL's query, which may sign it."""

import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.request import Request, urlopen

from firstlight.config.text_files import user_path
from firstlight.exceptions import OptionError, ResourceError

_SILENCE_S = 60
_FAULTS = (OSError, HTTPException, ValueError)


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


@contextmanager
def open_input(name: str) -> Iterator[IO[bytes]]:
    """What can be read only once is copied to a temporary file."""
    with ExitStack() as stack:
        try:
            opened = urlopen(name, timeout=_SILENCE_S) if is_url(name) else user_path(name).open("rb")
            file = source = stack.enter_context(opened)
            if is_url(name) or not stat.S_ISREG(os.fstat(source.fileno()).st_mode):
                file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(source, file)
                if getattr(source, "length", None):
                    raise ConnectionError("the download was cut short")
        except _FAULTS as error:
            raise OptionError(f"cannot read {_shown(name)}: {_reason(error)}") from None
        yield file


def output_path(name: str, folder: str | None) -> Path:
    """For a URL, the file that collects its results: the same in each run, even if the URL is signed anew."""
    if not is_url(name):
        return user_path(name)
    key = hashlib.sha256(_shown(name).encode()).hexdigest()[:16]
    return user_path(folder or ".") / f"firstlight-batch-{key}.jsonl"


def upload(path: Path, url: str) -> None:
    try:
        with path.open("rb") as file:
            headers = {"Content-Length": str(path.stat().st_size), "Content-Type": "application/octet-stream"}
            urlopen(Request(url, file, headers, method="PUT"), timeout=_SILENCE_S).close()
    except _FAULTS as error:
        raise ResourceError(
            f"cannot upload the results to {_shown(url)}: {_reason(error)}",
            note=f"they are in {path}",
            hint="run the same command again: it will only upload them",
        ) from None
    path.unlink()


def _shown(name: str) -> str:
    if not is_url(name):
        return name
    scheme, _, rest = name.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def _reason(error: Exception) -> str:
    """Only the errors of files and sockets are quoted: the others repeat the URL."""
    return error.strerror or str(error) if isinstance(error, OSError) else type(error).__name__
