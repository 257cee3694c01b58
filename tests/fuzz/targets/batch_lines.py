"""A batch file. Each line is read as `json` reads it, or fails alone with a message that a result can hold."""

import io
import json

import msgspec

from firstlight.server.batch.lines import LineError, read_lines
from tests.fuzz.properties import strict_json

COVERS = ("firstlight.server.batch.lines",)
RUNS = 5000
WORDS = [
    '"custom_id":',
    '"url":',
    '"body":',
    '"method":',
    '"stream":true',
    '"background":1',
    '"/v1/embeddings"',
    "null",
]
WORDS += ["\\ud800", "\r\n", "\ufeff", "\x1a", "[" * 60, "1e999", b"\xff\xfe", b"\0\0", b"\xed\xa0\x80"]
_MAX_LENGTH = 200
_LAST = '{"custom_id":"last","url":"/v1/completions","body":{}}'


def seeds(_):
    line = '{"custom_id":"é","method":"POST","url":"/v1/completions","body":{"prompt":"a","stream":false}}'
    return [f"{line}\r\n\n{line}".encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32-be")]


def check(data):
    is_utf8 = json.detect_encoding(data[:4].ljust(4, b"\n")).startswith("utf-8") and len(data) >= 4
    lines = list(read_lines(io.BytesIO(data + f"\n{_LAST}".encode() * is_utf8), _MAX_LENGTH))
    assert [line.number for line in lines] == sorted({line.number for line in lines})
    if is_utf8:
        assert lines[-1].request().custom_id == "last"
        assert lines[-1].number == len((data + b"\n").splitlines()) + 1
    for line in lines:
        assert len(line.data) <= 4 * (_MAX_LENGTH + 1)
        try:
            request = line.request()
        except LineError as error:
            msgspec.json.encode([str(error), error.custom_id])
            continue
        fields = strict_json(line.data.decode(errors="replace"))
        assert (request.custom_id, request.url) == (fields["custom_id"], fields["url"])
        assert strict_json(bytes(request.body).decode(errors="replace")) == fields["body"]
