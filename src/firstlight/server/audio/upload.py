"""Reads a multipart form with one file. Its limits apply while it arrives, and nothing is written to disk."""

import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from firstlight.config.server_options import ServerOptions
from firstlight.log import quote
from firstlight.server.body import arriving
from firstlight.server.errors import RETRY, HttpError

FILE = "file"
MAX_OTHER_BYTES = 2**18  # of a form, beside its file
_FILES_IN_FLIGHT = 4  # of the largest size
_SLICE_BYTES = 2**16  # parsed between two looks at the limits


class Form:
    def __init__(self, boundary: bytes) -> None:
        self.fields: dict[str, list[str]] = {}
        self.file: io.BytesIO | None = None
        self.num_bytes = self.num_file_bytes = 0
        self.is_complete = False
        self._header, self._value, self._name = b"", b"", ""
        self._part = io.BytesIO()
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._add_to_header,
                "on_header_value": self._add_to_value,
                "on_header_end": self._end_header,
                "on_part_data": self._add_to_part,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def push(self, piece: bytes) -> None:
        self.num_bytes += len(piece)
        self._parser.write(piece)

    def close(self) -> None:
        """Frees the memory now. The form and its parser refer to each other, and would wait for the collector."""
        self.file, self._part = None, io.BytesIO()

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _add_to_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._name = parse_options_header(self._value)[1].get(b"name", b"").decode(errors="replace")
        self._header = self._value = b""

    def _add_to_part(self, data: bytes, start: int, end: int) -> None:
        self._part.write(data[start:end])
        if self._name == FILE:
            self.num_file_bytes += end - start

    def _end_part(self) -> None:
        name, part, self._name, self._part = self._name, self._part, "", io.BytesIO()
        if name != FILE:
            try:
                self.fields.setdefault(name, []).append(part.getvalue().decode())
            except UnicodeDecodeError:
                message = f"the field {quote(name)} is not UTF-8 text; a recording goes in the field `{FILE}`"
                raise HttpError(400, message) from None
        elif self.file is None:
            self.file = part
        else:
            raise HttpError(400, f"the form has `{FILE}` twice; send each recording on its own", param=FILE)

    def _end(self) -> None:
        self.is_complete = True


class Uploads:
    def __init__(self, options: ServerOptions) -> None:
        self._max_file_bytes = int(options.max_audio_clip_filesize_mb * 2**20)
        self._timeout_s = options.client_timeout
        self._bytes_held = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[tuple[dict[str, list[str]], bytes]]:
        """The fields and the file, which count against the server's memory until the block ends."""
        kind, parameters = parse_options_header(request.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
            raise HttpError(400, "the Content-Type must be multipart/form-data with a boundary, as `curl -F` sends it")
        self._check_file(int(request.headers.get("content-length", 0)) - MAX_OTHER_BYTES)
        form = None
        try:
            form = Form(parameters[b"boundary"])
            await self._receive(request, form)
            if form.file is None:
                raise HttpError(400, f"the form has no `{FILE}`; with curl, add `-F {FILE}=@speech.wav`", param=FILE)
            yield form.fields, form.file.getvalue()
        except FormParserError as error:
            raise HttpError(400, f"the multipart body is damaged: {quote(str(error))}") from None
        finally:
            if form is not None:
                self._bytes_held -= form.num_bytes
                form.close()

    async def _receive(self, request: Request, form: Form) -> None:
        async for piece in arriving(request, self._timeout_s):
            for start in range(0, len(piece), _SLICE_BYTES):
                self._push(form, piece[start : start + _SLICE_BYTES])
        if not form.is_complete:
            raise HttpError(400, "the multipart body ends before its last boundary")

    def _push(self, form: Form, piece: bytes) -> None:
        self._bytes_held += len(piece)
        form.push(piece)
        self._check_file(form.num_file_bytes)
        if form.num_bytes - form.num_file_bytes > MAX_OTHER_BYTES:
            raise HttpError(413, f"apart from `{FILE}`, the form is over the limit of {MAX_OTHER_BYTES} bytes")
        if self._bytes_held > _FILES_IN_FLIGHT * (self._max_file_bytes + MAX_OTHER_BYTES):
            raise HttpError(503, "the server is reading too many large requests", headers=RETRY)

    def _check_file(self, size: int) -> None:
        if size > self._max_file_bytes:
            message = f"`{FILE}` is over the limit of {self._max_file_bytes} bytes (`--max-audio-clip-filesize-mb`)"
            raise HttpError(413, message, param=FILE)
