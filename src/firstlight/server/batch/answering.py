"""Takes lines through the application, with a bounded number in hand, and passes on each result as it comes."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from typing import Any

import msgspec
from starlette.types import ASGIApp, Message

from firstlight.log import logger
from firstlight.server.batch.ledger import ID_PREFIX, Ledger
from firstlight.server.batch.lines import Line, LineError, Request
from firstlight.server.batch.results import Failure, Response, Result
from firstlight.server.service import Service

_MAX_BYTES_IN_HAND = 64 * 2**20
_RETRY_S = 1  # when the queue is full, and no other line's end says that there may be room


class _Problem(msgspec.Struct):
    message: str = "the request failed"
    type: str = "error"
    param: str | None = None


class _Refusal(msgspec.Struct):
    error: _Problem


class Answering:
    def __init__(self, app: ASGIApp, service: Service, ledger: Ledger) -> None:
        self._app, self._service, self._ledger = app, service, ledger
        # Enough to fill every step, with as many again ready to take their places.
        self._max_lines = 2 * service.frontend.config.max_num_seqs * len(service.frontend.engine.clients)
        self._headers = [(b"content-type", b"application/json")]
        if keys := service.options.api_key:  # from the environment, where it is meant for servers
            self._headers.append((b"authorization", f"Bearer {keys[0]}".encode()))
        self._room = asyncio.Condition()

    async def run(self, lines: Iterable[tuple[str, Line]], deliver: Callable[[Result], None]) -> None:
        """Raises if the engine fails for good. The lines in hand then get no result, so the next run takes them."""
        in_hand: dict[asyncio.Task[Result], int] = {}
        finished: asyncio.Queue[asyncio.Task[Result]] = asyncio.Queue()
        num_bytes = 0

        async def deliver_one() -> int:
            task = await finished.get()
            deliver(task.result())
            async with self._room:
                self._room.notify()
            return in_hand.pop(task)

        try:
            for result_id, line in lines:
                while len(in_hand) >= self._max_lines or num_bytes > _MAX_BYTES_IN_HAND or not finished.empty():
                    num_bytes -= await deliver_one()
                task = asyncio.create_task(self._answer(result_id, line))
                task.add_done_callback(finished.put_nowait)
                in_hand[task] = len(line.data)
                num_bytes += len(line.data)
            while in_hand:
                await deliver_one()
        finally:
            for task in in_hand:
                task.cancel()
            await asyncio.gather(*in_hand, return_exceptions=True)

    async def _answer(self, result_id: str, line: Line) -> Result:
        try:
            request = self._ledger.request(line)
        except LineError as error:
            return Result(result_id, error.custom_id, error=_failure(line, error.code, str(error), error.param))
        while True:
            status, body = await self._post(request, line)
            if status != 200 and (failure := self._service.status.failure):
                raise copy(failure)
            if status != 503:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_S), self._room:
                    await self._room.wait()
        response = Response(status, f"req_{result_id.removeprefix(ID_PREFIX)}", msgspec.Raw(body))
        if status == 200:
            return Result(result_id, request.custom_id, response)
        problem = msgspec.json.decode(body, type=_Refusal).error
        return Result(
            result_id, request.custom_id, response, _failure(line, problem.type, problem.message, problem.param)
        )

    async def _post(self, request: Request, line: Line) -> tuple[int, bytes]:
        unsent: list[Message] = [{"type": "http.request", "body": bytes(request.body)}]
        head: dict[str, Any] = {}
        parts: list[bytes] = []

        async def receive() -> Message:
            return unsent.pop() if unsent else await asyncio.Future()  # this client never leaves

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                head.update(message)
            else:
                parts.append(message.get("body", b""))

        scope = {"type": "http", "method": "POST", "path": request.url, "query_string": b"", "headers": self._headers}
        try:
            await self._app(scope, receive, send)
        except Exception:  # the application has answered with a 500, and raises so that its server logs it
            logger.exception("line %d met a fault in firstlight", line.number)
        if head["status"] == 200 and not dict(head["headers"])[b"content-type"].startswith(b"application/json"):
            refusal = _Refusal(_Problem("the reply is not JSON, so a batch cannot hold it", "BadRequestError"))
            return 400, msgspec.json.encode(refusal)
        return head["status"], b"".join(parts)


def _failure(line: Line, code: str, message: str, param: str | None) -> Failure:
    return Failure(code, f"line {line.number}: {message}", param, line.number)
