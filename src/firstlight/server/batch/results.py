"""The output file, in OpenAI's format. It is also the only record of what a run has done."""

import fcntl
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec

from firstlight.exceptions import OptionError, ResourceError
from firstlight.server.batch.ledger import ID_PREFIX, Ledger

_START = b'{"id":"' + ID_PREFIX.encode()
_SYNC_S = 5  # the most work that a power cut loses


class Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Failure(msgspec.Struct):
    code: str
    message: str
    param: str | None
    line: int


class Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response | None = None
    error: Failure | None = None


class Results:
    """A result counts once its line has ended. Whatever follows the last such line was cut off, and is dropped."""

    def __init__(self, path: Path) -> None:
        self.num_failed = 0
        self._path = path
        self._synced_at = time.monotonic()
        with self._writing():
            self._file: IO[bytes] = path.open("ab", buffering=0)
            self._is_stream = not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        if not self._is_stream and not _lock(self._file):
            self._file.close()
            raise ResourceError(f"another run is writing {path}", hint="wait for it, or name another output file")

    def clear(self) -> None:
        if not self._is_stream:
            with self._writing():
                self._file.truncate(0)

    def take_up(self, ledger: Ledger, *, retry_failed: bool) -> None:
        """Tells the ledger what is done. A failure is dropped if it is to be retried, or its line has been changed."""
        if self._is_stream:
            return
        end, dropped = 0, bytearray()  # for each whole line
        with self._writing(), self._path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n"):
                    torn = text.strip(b"\0")  # which is what a power cut can leave
                    if not (torn.startswith(_START) or _START.startswith(torn)):
                        raise self._not_ours(number)
                    break
                end += len(text)
                dropped.append(not self._keeps(number, text, ledger, retry_failed))
            if any(dropped):
                file.seek(0)
                self._rewrite(text for drops, text in zip(dropped, file, strict=False) if not drops)
            elif end < os.fstat(file.fileno()).st_size:
                self._file.truncate(end)

    def write(self, result: Result) -> None:
        self.num_failed += result.error is not None
        unwritten = memoryview(msgspec.json.encode(result) + b"\n")
        with self._writing():
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        if time.monotonic() - self._synced_at >= _SYNC_S:
            self.sync()

    def sync(self) -> None:
        if not self._is_stream:
            with self._writing():
                os.fsync(self._file.fileno())
        self._synced_at = time.monotonic()

    def close(self) -> None:
        self._file.close()

    def _keeps(self, number: int, text: bytes, ledger: Ledger, retry_failed: bool) -> bool:
        if not (text := text.removeprefix(b"\xef\xbb\xbf").strip()):
            return False
        try:
            result = msgspec.json.decode(text, type=Result)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise self._not_ours(number) from None
        if not result.id.startswith(ID_PREFIX):
            raise self._not_ours(number)
        if result.error is None:
            if not ledger.mark_done(result.id):
                raise self._not_ours(number)
            return True
        is_kept = not retry_failed and ledger.mark_done(result.id)
        self.num_failed += is_kept
        return is_kept

    def _rewrite(self, lines: Iterator[bytes]) -> None:
        """A kill leaves the old file or the new one, never a part of either."""
        path = self._path.resolve()
        temporary = path.with_name(f".{path.name}.rewrite")
        temporary.unlink(missing_ok=True)
        with temporary.open("xb") as file:
            shutil.copymode(path, temporary)
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        old, self._file = self._file, temporary.open("ab", buffering=0)
        with old:
            _lock(self._file)
            temporary.replace(path)

    def _not_ours(self, number: int) -> OptionError:
        return OptionError(
            f"{self._path} holds something other than results of this batch",
            note=f"its line {number} answers no line of this input with this model",
            hint="name another output file, or pass `--overwrite` to start again",
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            hint = "mend that and run the same command again: the results so far are kept"
            raise ResourceError(f"cannot write {self._path}: {error.strerror}", hint=hint) from None


def _lock(file: IO[bytes]) -> bool:
    """False if another process has it. A file system without locks is trusted."""
    with suppress(OSError):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
