"""Collects the items or blocks of a request into the messages that chat templates are written for."""

from collections.abc import Callable, Sequence

from firstlight.exceptions import ValidationError
from firstlight.log import quote
from firstlight.server.wire import Json

Piece = str | Json  # text, or a medium as a part of a chat message
ORIGIN = "origin"  # in such a part: where the request has it


def medium(kind: str, url: str, where: str) -> Json:
    return {"type": f"{kind}_url", f"{kind}_url": url, ORIGIN: where}


def function(name: str, description: str | None, parameters: Json | None, *, strict: bool | None) -> Json:
    """A tool as a chat request has it."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


class Conversation:
    """Neighbours with one role become one message, since many templates demand that roles alternate."""

    def __init__(self, takes_late_system: Callable[[], bool], param: str) -> None:
        """`param` is the request's field for the conversation."""
        self._takes_late_system = takes_late_system
        self._param = param
        self._messages: list[Json] = []
        self._names: dict[str, str] = {}  # of the tools, by their calls' ids
        self._attachments: list[Piece] = []  # media in the latest results

    def instruct(self, pieces: Sequence[Piece]) -> None:
        """A late instruction keeps its place. Moved to the top, it would make each turn miss the prefix cache."""
        if any(pieces):
            is_first = all(message["role"] == "system" for message in self._messages)
            self.say("system" if is_first or self._takes_late_system() else "user", pieces)

    def say(self, role: str, pieces: Sequence[Piece]) -> None:
        self._message(role)["content"] += _parts(pieces)

    def think(self, text: str) -> None:
        if text:
            self._message("assistant").setdefault("reasoning", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self._names[call_id] = name
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message("assistant").setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, pieces: Sequence[Piece], where: str) -> None:
        """Few templates show media in a result, so they follow the results as the user's."""
        if call_id not in self._names:
            problem = f"`{where}` answers the call {quote(call_id)}, which is not in the conversation before it"
            raise ValidationError(problem, param=self._param)
        content = _parts([piece for piece in pieces if isinstance(piece, str)])
        self._messages.append(
            {"role": "tool", "tool_call_id": call_id, "name": self._names[call_id], "content": content}
        )
        self._attachments += [piece for piece in pieces if not isinstance(piece, str)]

    def finish(self) -> list[Json]:
        self._attach()
        if not self._messages:
            raise ValidationError(f"`{self._param}` is empty", param=self._param)
        return [
            message | {"reasoning": "\n".join(message["reasoning"])} if "reasoning" in message else message
            for message in self._messages
        ]

    def _message(self, role: str) -> Json:
        self._attach()
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]

    def _attach(self) -> None:
        if self._attachments:
            self._messages.append({"role": "user", "content": self._attachments})
            self._attachments = []


def _parts(pieces: Sequence[Piece]) -> list[Json]:
    return [{"type": "text", "text": piece} if isinstance(piece, str) else piece for piece in pieces if piece]
