"""Keeps responses in memory, for `previous_response_id` and for reading back."""

import asyncio
import re
import threading
from collections import OrderedDict
from dataclasses import dataclass

import msgspec

from firstlight.log import quote
from firstlight.server.errors import HttpError
from firstlight.server.wire import Json

ID_PREFIX = "resp_"
ID_BYTES = 16  # whoever has a response's id can read its conversation
_ENTRY_BYTES = 400  # what Python takes to hold one
_ITEM_ID = re.compile(rf"[a-z]+_([0-9a-f]{{{2 * ID_BYTES}}})_[0-9]+")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, so the store needs no second index."""
    return f"{prefix}_{response_id.removeprefix(ID_PREFIX)}_{index}"


@dataclass(frozen=True)
class Stored:
    """Both are JSON, whose size is known and which the garbage collector need not walk."""

    response: bytes
    items: bytes  # all that led to it, so that it outlasts the responses before it

    @property
    def num_bytes(self) -> int:
        return len(self.response) + len(self.items) + _ENTRY_BYTES


@dataclass(frozen=True)
class Running:
    """A response in the background."""

    response: bytes
    task: asyncio.Task[None]
    cancelled: asyncio.Event


class ResponseStore:
    """The least recently used go first. Any thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes  # 0: it is off
        self.num_bytes = 0
        self.running: dict[str, Running] = {}  # as many as the queue admits; changed only by the event loop
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.Lock()

    def pack(self, items: list[Json]) -> bytes | None:
        """A conversation as it waits for its response. None if the store is too small for it."""
        packed = msgspec.json.encode(items)
        return packed if len(packed) <= self.max_bytes else None

    def put(self, response: Json, items: bytes) -> bool:
        """False if the store is too small for it."""
        entry = Stored(msgspec.json.encode(response), items)
        if entry.num_bytes > self.max_bytes:
            return False
        with self._lock:
            self._entries[response["id"]] = entry
            self.num_bytes += entry.num_bytes
            while self.num_bytes > self.max_bytes:
                self.num_bytes -= self._entries.popitem(last=False)[1].num_bytes
        return True

    def get(self, response_id: str, param: str) -> Stored:
        with self._lock:
            if response_id in self._entries:
                self._entries.move_to_end(response_id)
                return self._entries[response_id]
        if response_id in self.running:
            raise HttpError(400, f"the response {quote(response_id)} has not finished", param=param)
        raise self._missing("response", response_id, param)

    def delete(self, response_id: str) -> None:
        with self._lock:
            if (entry := self._entries.pop(response_id, None)) is None:
                raise self._missing("response", response_id, "response_id")
            self.num_bytes -= entry.num_bytes

    def conversation(self, response_id: str) -> list[Json]:
        """The items that led to a response, and its own."""
        entry = self.get(response_id, "previous_response_id")
        return [*msgspec.json.decode(entry.items), *msgspec.json.decode(entry.response)["output"]]

    def outputs_around(self, wanted: str) -> dict[str, Json]:
        """By their ids, the output items of the response that has the item `wanted`."""
        found = _ITEM_ID.fullmatch(wanted)
        output = msgspec.json.decode(self.get(ID_PREFIX + found[1], "input").response)["output"] if found else []
        items = {item["id"]: item for item in output}
        if wanted not in items:
            raise self._missing("item", wanted, "input")
        return items

    def _missing(self, what: str, name: str, param: str) -> HttpError:
        why = f"the latest {self.max_bytes} bytes of responses are kept (`--responses-store-bytes`), until a restart"
        message = f"The {what} with id {quote(name)} was not found: {why if self.max_bytes else 'the store is off'}."
        return HttpError(404, message, kind="NotFoundError", param=param)
