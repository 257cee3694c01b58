"""How replies go out, as JSON or as server-sent events, and how a client's leaving is heard."""

import math
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Send

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
WAITING = b": waiting\n\n"  # a comment, which keeps a silent stream open
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the events back
)


def finite(logprob: float) -> float:
    """JSON has neither infinity nor NaN."""
    return -9999.0 if math.isnan(logprob) else max(logprob, -9999.0)


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def encode_event(data: Json) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class EventStream:
    def __init__(self, send: Send) -> None:
        self._send = send

    async def open(self) -> None:
        """From here on, a failure can no longer have a status of its own."""
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})

    async def write(self, events: bytes) -> None:
        await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def close(self, events: bytes) -> None:
        await self._send({"type": "http.response.body", "body": events})


async def wait_for_disconnect(receive: Receive) -> None:
    """For a request whose body has been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
