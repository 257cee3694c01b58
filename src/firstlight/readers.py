"""Readers check one setting's value and convert it to its type.

`read` takes a Python or JSON value and `parse` takes command-line text. Both raise `ValueError`,
and the error is worded from `expects`: by `read_field` for a request, and by `Option` for a flag.
"""

import json
import math
import numbers
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any

from firstlight.exceptions import ValidationError
from firstlight.log import quote

_MAX_JSON_DEPTH = 200
# A string that never ends matches too, or each quote in it would start another search to the end.
_STRING_OR_SIZE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|\b(\d++(?:\.\d++)?[kmgtKMGT])\b')


class Reader(ABC):
    @property
    @abstractmethod
    def expects(self) -> str:
        """What is accepted, to follow "must be"."""

    @abstractmethod
    def read(self, value: object) -> Any: ...

    def parse(self, text: str) -> Any:
        return self.read(text)


def read_field(name: str, reader: Reader, value: object) -> Any:
    """Read one field of a request, or refuse the request by the field's name."""
    try:
        return reader.read(value)
    except ValueError:
        raise ValidationError(
            f"`{name}` must be {reader.expects}, not {quote(value)}", param=name.partition(".")[0]
        ) from None


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


class Boolean(Reader):
    expects = "true or false"

    def read(self, value: object) -> bool:
        _require(isinstance(value, bool | int) and value in (0, 1))
        return bool(value)

    def parse(self, text: str) -> bool:
        return ["false", "true", "no", "yes", "off", "on", "0", "1"].index(text.strip().lower()) % 2 == 1


class Anything(Reader):
    expects = "any value"

    def read(self, value: object) -> object:
        return value


@dataclass(frozen=True)
class Integer(Reader):
    low: int = 0
    high: int = 2**63 - 1
    step: int = 1

    @property
    def expects(self) -> str:
        kind = "an integer" if self.step == 1 else f"a multiple of {self.step}"
        return f"{kind} from {self.low} to {self.high}"

    def read(self, value: object) -> int:
        if type(value) is not int:  # the slow checks, which a prompt's many plain ids skip
            if not isinstance(value, numbers.Real) or isinstance(value, bool) or value % 1 != 0:
                raise ValueError
            value = int(math.floor(value))  # noqa: RUF046 (numpy floors to its own integers)
        _require(self.low <= value <= self.high and value % self.step == 0)
        return value

    def parse(self, text: str) -> int:
        return self.read(int(text))


def parse_size(text: str) -> int:
    """`32k` is 32,000 and `32K` is 32,768. Only the decimal units take a fraction."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])", text):
        return int(Fraction(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1))
    if match := re.fullmatch(r"(\d+)([KMGT])", text):
        return int(match[1]) << 10 * ("KMGT".index(match[2]) + 1)
    return int(text)


@dataclass(frozen=True)
class Size(Reader):
    high: int = 2**63 - 1
    auto: bool = False  # accept "auto" and -1, as -1

    @property
    def expects(self) -> str:
        limit = f" up to {self.high}" if self.high < 2**63 - 1 else ""
        return f"a positive size{limit}, such as 4096, 32k or 32K" + (", or auto" if self.auto else "")

    def read(self, value: object) -> int:
        if self.auto and value in ("auto", "-1", -1):
            return -1
        return Integer(1, self.high).read(parse_size(value) if isinstance(value, str) else value)


@dataclass(frozen=True)
class Number(Reader):
    low: float = -math.inf
    high: float = math.inf
    above: bool = False  # `low` itself is not allowed

    @property
    def expects(self) -> str:
        bounds = []
        if self.low > -math.inf:
            bounds.append(f"{'above' if self.above else 'at least'} {self.low:g}")
        if self.high < math.inf:
            bounds.append(f"at most {self.high:g}")
        return f"a number, {' and '.join(bounds)}" if bounds else "a finite number"

    def read(self, value: object) -> float:
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise ValueError
        try:
            number = float(value)
        except OverflowError:
            raise ValueError from None
        _require(math.isfinite(number) and self.low <= number <= self.high)
        _require(not self.above or number > self.low)
        return number

    def parse(self, text: str) -> float:
        return self.read(float(text))


@dataclass(frozen=True)
class Text(Reader):
    longest: int | None = None

    @property
    def expects(self) -> str:
        return f"a string of 1 to {self.longest} characters" if self.longest else "a non-empty string"

    def read(self, value: object) -> str:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(text, str) or not text or len(text) > (self.longest or len(text)):
            raise ValueError
        text.encode()  # a lone surrogate raises a ValueError
        return text


class OneOf(Reader):
    def __init__(self, *choices: str, **aliases: str) -> None:
        self.choices = choices
        self._meanings = {choice: choice for choice in choices} | aliases

    @property
    def expects(self) -> str:
        names = ", ".join(self._meanings)
        return f"one of {names}" if len(self._meanings) > 1 else names

    def read(self, value: object) -> str:
        name = str(value).removeprefix("torch.")  # so that a torch.dtype names itself
        _require(name in self._meanings)
        return self._meanings[name]


def parse_json(text: str) -> Any:
    """JSON in which a number may be written as a size, such as 32k."""

    def expand(match: re.Match[str]) -> str:
        return str(parse_size(match[1])) if match[1] else match[0]

    try:
        return check_json(json.loads(_STRING_OR_SIZE.sub(expand, text)))
    except RecursionError:
        raise ValueError from None


def check_json(value: Any) -> Any:
    """Gives back what `json` has read, unless it would break the code that later walks or writes it."""
    level = [value]
    for _ in range(_MAX_JSON_DEPTH):
        "".join(each for each in level if isinstance(each, str)).encode()  # a lone surrogate raises a ValueError
        containers = (each for each in level if isinstance(each, dict | list))
        level = [part for each in containers for part in ([*each, *each.values()] if isinstance(each, dict) else each)]
        if not level:
            return value
    raise ValueError(f"it nests over {_MAX_JSON_DEPTH} levels")


class JsonObject(Reader):
    expects = "a JSON object"

    def read(self, value: object) -> dict[str, Any]:
        found = parse_json(value) if isinstance(value, str) else value
        if not isinstance(found, Mapping):
            raise ValueError
        return dict(found)


@dataclass(frozen=True)
class ListOf(Reader):
    """A list. One bare item counts as a list of one."""

    item: Reader
    longest: int | None = None

    @property
    def expects(self) -> str:
        return f"a list{f' of at most {self.longest} items' if self.longest else ''}, each item {self.item.expects}"

    def read(self, value: object) -> list[Any]:
        _require(not isinstance(value, Mapping))
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        taken = list(islice(items, self.longest and self.longest + 1))
        _require(self.longest is None or len(taken) <= self.longest)
        return [self.item.read(item) for item in taken]


@dataclass(frozen=True)
class JsonList(Reader):
    """A list that is one argument on the command line."""

    item: Reader

    @property
    def expects(self) -> str:
        return f"a JSON list, each item {self.item.expects}"

    def read(self, value: object) -> list[Any]:
        return ListOf(self.item).read(value)

    def parse(self, text: str) -> list[Any]:
        return self.read(parse_json(text) if text.lstrip().startswith("[") else text)


@dataclass(frozen=True)
class Maybe(Reader):
    reader: Reader

    @property
    def expects(self) -> str:
        return self.reader.expects

    def read(self, value: object) -> Any:
        return None if value is None else self.reader.read(value)

    def parse(self, text: str) -> Any:
        return None if text in ("", "None") else self.reader.parse(text)
