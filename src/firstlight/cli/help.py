"""`--help` and docs/options.md, both written from the declarations."""

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING
from pathlib import Path

from firstlight.config.catalogue import GROUPS
from firstlight.config.declare import Option, flag
from firstlight.config.vllm_options import NO_EFFECT, UNSUPPORTED
from firstlight.readers import Boolean, Integer, JsonList, JsonObject, ListOf, Number, OneOf, Size

_COMMON = ("host", "port", "api_key", "served_model_name", "max_model_len", "dtype")
_PLACEHOLDERS = {Integer: "N", Size: "SIZE", Number: "X", JsonObject: "JSON", JsonList: "JSON", ListOf: "A [B ...]"}
_OWN = {name: declared for group in GROUPS.values() for name, declared in group.declared().items()}


def serve_help(topic: str) -> str:
    if not topic:
        groups = "\n".join(f"  {name:11}{group.__doc__}" for name, group in GROUPS.items())
        return (
            "usage: firstlight serve MODEL [options] [--config FILE.yaml]\n\n"
            f"{describe({name: _OWN[name] for name in _COMMON})}\n\n"
            f"More with --help=GROUP, --help=WORD or --help=all:\n{groups}"
        )
    word, sections = topic.lower().replace("-", "_").lstrip("_"), []
    for title, group in GROUPS.items():
        whole = word in ("all", title)
        found = {
            name: each for name, each in group.declared().items() if whole or (word not in GROUPS and word in name)
        }
        sections += [f"{title}: {group.__doc__}\n{describe(found)}"] if found else []
    for title, table in (("accepted, with no effect", NO_EFFECT), ("not supported yet", UNSUPPORTED)):
        names = [flag(name) for name in table if word == "all" or (word not in GROUPS and word in name)]
        sections += [f"{title}:\n{_wrap(', '.join(names), 2)}"] if names else []
    return "\n\n".join(sections) or f"No option matches {topic!r}."


def describe(options: Mapping[str, Option]) -> str:
    lines = []
    for name, declared in options.items():
        default = f" Default: {text}." if (text := _default(declared)) else ""
        lines += [f"  {_usage(name, declared)}", _wrap(_meaning(declared) + default, 6)]
    return "\n".join(lines)


def options_reference() -> str:
    """docs/options.md, from its first group on."""
    return "\n".join(_reference_lines())


def _reference_lines() -> Iterator[str]:
    for title, group in GROUPS.items():
        yield from (f"## {title}", "", str(group.__doc__), "", "| Flag | Default | Meaning |", "|---|---|---|")
        for name, declared in group.declared().items():
            default = f"`{text}`" if (text := _default(declared)) else ""
            yield f"| `{_usage(name, declared)}` | {default} | {_meaning(declared)} |"
        yield ""
    yield from ("## Accepted, with no effect", "", "Start-up names those that were given, in one line.", "")
    yield from (_listing(f"`{flag(name)}`" for name in NO_EFFECT), "")
    yield from ("## Not supported yet", "", "Refused by name, except for the values in brackets.", "")
    yield _listing(f"`{flag(name)}`{_harmless(declared)}" for name, declared in UNSUPPORTED.items())
    yield ""


def _harmless(declared: Option) -> str:
    values = [str(value) for value in declared.default if isinstance(value, str) or type(value) is int]
    return f" ({', '.join(values)})" if values else ""


def _listing(items: Iterable[str]) -> str:
    return _wrap(", ".join(items), 0)


def _wrap(text: str, indent: int) -> str:
    return textwrap.indent(textwrap.fill(text, 100 - indent, break_on_hyphens=False), " " * indent)


def _usage(name: str, declared: Option) -> str:
    shape = declared.shape
    if isinstance(shape, Boolean):
        return flag(name).replace("--", "--[no-]") if declared.default is not False else flag(name)
    value = f"{{{','.join(shape.choices)}}}" if isinstance(shape, OneOf) else _PLACEHOLDERS.get(type(shape), "TEXT")
    return f"{declared.short + ', ' if declared.short else ''}{flag(name)} {'TEXT' if declared.repeats else value}"


def _meaning(declared: Option) -> str:
    return declared.help + (f" Also `{declared.env}`." if declared.env else "")


def _default(declared: Option) -> str:
    default = declared.default
    if default is None or default is MISSING or default is False:
        return ""
    return "on" if default is True else default if isinstance(default, str) else json.dumps(default)


if __name__ == "__main__":  # `make docs`
    page, reference = Path(sys.argv[1]), options_reference()
    page.write_text(page.read_text().partition(reference.splitlines(keepends=True)[0])[0] + reference)
