"""A request while it runs: its outputs as they come, its times, and its end however that comes."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from firstlight.frontend.generation import Choice, Generation, Output
from firstlight.server.metrics import Times
from firstlight.server.service import Service
from firstlight.server.wire import wait_for_disconnect

Addition = tuple[Choice, Output]


class Run:
    def __init__(self, service: Service, generations: Sequence[Generation], arrived_at: float) -> None:
        self.times = Times(0, 0, 0)  # of the choice that finished last
        self._service = service
        self._generations = generations
        self._arrived_at = arrived_at
        self._unfinished = {choice for generation in generations for choice in generation.choices}
        self._first_at: dict[Choice, float] = {}
        self._latest_at: dict[Choice, float] = {}

    async def additions(self, receive: Receive, patience_s: float = 0) -> AsyncGenerator[list[Addition], None]:
        """Yields what has come since the last time, token by token, or nothing when `patience_s` pass in silence.

        Raises if the client leaves or a choice fails. However it ends, the engine stops working on it.
        """
        loop, frontend = asyncio.get_running_loop(), self._service.frontend
        queue: asyncio.Queue[tuple[Choice, Output, float] | None] = asyncio.Queue()

        def listen(choice: Choice, delta: Output) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(queue.put_nowait, (choice, delta, time.monotonic()))

        async def watch() -> None:
            await wait_for_disconnect(receive)
            queue.put_nowait(None)

        watcher = asyncio.create_task(watch())
        try:
            frontend.submit(self._generations, listen)
            while self._unfinished:
                try:
                    async with asyncio.timeout(patience_s or None):
                        items = [await queue.get()]
                except TimeoutError:
                    items = []
                items += [queue.get_nowait() for _ in range(queue.qsize())]
                additions = [self._record(*item) for item in items if item is not None]
                if len(additions) < len(items):
                    raise ClientDisconnect
                yield [
                    (choice, each) for choice, delta in additions if not delta.error for each in delta.pieces or [delta]
                ]
                for _, delta in additions:
                    if delta.error is not None:
                        raise delta.error
        finally:
            watcher.cancel()
            frontend.abort(self._generations)
            for choice in self._unfinished:
                self._service.metrics.finished(choice, "abort", None)
            for generation in self._generations:
                self._service.metrics.request_finished(generation)

    def _record(self, choice: Choice, delta: Output, now: float) -> Addition:
        metrics = self._service.metrics
        if delta.token_ids or delta.pooled:
            if choice not in self._first_at:
                self._first_at[choice] = now
                metrics.first_output(choice, now - self._arrived_at)
            gap_s = now - self._latest_at[choice] if choice in self._latest_at else None
            metrics.output(choice, len(delta.token_ids), gap_s)
            self._latest_at[choice] = now
        if delta.finish_reason:
            self._unfinished.remove(choice)
            started, first = choice.started_at, self._first_at.get(choice)
            if started is not None and first is not None:
                self.times = Times(started - self._arrived_at, first - started, now - first)
            metrics.finished(choice, delta.finish_reason, self.times if first else None)
        return choice, delta
