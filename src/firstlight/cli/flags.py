"""Reads a command line by vLLM's spelling rules. argparse cannot: flags take dotted keys, and lists."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from firstlight.config.declare import Option, flag, suggest
from firstlight.exceptions import OptionError
from firstlight.log import logger, quote
from firstlight.readers import Boolean, ListOf, parse_json

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)
_MAX_DOTS = 64


class CommandLine:
    def __init__(self, arguments: Sequence[str], known: Mapping[str, Option]) -> None:
        self.positionals: list[str] = []
        self.values: dict[str, Any] = {}
        self._known = known
        self._dotted: dict[str, dict[str, Any]] = {}
        self._left = deque(arguments)
        self._spellings = {flag(name): (name, True) for name in known}
        for name, declared in known.items():
            if declared.short:
                self._spellings[declared.short] = name, True
            if isinstance(declared.shape, Boolean):
                self._spellings[flag(f"no_{name}")] = name, False
        while self._left:
            argument = self._left.popleft()
            if _FLAG.fullmatch(argument):
                self._read_flag(argument)
            elif argument.startswith("--"):  # only its start is shown: the rest could be a key
                raise OptionError(
                    f"the argument that starts with {quote(argument.split()[0])} is not a flag",
                    hint="pass a flag and its value as two arguments, or join them with `=`",
                )
            else:
                self.positionals.append(argument)
        # Dotted keys replace a whole value of the same flag, wherever it stands.
        self.values |= {name: known[name].read(name, keys) for name, keys in self._dotted.items()}

    def _read_flag(self, argument: str) -> None:
        head, equals, text = re.sub(r"^-O(\d)$", r"-O=\1", argument).partition("=")
        spelling, *keys = head.split(".")
        name, positive = self._resolve(spelling.replace("_", "-"))
        declared, shape = self._known[name], self._known[name].shape
        if isinstance(shape, Boolean) and not keys:
            self._set(name, declared.parse(name, text) == positive if equals else positive)
            return
        texts = [text] if equals else self._take_values(several=isinstance(shape, ListOf) and not declared.repeats)
        if not texts and not declared.bare:
            raise OptionError(f"`{flag(name)}` needs a value: {declared.reader.expects}")
        if keys:
            self._set_dotted(name, keys, "".join(texts))
        elif declared.repeats:
            self.values[name] = [*self.values.get(name, ()), *declared.read(name, texts)]
        elif len(texts) > 1:
            self._set(name, declared.read(name, texts))
        else:
            self._set(name, declared.parse(name, texts[0]) if texts else True)

    def _resolve(self, spelling: str) -> tuple[str, bool]:
        if spelling in self._spellings:
            return self._spellings[spelling]
        longer = [each for each in self._spellings if spelling.startswith("--") and each.startswith(spelling)]
        if len(longer) == 1:
            return self._spellings[longer[0]]
        if longer:
            more = ", ..." if len(longer) > 6 else ""
            raise OptionError(f"{quote(spelling)} is ambiguous", note=f"it could be {', '.join(longer[:6])}{more}")
        raise OptionError(
            f"{quote(spelling)} is not an option", hint=suggest(spelling, self._spellings) or "see `--help`"
        )

    def _take_values(self, *, several: bool) -> list[str]:
        texts: list[str] = []
        while self._left and not _FLAG.fullmatch(self._left[0]) and (several or not texts):
            texts.append(self._left.popleft())
        return texts

    def _set(self, name: str, value: object) -> None:
        if name in self.values:
            logger.warning("`%s` is given more than once; the last one counts", flag(name))
        self.values[name] = value

    def _set_dotted(self, name: str, keys: list[str], text: str) -> None:
        if len(keys) > _MAX_DOTS:
            raise OptionError(f"`{flag(name)}` has {len(keys)} dotted keys, and the limit is {_MAX_DOTS}")
        place = self._dotted.setdefault(name, {})
        for key in keys[:-1]:
            if not isinstance(place.get(key), dict):
                place[key] = {}
            place = place[key]
        key = keys[-1].removesuffix("+")
        if key != keys[-1]:
            earlier = place.get(key, [])
            place[key] = [*(earlier if isinstance(earlier, list) else [earlier]), *text.split(",")]
            return
        place[key] = text
        with suppress(ValueError):
            place[key] = parse_json(text)
