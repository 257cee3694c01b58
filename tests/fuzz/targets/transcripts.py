"""The speakers' turns that a model writes as JSON."""

import json

from firstlight.frontend.parsers.turns import TurnReader
from tests.fuzz.properties import cuts_of, stretched

COVERS = ("firstlight.frontend.parsers.turns",)
RUNS = 3000
WORDS = [
    '"Content": "',
    '"Start": ',
    '"End time": ',
    '"Speaker ID": ',
    "}, {",
    '"}]',
    "\\ud83d",
    "\\u00",
    "1e999",
    " " * 40,
]


def seeds(_):
    turns = [{"Start": 0, "End": 1.5, "Speaker": 0, "Content": 'He said "é".'}, {"Start": "2", "Content": "Yes"}]
    return [json.dumps(turns), json.dumps(turns, indent=4), json.dumps(turns)[:-4], "Plain words"]


def _read(pieces):
    reader = TurnReader()
    return [turn for piece in pieces for turn in reader.push(piece)] + reader.push("", is_last=True)


def check(data):
    text = stretched(data).decode(errors="replace")
    turns = _read([text])
    json.dumps(turns, allow_nan=False, ensure_ascii=False).encode()
    for pieces in cuts_of(text, data):
        assert _read(pieces) == turns, pieces
    # The input as the words of two well-formed turns.
    said = [turn.text for turn in _read([json.dumps([{"Start": 0, "Content": text}] * 2)])]
    assert said == [text.strip()] * 2 * bool(text.strip()), said
