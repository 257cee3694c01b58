"""A reply as a row of parts, each of which opens, grows and closes: reasoning, text and calls."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from firstlight.frontend.generation import Choice, Output
from firstlight.frontend.parsers import Arguments, CallStart, Reasoning
from firstlight.server.reply import Reply
from firstlight.server.service import Service
from firstlight.server.turn import ChatRequest, Turn
from firstlight.server.wire import Json, encode_event

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Part:
    index: int
    kind: Kind
    name: str = ""  # of the tool
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
    pieces: list[str] = field(default_factory=list)
    nonce: str = field(default_factory=lambda: os.urandom(12).hex())

    @property
    def text(self) -> str:
        """Of a call: its arguments."""
        return "".join(self.pieces)


class PartsReply(Reply):
    """A whole reply is read by the same steps as a stream, whose events are then dropped."""

    def __init__(self, service: Service, request: ChatRequest, turn: Turn) -> None:
        super().__init__(service, request, turn.generations)
        (self.choice,) = self.choices
        self.turn = turn
        self.parts: list[Part] = []

    @abstractmethod
    def opened(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def added(self, part: Part, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def finished(self) -> Json:
        """The body, once all parts are closed."""

    def whole(self) -> Json:
        for _ in self.read(self.choice.output):
            pass
        return self.finished()

    def events(self, choice: Choice, delta: Output) -> Iterator[bytes]:
        return map(self.encode, self.read(delta))

    def encode(self, event: Json) -> bytes:
        return f"event: {event['type']}\n".encode() + encode_event(event)

    def read(self, output: Output) -> Iterator[Json]:
        for event in self.turn.read(self.choice, output):
            if isinstance(event, CallStart):
                yield from self._open("call", event.name)
                continue
            kind: Kind = "reasoning" if isinstance(event, Reasoning) else "text"
            if not isinstance(event, Arguments) and (not self.parts or self.parts[-1].kind != kind):
                yield from self._open(kind)
            self.parts[-1].pieces.append(event.text)
            yield from self.added(self.parts[-1], event.text)
        if output.finish_reason:
            if not self.parts:  # clients take the first part without looking
                yield from self._open("text")
            yield from self._close(is_cut=output.finish_reason != "stop")

    def _open(self, kind: Kind, name: str = "") -> Iterator[Json]:
        if self.parts:
            yield from self._close(is_cut=False)
        self.parts.append(Part(len(self.parts), kind, name))
        yield from self.opened(self.parts[-1])

    def _close(self, *, is_cut: bool) -> Iterable[Json]:
        part = self.parts[-1]
        is_whole = _is_json(part.text) if part.kind == "call" else not is_cut
        part.status = "completed" if is_whole else "incomplete"
        return self.closed(part)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
