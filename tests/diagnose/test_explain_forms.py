"""Every case gives the same answer in every form in which people save logs."""

import gzip
import html
import io
import json
import re
import textwrap
from pathlib import Path

import pytest

from firstlight.diagnose.catalogue import kinds
from firstlight.diagnose.explain import explain_stream

CASES = Path(__file__).with_name("cases")


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.removesuffix("\n").split("\n"))


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def coloured(escape):
    return each_line(
        lambda line: re.sub(r"\w*(Error|ERROR|WARNING|INFO|memory)", lambda m: f"{escape}[1;31m{m[0]}{escape}[0m", line)
    )


def hard_wrapped(width):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


def then(*steps):
    def apply(text):
        for step in steps:
            text = step(text)
        return text

    return apply


docker_json = each_line(
    lambda line: json.dumps({"log": line + "\n", "stream": "stderr", "time": "2026-01-02T03:04:05Z"})
)
stamped = prefixed("2026-01-02T03:04:05.123456789Z ")


def flattened(text):
    return " ".join(text.split())


FORMS = {
    "plain": str,
    "colour": coloured("\x1b"),
    "colour spelt out": coloured("\\x1b"),
    "colour in carets": coloured("^["),
    "colour without its escape": coloured(""),
    "timestamps": stamped,
    "compose": prefixed("vllm-server-1  | "),
    "journald": prefixed("Jan 02 03:04:05 gpu7 start.sh[991]: "),
    "ray": prefixed("\x1b[36m(ServeReplica:app:LLM pid=77, ip=10.0.0.2)\x1b[0m "),
    "stacked": prefixed("[pod/llm-0/server] 2026-01-02T03:04:05.1Z stdout F llm-1  | "),
    "an unknown prefix": prefixed("web.1@eu~ "),
    "quoted": then(prefixed("> "), "It fails, see below.\n\n```\n{}```\nAny ideas?\n".format),
    "html": html.escape,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "docker json": then(coloured("\x1b"), docker_json),
    "journald json": each_line(lambda line: json.dumps({"PRIORITY": "6", "MESSAGE": list(line.encode())})),
    "json that calls it all info": each_line(lambda line: json.dumps({"ts": 1, "level": "info", "msg": line})),
    "json array": lambda text: json.dumps([{"message": line} for line in text.split("\n")], indent=2),
    "one json string": json.dumps,
    "flattened": flattened,
    "flattened with its indents": lambda text: text.replace("\n", " "),
    "flattened with timestamps": then(stamped, flattened),
    "flattened json": then(docker_json, flattened),
    "literal newlines": lambda text: text.replace("\n", "\\n"),
    "wrapped at 80": hard_wrapped(80),
    "wrapped at 133": then(stamped, hard_wrapped(133)),
    "wrapped, then stamped": then(hard_wrapped(100), stamped),
    "wrapped at words": each_line(lambda line: textwrap.fill(line, 80)),
}


def resaved(text, form):
    data = FORMS[form](text)
    return io.BytesIO(data if isinstance(data, bytes) else data.encode())


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("form", FORMS)
def test_composed_cases_are_explained_in_every_form(form, stride):
    paths = sorted(CASES.glob("*.log"))
    assert {path.stem for path in paths} == {*kinds(), "none", "truncated"}
    paths = paths if form == "plain" else paths[list(FORMS).index(form) % stride :: stride]
    found = {path.stem: explain_stream(resaved(path.read_bytes().decode(), form)).kind for path in paths}
    assert found == {path.stem: path.stem for path in paths}
