"""How figures leave a benchmark: a table on standard output, and a JSON file."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from firstlight.config.text_files import user_path
from firstlight.exceptions import ResourceError
from firstlight.log import logger

Figures = dict[str, Any]
Row = tuple[str, float | None] | str  # a label and a value, or a heading
_WIDTH = 50


def percentile(ordered: Sequence[float], rank: float) -> float:
    """Interpolated between neighbours, as numpy does it."""
    index, rest = divmod((len(ordered) - 1) * rank / 100, 1)
    low, high = ordered[int(index)], ordered[min(int(index) + 1, len(ordered) - 1)]
    return low + rest * (high - low)


def usual_percentiles(values: Iterable[float]) -> dict[int, float]:
    ordered = sorted(values)
    return {rank: percentile(ordered, rank) for rank in (10, 25, 50, 75, 90, 99)}


def print_table(title: str, rows: Iterable[Row], *, decimals: int = 2) -> None:
    """A row with no value is left out."""
    print(f" {title} ".center(_WIDTH, "="))
    for row in rows:
        if isinstance(row, str):
            print(row.center(_WIDTH, "-"))
        elif (value := row[1]) is not None:
            print(f"{row[0] + ':':40} {value if isinstance(value, int) else format(value, f'.{decimals}f')}")
    print("=" * _WIDTH)


class ResultFile:
    """It is checked before the run, which may take hours, and left as it was until there are figures."""

    def __init__(self, path: str | Path | None, *, append: bool = False) -> None:
        self._path = None if path is None else user_path(path)
        self._append = append
        if self._path is not None:
            existed = os.path.lexists(self._path)
            self._write(self._path, "a", "")
            if not existed:
                self._path.unlink()

    def save(self, figures: Mapping[str, Any]) -> None:
        if (path := self._path) is None:
            return
        text = json.dumps(figures, indent=None if self._append else 2) + "\n"
        self._write(path, "a" if self._append else "w", text)
        logger.info("the figures are in %s", path)

    @staticmethod
    def _write(path: Path, mode: str, text: str) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if text and mode == "a" and path.is_file() and path.read_bytes()[-1:] not in b"\n":
                text = "\n" + text  # vLLM leaves its last line open
            with path.open(mode) as file:
                file.write(text)
        except OSError as error:
            raise ResourceError(f"cannot write {path}: {error.strerror}", hint="pass another file") from None
