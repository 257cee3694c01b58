"""Which lines a batch has, and which of them have a result. It is kept on disk, so memory stays flat."""

import hashlib
import sqlite3
from contextlib import suppress
from typing import Any

from firstlight.server.batch.lines import Line, LineError, Request

ID_PREFIX = "batch_req_"


class Ledger:
    """A line's id follows from the model, the line's text and how many equal lines come before it.

    So it is the same in every run, wherever the line stands, and the output file alone says what is done.
    """

    def __init__(self, model: str) -> None:
        self.num_lines = self.num_done = 0
        self._model = model.encode(errors="surrogateescape")
        self._db = sqlite3.connect("")  # a temporary file, which SQLite unlinks at once
        self._db.executescript("""
            PRAGMA journal_mode = OFF;
            CREATE TABLE lines (number INTEGER PRIMARY KEY, id TEXT UNIQUE, namesake INTEGER, is_done DEFAULT 0);
            CREATE TABLE texts (digest BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID;
            CREATE TABLE names (custom_id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
        """)

    def enter(self, line: Line) -> None:
        digest, namesake = line.digest, None
        (count,) = self._one("SELECT count FROM texts WHERE digest = ?", digest) or (0,)
        self._db.execute("REPLACE INTO texts VALUES (?, ?)", (digest, count + 1))
        with suppress(LineError):
            custom_id = line.request().custom_id
            if not self._db.execute("INSERT OR IGNORE INTO names VALUES (?, ?)", (custom_id, line.number)).rowcount:
                (namesake,) = self._one("SELECT number FROM names WHERE custom_id = ?", custom_id)
        row = line.number, self._id(digest, count), namesake
        self._db.execute("INSERT INTO lines (number, id, namesake) VALUES (?, ?, ?)", row)
        self.num_lines += 1

    def mark_done(self, result_id: str) -> bool:
        """False if no line is waiting for this result."""
        found = self._db.execute("UPDATE lines SET is_done = 1 WHERE id = ? AND NOT is_done", (result_id,)).rowcount
        self.num_done += found
        return bool(found)

    def id_to_run(self, line: Line) -> str | None:
        """None if it had a result before this run. Raises if it is not the line that was entered."""
        result_id, is_done = self._one("SELECT id, is_done FROM lines WHERE number = ?", line.number) or ("", False)
        if not result_id.startswith(self._id(line.digest, 0)):
            raise LookupError(line.number)
        return None if is_done else str(result_id)

    def request(self, line: Line) -> Request:
        request = line.request()
        (namesake,) = self._one("SELECT namesake FROM lines WHERE number = ?", line.number)
        if namesake is not None:
            message = f"its `custom_id` is already that of line {namesake}"
            raise LineError("duplicate_custom_id", message, "custom_id", request.custom_id)
        return request

    def close(self) -> None:
        self._db.close()

    def _id(self, digest: bytes, num_earlier: int) -> str:
        unique = hashlib.blake2b(digest + self._model, digest_size=16).hexdigest()
        return ID_PREFIX + unique + (f"_{num_earlier}" if num_earlier else "")

    def _one(self, query: str, *values: object) -> tuple[Any, ...]:
        return self._db.execute(query, values).fetchone() or ()
