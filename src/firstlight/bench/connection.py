"""An HTTP client light enough for thousands of streams, on a machine that it may share with the server."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import quote as escape
from urllib.parse import urlsplit

import h11

from firstlight.exceptions import OptionError

FAILURES = (OSError, h11.ProtocolError)
_READ_BYTES = 64 * 2**10


class Response:
    """A connection, and the latest answer on it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.status = 0
        self._reader, self._writer = reader, writer
        self._protocol = h11.Connection(h11.CLIENT)

    async def ask(self, request: h11.Request, body: bytes) -> None:
        send = self._protocol.send
        self._writer.write(send(request) + send(h11.Data(body)) + send(h11.EndOfMessage()))
        while not isinstance(event := await self._next_event(), h11.Response):
            pass
        self.status = event.status_code

    async def read_some(self) -> bytes | None:
        """None at the end."""
        event = await self._next_event()
        return bytes(event.data) if isinstance(event, h11.Data) else None

    async def read(self, most: int) -> bytes:
        body = bytearray()
        while len(body) < most and (data := await self.read_some()) is not None:
            body += data
        return bytes(body[:most])

    def reuse(self) -> bool:
        if is_clean := self._protocol.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self._protocol.start_next_cycle()
        return is_clean

    def close(self) -> None:
        self._writer.transport.abort()

    async def _next_event(self) -> object:
        while (event := self._protocol.next_event()) is h11.NEED_DATA:
            data = await self._reader.read(_READ_BYTES)
            if not data and self._protocol.their_state is h11.SEND_RESPONSE:
                raise ConnectionResetError("the server closed the connection without an answer")
            self._protocol.receive_data(data)
        return event


class Client:
    """It goes straight to one address: it uses no proxy, and follows no redirect."""

    def __init__(self, url: str, headers: Mapping[str, str], *, insecure: bool = False) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
                raise ValueError
            self._address = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
            host = parts.netloc.encode("idna").decode()
            h11.Request(method="GET", target="/", headers=[("host", host)])
        except (ValueError, h11.ProtocolError):  # not shown: it could hold a password
            hint = "pass one such as `--base-url http://localhost:8000`, and a key with `--api-key`"
            raise OptionError("the server's address is not valid", hint=hint) from None
        self.url = url.rstrip("/")
        self._root = parts.path.rstrip("/")
        self._headers = {"host": host, "content-type": "application/json"}
        self._headers |= {name.lower(): value for name, value in headers.items()}
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        if self._tls and insecure:
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
        self._idle: list[Response] = []

    @asynccontextmanager
    async def request(self, route: str, body: bytes = b"") -> AsyncIterator[Response]:
        """A POST if there is a body. Raises one of `FAILURES`."""
        root = self._root.removesuffix("/v1") if route.startswith("/v1/") else self._root
        headers = self._headers | {"content-length": str(len(body))}
        target = escape(root + route, safe="/%?=&:")
        request = h11.Request(method="POST" if body else "GET", target=target, headers=list(headers.items()))
        response = await self._ask(request, body)
        try:
            yield response
        finally:
            if response.reuse():
                self._idle.append(response)
            else:
                response.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _ask(self, request: h11.Request, body: bytes) -> Response:
        may_be_stale = bool(self._idle)  # the server may have closed it meanwhile
        while True:
            if may_be_stale:
                response = self._idle.pop()
            else:
                response = Response(*await asyncio.open_connection(*self._address, ssl=self._tls))
            try:
                await response.ask(request, body)
            except BaseException as error:
                response.close()
                if not (may_be_stale and isinstance(error, ConnectionError)):
                    raise
                may_be_stale = False
            else:
                return response
