"""firstlight explain: the root cause in a failed log."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from firstlight.cli.flags import CommandLine
from firstlight.config.declare import Option
from firstlight.diagnose.explain import Explanation, explain_stream
from firstlight.diagnose.explain.render import as_json, as_text
from firstlight.exceptions import OptionError
from firstlight.log import quote
from firstlight.readers import Boolean

_HELP = """usage: firstlight explain [FILE|-] [--json]

Names the root cause in a log of vLLM, SGLang or firstlight, with the lines that show it and the fix.
Without FILE, or with -, it reads standard input. The exit status is 0 whenever a log was read.

  --json    Print one JSON object."""
_USAGE = "firstlight explain server.log, or docker logs NAME 2>&1 | firstlight explain"


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(_HELP)
        return
    line = CommandLine(arguments, {"json": Option(False, Boolean())})
    names = line.positionals
    if len(names) > 1:
        raise OptionError("`firstlight explain` reads one log", hint="join several with `cat A B | firstlight explain`")
    explanation = _explain(names[0] if names else "-")
    text = (
        as_json(explanation)
        if line.values.get("json")
        else as_text(explanation, min(shutil.get_terminal_size().columns, 120))
    )
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, errors="replace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`; Python would flush again at exit, and complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _explain(name: str) -> Explanation:
    if name == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise OptionError("no log is named, and none is piped in", hint=_USAGE)
    try:
        if name == "-":
            return explain_stream(sys.stdin.buffer)
        with Path(name).open("rb") as stream:
            return explain_stream(stream)
    except OSError as error:
        raise OptionError(f"cannot read {quote(name)}: {error.strerror}", hint=_USAGE) from None
