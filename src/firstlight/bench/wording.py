"""Makes up prompts of a given length in tokens, and counts the tokens of a text."""

import itertools
import re
from abc import ABC, abstractmethod
from functools import cached_property
from random import Random

from firstlight.frontend.chat_template import Chat, ChatRenderer
from firstlight.frontend.tokenizer import Tokenizer

Prompt = str | list[int]

# After a space, each is one token to nearly any tokenizer that has seen English.
_COMMON = """the of and to in is that for it as with was on be by at this have from or one had not but what all were
we there can an your which their said if do will each about how up out them then she many some so these would other into
has more her two like him see time could no make than first been its who now people my made over did down only way find
use may water long little very after words called just where most know get through back much before go good new"""
_MOST_WORDS = 4096  # enough to spread a mixture's tokens over its experts, and found in a moment
_WORD = re.compile(rb" [A-Za-z]{2,}")


class Wording(ABC):
    num_added = 0  # tokens that a prompt gains, such as one for its start

    @abstractmethod
    def draw(self, rng: Random, count: int) -> list[int]:
        """Random units, each of which is spelled as one token."""

    @abstractmethod
    def spell(self, units: list[int]) -> Prompt: ...

    def count(self, text: str) -> int:
        return len(re.findall(r"\w+|\S", text))

    def as_question(self, text: str) -> str:
        """The text as a user's turn in the chat template, if there is one."""
        return text


class Ids(Wording):
    """For an engine that has no tokenizer."""

    def __init__(self, vocab_size: int) -> None:
        self._ids = range(vocab_size)

    def draw(self, rng: Random, count: int) -> list[int]:
        return rng.choices(self._ids, k=count)

    def spell(self, units: list[int]) -> Prompt:
        return units


class Words(Wording):
    """For a server whose tokenizer is not known. Not every server takes token ids."""

    @cached_property
    def _words(self) -> list[str]:
        return [f" {word}" for word in _COMMON.split()]

    def draw(self, rng: Random, count: int) -> list[int]:
        return rng.choices(range(len(self._words)), k=count)

    def spell(self, units: list[int]) -> Prompt:
        return "".join(self._words[unit] for unit in units)


class TokenizedWords(Words):
    """Tokenizers split text before a space, so words that are one token each stay so in any order."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._renderer = ChatRenderer(tokenizer, None)
        self.num_added = len(tokenizer.encode(self._words[0], add_special_tokens=True)) - 1

    @cached_property
    def _words(self) -> list[str]:
        spellings = map(self._tokenizer.token_bytes, range(self._tokenizer.vocabulary.size))
        words, before = (each.decode() for each in spellings if _WORD.fullmatch(each)), self.count("a")
        whole = (word for word in words if self.count(f"a{word}") == before + 1)
        found = list(itertools.islice(whole, _MOST_WORDS))
        return found if len(found) > 1 else Words()._words

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def as_question(self, text: str) -> str:
        if not self._renderer.templates:
            return text
        return self._renderer.render(Chat([{"role": "user", "content": text}]))
