"""Writes docs/troubleshooting.md from the catalogue: `python -m firstlight.diagnose.troubleshooting PATH`."""

import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from firstlight.diagnose.catalogue import STANDINGS, Kind, kinds
from firstlight.diagnose.explain.reading import MAX_EXPANDED_BYTES

_HEAD = f"""\
<!-- Generated from src/firstlight/diagnose/kinds.toml by `python -m firstlight.diagnose.troubleshooting`. -->

# Troubleshooting

`firstlight explain` reads a log of vLLM, SGLang or firstlight and names the one root cause, with the lines that
show it, the fix, the dead ends and the noise to ignore. It needs no GPU, model or network.

```sh
firstlight explain server.log
docker logs NAME 2>&1 | firstlight explain
kubectl logs --previous POD | firstlight explain --json
```

The last two, and the commands in the fixes below, need Docker, a cluster or a failing GPU host, and have not been run.

The exit status is 0 whenever a log was read, whatever it shows. Quoted lines lose their control characters and
anything that looks like a secret.

Give it the log as you have it. It reads colour codes, raw or spelt out; prefixes from Docker, Kubernetes, journald,
Slurm and Ray; Markdown quoting; CRLF and UTF-16; gzip; JSON-wrapped lines; lines wrapped by a terminal; and a log
flattened onto one line.

## How it chooses

- A line is a cause only if something died of it. Warnings, and errors after which the run carried on, are noise.
- The specific beats the general: the compiler's message beats its exit status, and the rank that failed beats the
  ranks that lost it.
- Advice that the log prints, and text quoted from a prompt, are not evidence.
- Of several attempts, it explains the last that failed, and says if a later one became ready.
- For firstlight's own errors, it shows their `error:`, `note:` and `hint:` lines.

Three answers name no cause:

| Kind | Meaning |
| --- | --- |
| `none` | The engine became ready or finished its work, and nothing fatal followed. |
| `truncated` | The log holds only wrappers such as `Engine core initialization failed`, or stops before any outcome. |
| `unknown` | The failure is not in the catalogue. The first line of the evidence is its deepest exception. |

## JSON

`--json` prints one object.

| Field | Holds |
| --- | --- |
| `kind` | An id from this page, or `none`, `truncated` or `unknown` |
| `title`, `cause` | What happened, in a line and in a paragraph |
| `evidence` | A list of `line` and `text`. Lines count from 1; in a flattened log they are all 1 |
| `fixes` | A list of `text` and `standing` |
| `dead_ends` | What people try that does not help |
| `noise` | A list of `line`, `text` and `meaning`, for lines that are safe to ignore |
| `notes` | Doubts, other attempts, and input that could not be read |
| `certain` | False if the sign only makes the kind likely, as SIGKILL does for `host-oom` |
| `recovered` | True if a later attempt became ready |
| `own` | True if the error is firstlight's, and the fix is its hint |

## Limits

- It matches patterns, in English. A known failure in a quite new wording gets `unknown`.
- Time is linear and memory is bounded, because a log over about 500 KB is not all read closely: only its end, and
  the surroundings of the first and last place where each known sign occurs. An unlisted failure deep inside a very
  large log can be missed.
- A gzip file that expands more than 100 times is read up to {MAX_EXPANDED_BYTES >> 20} MiB, with a note.
- A log that stops while the ranks connect is called a likely `nccl-failure`, though it may only have been cut.
- The kinds and fixes come from public reports, and were not reproduced here.

Each fix has a standing:

| Standing | Meaning |
| --- | --- |
"""


def page() -> str:
    return _HEAD + "\n".join(_lines()) + "\n"


def _lines() -> Iterator[str]:
    yield from (f"| {standing} | {meaning.capitalize()} |" for standing, meaning in STANDINGS.items())
    yield from ("", "## The kinds", "", "| Kind | What happened |", "| --- | --- |")
    yield from (f"| [`{kind.id}`](#{kind.id}) | {kind.title} |" for kind in kinds().values())
    for group, members in groupby(kinds().values(), key=lambda kind: kind.group):
        yield from ("", f"## {group}")
        for kind in members:
            yield from _section(kind)


def _section(kind: Kind) -> Iterator[str]:
    yield from ("", f"### {kind.id}", "", f"**{kind.title}.** {kind.cause}", "", "```text", kind.example, "```")
    yield from ("", "In vLLM or SGLang:", "", *(f"- {fix.text} *({fix.standing})*" for fix in kind.fixes))
    yield from ("", "Dead ends:", "", *(f"- {text}" for text in kind.dead_ends))
    if kind.own_fix:
        yield from ("", f"In firstlight: {kind.own_fix}.")


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
