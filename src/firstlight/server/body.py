"""Reads a JSON body. Its limits apply while it arrives, so an oversized one is never held or decoded."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import accumulate
from typing import TypeVar

import msgspec
from starlette.requests import Request

from firstlight.config.server_options import ServerOptions
from firstlight.log import logger, quote
from firstlight.server.errors import RETRY, HttpError

MAX_JSON_DEPTH = 200  # a schema of 64 levels takes about 135
# Decoding holds up every thread, for a time that follows these counts rather than the bytes.
MAX_JSON_NODES = 2**19  # arrays, objects and keys
MAX_JSON_VALUES = 2**22
_TEXT_BODY_BYTES = 32 * 2**20
_MEDIA_BODY_BYTES = 256 * 2**20  # an hour of 16-bit sound at 24 kHz, in base64
_BODIES_IN_FLIGHT = 8  # of the largest size
_SLICE_BYTES = 2**18  # measured at once, which takes many times as much memory
_MAX_REPORTED_FIELDS = 100
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes

Body = TypeVar("Body", bound=msgspec.Struct)


async def arriving(request: Request, silence_s: float) -> AsyncIterator[bytes]:
    """The pieces of any body, each of which must come within `silence_s` of the last."""
    pieces = request.stream()
    try:
        while True:
            async with asyncio.timeout(silence_s):
                piece = await anext(pieces, None)
            if piece is None:
                return
            yield piece
    except TimeoutError:
        raise HttpError(408, f"nothing more of the body came for {silence_s:g} s") from None


class JsonGauge:
    """Measures JSON text that comes in pieces, at the speed of `bytes` methods."""

    def __init__(self) -> None:
        self.deepest = self.num_nodes = self.num_values = 0
        self._depth = 0
        self._in_string = False
        self._escape = b""

    def push(self, piece: bytes) -> None:
        plain = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if plain.endswith(b"\\") else b""
        parts = plain.split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._in_string ^= len(parts) % 2 == 0
        depths = list(accumulate(memoryview(outside.translate(_STEPS, _NOT_BRACKETS)).cast("b"), initial=self._depth))
        self._depth, self.deepest = depths[-1], max(self.deepest, *depths)
        self.num_nodes += sum(map(outside.count, b"[{:"))
        self.num_values += outside.count(b",")

    def check(self) -> None:
        for count, limit, what in (
            (self.deepest, MAX_JSON_DEPTH, "levels of nesting"),
            (self.num_nodes, MAX_JSON_NODES, "arrays, objects and keys"),
            (self.num_values, MAX_JSON_VALUES, "values"),
        ):
            if count > limit:
                raise HttpError(400, f"the JSON is over the limit of {limit} {what}")


class Bodies:
    def __init__(self, options: ServerOptions, *, takes_media: bool = False) -> None:
        self._max_bytes = options.max_request_bytes or (_MEDIA_BODY_BYTES if takes_media else _TEXT_BODY_BYTES)
        self._max_bytes_held = (_BODIES_IN_FLIGHT // 2 if takes_media else _BODIES_IN_FLIGHT) * self._max_bytes
        self._max_text_bytes = options.max_request_bytes or _TEXT_BODY_BYTES
        self._timeout_s = options.client_timeout
        self._bytes_held = 0
        self._reported: set[str] = set()

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """The body counts against the server's memory until the block ends."""
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HttpError(400, "the Content-Type must be application/json")
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            await self._receive(request, body)
            yield bytes(body).removeprefix(b"\xef\xbb\xbf")
        finally:
            self._bytes_held -= len(body)

    def decode(self, body: bytes, shape: type[Body]) -> Body:
        """Unknown fields are ignored, as in vLLM, but the log names each once."""
        try:
            request = msgspec.json.decode(body, type=shape, strict=False)
            fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            field = re.search(r"at `\$\.(\w+)|required field `(\w+)`$", str(error))
            raise HttpError(400, str(error), param=field and (field[1] or field[2])) from None
        for name in fields.keys() - shape.__struct_fields__:
            if len(self._reported) < _MAX_REPORTED_FIELDS and quote(name) not in self._reported:
                self._reported.add(quote(name))
                logger.warning("a request has the field %s, which is unknown and ignored", quote(name))
        return request

    def check_text(self, size: int) -> None:
        """The room for media is not for text, which takes many times its size to tokenize."""
        if size > self._max_text_bytes:
            limit = f"{self._max_text_bytes} bytes (`--max-request-bytes`)"
            raise HttpError(413, f"apart from its media, the body is over the limit of {limit}")

    async def _receive(self, request: Request, body: bytearray) -> None:
        gauge = JsonGauge()
        async for piece in arriving(request, self._timeout_s):
            body += piece
            self._bytes_held += len(piece)
            self._check_size(len(body))
            if self._bytes_held > self._max_bytes_held:
                raise HttpError(503, "the server is reading too many large requests", headers=RETRY)
            for start in range(0, len(piece), _SLICE_BYTES):  # a batch's line comes in one piece
                gauge.push(piece[start : start + _SLICE_BYTES])
                gauge.check()

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise HttpError(413, f"the body is over the limit of {self._max_bytes} bytes (`--max-request-bytes`)")
