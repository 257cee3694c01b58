"""How an option is declared. The command line, config files, `LLM` and the docs derive from that."""

import difflib
import os
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from firstlight.exceptions import OptionError
from firstlight.log import quote
from firstlight.readers import Maybe, Reader


@dataclass(frozen=True)
class Option:
    default: Any
    reader: Reader
    help: str = ""
    short: str | None = None
    env: str | None = None  # read when the option is not given
    secret: bool = False
    bare: bool = False  # the flag alone means True
    repeats: bool = False  # each use of the flag adds to the list

    @property
    def shape(self) -> Reader:
        """The reader of a value that is given."""
        return self.reader.reader if isinstance(self.reader, Maybe) else self.reader

    def read(self, name: str, value: object) -> Any:
        return self._convert(f"`{flag(name)}`", self.reader.read, value)

    def parse(self, name: str, text: str) -> Any:
        return self._convert(f"`{flag(name)}`", self.reader.parse, text)

    def when_absent(self) -> Any:
        text = os.environ.get(self.env or "")
        return self._convert(str(self.env), self.reader.parse, text) if text else self.default

    def _convert(self, source: str, convert: Callable[[Any], Any], value: object) -> Any:
        try:
            return convert(value)
        except ValueError:
            shown = "" if self.secret else f", not {quote(value)}"
            raise OptionError(f"{source} must be {self.reader.expects}{shown}") from None


def option(default: Any, reader: Reader, help: str, **traits: Any) -> Any:
    declared = Option(default, reader, help, **traits)
    return field(
        default=MISSING if default is MISSING else None, metadata={"option": declared}, repr=not declared.secret
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggest(name: str, known: Iterable[str], cutoff: float = 0.75) -> str | None:
    close = difflib.get_close_matches(name[:100], list(known), n=1, cutoff=cutoff)
    return f"did you mean `{close[0]}`?" if close else None


@dataclass(frozen=True, kw_only=True)
class Options:
    """Base of the groups of options. Construction checks each value, and None stands for the default."""

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {each.name: each.metadata["option"] for each in fields(cls)}

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            given = getattr(self, name)
            absent = given is None and declared.default is not MISSING
            object.__setattr__(self, name, declared.when_absent() if absent else declared.read(name, given))
