"""Reads a batch file, one line at a time."""

import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Literal

import msgspec

from firstlight.log import quote

_URLS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"),
    *("/classify", "/pooling", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)
_PADDING = " \t\r\n\x1a\xa0\ufeff"  # files that were joined have a byte-order mark each
_MAX_ID_LENGTH = 4096


class LineError(Exception):
    """A line fails before it reaches a route."""

    def __init__(self, code: str, message: str, param: str | None = None, custom_id: str | None = None) -> None:
        super().__init__(message)
        self.code, self.param, self.custom_id = code, param, custom_id


class Request(msgspec.Struct):
    custom_id: str
    url: str
    body: msgspec.Raw
    method: Literal["POST"] = "POST"


class _Named(msgspec.Struct):
    custom_id: str


class _Delivery(msgspec.Struct):
    stream: bool | None = None
    background: bool | None = None


@dataclass(frozen=True)
class Line:
    number: int  # from 1, as an editor counts
    data: bytes  # in UTF-8
    is_cut: bool = False  # it is over the limit, and this is its start

    @property
    def digest(self) -> bytes:
        return hashlib.blake2b(self.data, digest_size=16).digest()

    def request(self) -> Request:
        if self.is_cut:
            raise LineError("line_too_long", "the line is over the limit of `--max-request-bytes`")
        try:
            custom_id = msgspec.json.decode(self.data, type=_Named).custom_id
        except msgspec.ValidationError as error:
            raise LineError("invalid_request", str(error), "custom_id") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise LineError("invalid_json_line", str(error)) from None
        if len(custom_id) > _MAX_ID_LENGTH:
            raise LineError("invalid_request", f"`custom_id` is over {_MAX_ID_LENGTH} characters", "custom_id")
        try:
            request = msgspec.json.decode(self.data, type=Request)
            delivery = msgspec.json.decode(request.body, type=_Delivery, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise LineError("invalid_request", str(error), custom_id=custom_id) from None
        if request.url not in _URLS:
            message = f"`url` is {quote(request.url)}, and a batch takes only {', '.join(_URLS)}"
            raise LineError("invalid_url", message, "url", custom_id)
        if name := (delivery.stream and "stream") or (delivery.background and "background"):
            raise LineError("invalid_request", f"`{name}` cannot be true in a batch", name, custom_id)
        return request


def read_lines(file: IO[bytes], max_length: int) -> Iterator[Line]:
    """From the file's start, all that are not blank. No more than `max_length` characters of one are ever held."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    # Bytes that are not UTF-8 pass through, so that only their own line fails.
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape" if "utf-8" in encoding else "replace")
    try:
        for number, start in enumerate(iter(lambda: text.readline(max_length + 1), ""), 1):
            is_cut, rest = len(start) > max_length and not start.endswith("\n"), start
            while rest and not rest.endswith("\n"):
                rest = text.readline(2**20)
            if (content := start.strip(_PADDING)) or is_cut:
                yield Line(number, content.encode(errors="surrogateescape"), is_cut)
    finally:
        if not file.closed:
            text.detach()
