"""`firstlight explain`. Any bytes get an answer, which is safe to print and quotes lines that exist."""

import gzip
import io
import json
from pathlib import Path

from firstlight.diagnose.catalogue import kinds
from firstlight.diagnose.explain import explain_stream
from firstlight.diagnose.explain.render import as_json, as_text
from tests.fuzz.properties import stretched

COVERS = ("firstlight.diagnose.explain",)
RUNS = 600
WORDS = [
    *("Traceback (most recent call last):\n", '  File "/a/b.py", line 1, in f\n', "RuntimeError: ", "AssertionError\n"),
    *("(EngineCore_DP0 pid=7) ", "[rank1]: ", "ERROR 01-02 03:04:05 [core.py:1] ", "INFO: ", "2026-01-02T03:04:05Z "),
    *("\nerror: ", "\nnote: ", "\nhint: ", "\nwarning: ", "firstlight: ready in 1 s\n"),
    "firstlight: stopping with status",
    *("firstlight: listening on ", "Application startup complete.\n", "Engine core initialization failed", "Killed\n"),
    *("During handling of the above exception", "validation error", "firstlight.exceptions.ModelError: ", "^C"),
    *('{"log": "', '{"message": ', '"level": "error"', "\\n", "\\ud800", "\x1b[31m", "\x1b]0;"),
    *("\\x1b[", "&quot;", "&#x"),
    *("\u202e", "\r", "prompt: '", "api_key=", "Bearer ", "://", "> ", " | ", b"\xff\xfe", b"\x1f\x8b"),
]


def seeds(_):
    cases = Path(__file__).parents[2] / "diagnose/cases"
    logs = [path.read_text()[-1500:] for path in sorted(cases.glob("*.log"))]
    yield from logs
    yield logs[0].replace("\n", " ")
    yield "\n".join(json.dumps({"log": line}) for line in logs[1].splitlines())
    yield from (logs[2].encode("utf-16"), gzip.compress(logs[3].encode(), mtime=0))
    yield "firstlight: listening on x\nerror: the port is in use\nnote: by 7\nhint: pass `--port`\n"


def check(data):
    data = stretched(data, 2**15)
    explanation = explain_stream(io.BytesIO(data))
    assert explanation.kind in {*kinds(), "none", "truncated", "unknown"}
    text = as_text(explanation)
    assert text.replace("\n", "").isprintable(), ascii(text)
    assert len(text) < 10_000
    assert json.loads(as_json(explanation))["kind"] == explanation.kind
    if not data.startswith(b"\x1f\x8b"):
        assert all(1 <= quote.line <= data.count(b"\n") + 1 for quote in (*explanation.evidence, *explanation.noise))
