"""Reads a transcript that a model writes as a JSON array of speakers' turns, as it comes.

No grammar holds the model to JSON, and a limit may end it anywhere. The words of a broken turn are kept.
"""

import json
import math
import re
from typing import Any, NamedTuple

_BETWEEN = re.compile(r'\}\s*,\s*(?=\{\s*"\w)')  # not at the end of words that spell `}, {`
_DECODER = json.JSONDecoder(strict=False)
_FIELD = re.compile(r'"([\w ]{1,20})"\s*:\s*"?([\w.]{1,20})')
_CONTENT = re.compile(r'"Content"\s*:\s*"')
_ENDING = re.compile(r'(?<!\\)"\s?\}?\s?[,\]]?\Z')
_ESCAPES = re.compile(r'(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+|\\(?:u[0-9a-fA-F]{0,3})?\Z')


class Turn(NamedTuple):
    text: str
    start_s: float | None = None
    end_s: float | None = None
    speaker: str | None = None


class TurnReader:
    def __init__(self) -> None:
        self._pending = ""

    def push(self, text: str, *, is_last: bool = False) -> list[Turn]:
        """The turns that this text completes."""
        searched = max(0, self._pending.rfind("}"))
        self._pending += text
        pieces, start = [], 0
        for match in _BETWEEN.finditer(self._pending, searched):
            pieces.append(self._pending[start : match.start() + 1])
            start = match.end()
        self._pending = self._pending[start:]
        if is_last:
            pieces.append(self._pending)
        return [turn for turn in map(_read_turn, pieces) if turn.text]


def _read_turn(piece: str) -> Turn:
    if not (opening := re.search(r'\{\s*(?:"|\Z)', piece)):  # plain words, or an array with no turn
        return Turn(piece.strip() if piece.strip("[] \n") else "")
    try:
        fields = _DECODER.raw_decode(piece, opening.start())[0]
    except (ValueError, RecursionError):
        fields = _salvage(piece.rstrip())
    speaker = fields.get("Speaker", fields.get("Speaker ID"))
    return Turn(
        _whole_characters(fields.get("Content") or "").strip(),
        _seconds(fields.get("Start", fields.get("Start time"))),
        _seconds(fields.get("End", fields.get("End time"))),
        None if speaker is None else _whole_characters(speaker),
    )


def _salvage(piece: str) -> dict[str, str]:
    if not (content := _CONTENT.search(piece)):
        return {}
    words = _ESCAPES.sub(_unescape, _ENDING.sub("", piece[content.end() :]))
    return dict(_FIELD.findall(piece[: content.start()])) | {"Content": words}


def _unescape(match: re.Match[str]) -> str:
    try:
        return str(json.loads(f'"{match[0]}"'))
    except ValueError:  # it was cut short
        return ""


def _whole_characters(value: object) -> str:
    """JSON can spell half of a surrogate pair, which no reply can hold."""
    return str(value).encode(errors="ignore").decode()


def _seconds(value: Any) -> float | None:
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return seconds if math.isfinite(seconds) else None
