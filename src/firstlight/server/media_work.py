"""Threads for requests with media. They are apart from the rest, so a slow URL or a long video holds up no text."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from firstlight.server.errors import RETRY, HttpError
from firstlight.server.wire import wait_for_disconnect

_THREADS = 32  # most of them wait: for a URL, or for their turn to decode
_MAX_REQUESTS = 1024

Result = TypeVar("Result")


class MediaWork:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "media")
        self._num_requests = 0

    async def run(self, http: Request, work: Callable[[threading.Event], Result]) -> Result:
        """For a request whose body has been read. If its client leaves, the event that `work` is given is set."""
        if self._num_requests >= _MAX_REQUESTS:
            raise HttpError(503, f"the server is full: it is reading {_MAX_REQUESTS} requests' media", headers=RETRY)
        abandoned = threading.Event()
        future = self._pool.submit(work, abandoned)

        async def watch() -> None:
            await wait_for_disconnect(http.receive)
            abandoned.set()
            future.cancel()  # if it has not begun

        watcher, done = asyncio.create_task(watch()), asyncio.wrap_future(future)
        self._num_requests += 1
        try:
            await asyncio.wait([done])
        finally:
            self._num_requests -= 1
            watcher.cancel()
        error = None if done.cancelled() else done.exception()
        if abandoned.is_set():
            raise ClientDisconnect from error
        return done.result()
