"""Puts a prompt's media in their places: its placeholders grow into slots, and each run of slots gets its medium."""

import re
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import structs

from firstlight.exceptions import ValidationError
from firstlight.frontend.media.parts import Part
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.inputs import MediaKind
from firstlight.log import quote
from firstlight.plan import Medium

if TYPE_CHECKING:  # it imports numpy, which a text model's front does without
    from firstlight.frontend.media.processor import Prepared, Processor

Placed = list[list[Medium]]  # for each item, in the prompt's order


class Placing:
    """Of one prompt. Call `expand_text` or `expand_tokens`, and then `place`."""

    def __init__(
        self, processor: "Processor", tokenizer: Tokenizer, parts: Sequence[Part], prepared: Sequence["Prepared"]
    ) -> None:
        self._processor = processor
        self._tokenizer = tokenizer
        self._marks = {part.kind: processor.marks[part.kind] for part in parts}
        self._items = list(zip(parts, prepared, strict=True))
        self._growth: list[tuple[int, int]] = []  # where each placeholder ends, and the characters that it gains

    def expand_text(self, text: str) -> str:
        text = self._processor.rewrite(text, [prepared for _, prepared in self._items])
        kinds = {marks.placeholder: kind for kind, marks in self._marks.items()}
        pattern = re.compile("|".join(map(re.escape, sorted(kinds, key=len, reverse=True))))
        found = list(pattern.finditer(text))
        self._arrange([kinds[match[0]] for match in found])
        texts = [prepared.text for _, prepared in self._items]
        self._growth = [(match.end(), len(new) - len(match[0])) for match, new in zip(found, texts, strict=True)]
        replacements = iter(texts)
        return pattern.sub(lambda _: next(replacements), text)

    def moved(self, offset: int) -> int:
        """Where a character of the text lies in the expanded one."""
        return offset + sum(gain for end, gain in self._growth if end <= offset)

    def expand_tokens(self, token_ids: list[int]) -> list[int]:
        """They may hold the placeholders, or have all their slots already."""
        patterns = {kind: self._encode(marks.placeholder) for kind, marks in self._marks.items()}
        found = [
            (start, kind)
            for start, token_id in enumerate(token_ids)
            for kind, pattern in patterns.items()
            if token_id == pattern[0] and token_ids[start : start + len(pattern)] == pattern
        ]
        slots = set(self._slots.values())
        if len(found) != len(self._items) and sum(map(slots.__contains__, token_ids)) == self._num_slots:
            self._arrange_by_slots(token_ids)
            return token_ids
        self._arrange([kind for _, kind in found])
        expanded, end = [], 0
        for (start, kind), (_, prepared) in zip(found, self._items, strict=True):
            expanded += token_ids[end:start] + self._encode(prepared.text)
            end = start + len(patterns[kind])
        return expanded + token_ids[end:]

    def place(self, token_ids: list[int]) -> Placed:
        slots = set(self._slots.values())
        positions = [position for position, token_id in enumerate(token_ids) if token_id in slots]
        if len(positions) != self._num_slots:
            names = " and ".join(quote(marks.slot) for marks in self._marks.values())
            raise self._items[0][0].refuse(
                f"the prompt has {len(positions)} tokens of {names}, and its media fill {self._num_slots}",
                hint="take that token out of the text",
            )
        placed: Placed = []
        taken = 0
        for part, prepared in self._items:
            placed.append([])
            for medium in prepared.media:
                start, count = positions[taken], medium.num_tokens
                if token_ids[start : start + count] != [self._slots[part.kind]] * count:
                    raise part.refuse(f"it needs {count} tokens in a row from token {start} on, and they are not there")
                placed[-1].append(structs.replace(medium, start=start))
                taken += count
        return placed

    @property
    def _num_slots(self) -> int:
        return sum(medium.num_tokens for _, prepared in self._items for medium in prepared.media)

    @cached_property
    def _slots(self) -> dict[MediaKind, int]:
        slots = {}
        for part, _ in self._items:
            slot = self._marks[part.kind].slot
            if (token_id := self._tokenizer.token_id(slot)) is None:
                raise part.refuse(f"the tokenizer lacks {quote(slot)}", hint="use the tokenizer of this model")
            slots[part.kind] = token_id
        return slots

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _queues(self) -> dict[MediaKind, deque[tuple[Part, "Prepared"]]]:
        return {kind: deque(item for item in self._items if item[0].kind == kind) for kind in self._marks}

    def _arrange(self, kinds: list[MediaKind]) -> None:
        """Brings the items into the order of placeholders of these kinds."""
        queues = self._queues()
        for kind, queue in queues.items():
            if kinds.count(kind) != len(queue):
                raise self._miscounted(queue[0][0], len(queue), kinds.count(kind))
        self._items = [queues[kind].popleft() for kind in kinds]

    def _arrange_by_slots(self, token_ids: list[int]) -> None:
        kinds = {slot: kind for kind, slot in self._slots.items()}
        slots = [kinds[token_id] for token_id in token_ids if token_id in kinds]
        queues, order, taken = self._queues(), [], 0
        while taken < len(slots) and queues[slots[taken]]:
            order.append(slots[taken])
            taken += sum(medium.num_tokens for medium in queues[slots[taken]].popleft()[1].media)
        self._arrange(order)

    def _miscounted(self, part: Part, num_items: int, num_placeholders: int) -> ValidationError:
        marks = self._marks[part.kind]
        in_chat = "the chat template may leave out media in this role, or write them otherwise"
        return part.refuse(
            f"the prompt has {num_placeholders} of the placeholder {quote(marks.placeholder)} "
            f"for {num_items} {part.kind} item(s)",
            hint=in_chat if part.where.startswith("messages") else f"write {quote(marks.spelled)} once for each",
        )


def truncate(token_ids: list[int], placed: Placed, kept: int) -> tuple[list[int], Placed]:
    """Keeps at most so many tokens, from the end if `kept` is negative. An item stays whole, or goes whole."""
    first, end = (0, kept) if kept > 0 else (max(0, len(token_ids) + kept), len(token_ids))
    for item in placed:
        if item[0].start < first < item[-1].end:
            first = item[-1].end
        if item[0].start < end < item[-1].end:
            end = item[0].start
    inside = (item for item in placed if first <= item[0].start < end)
    return token_ids[first:end], [[structs.replace(each, start=each.start - first) for each in item] for item in inside]


def flatten(placed: Iterable[Iterable[Medium]]) -> tuple[Medium, ...]:
    return tuple(medium for item in placed for medium in item)
