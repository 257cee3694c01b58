"""A transcription while it runs: a few windows at a time, and their text in order."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from itertools import islice
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from firstlight.frontend.generation import Generation, Output
from firstlight.frontend.transcription import Segment, Transcription
from firstlight.server.running import Run
from firstlight.server.service import Service
from firstlight.server.wire import wait_for_disconnect

# Enough to share each pass over the weights, and few enough that a later request does not wait for an hour of sound.
MAX_WINDOWS_AT_ONCE = 8

OnText = Callable[[str], None]


class Hearing:
    def __init__(self, service: Service, transcription: Transcription) -> None:
        self.transcription = transcription
        self.segments: list[Segment] = []
        self.num_prompt_tokens = self.num_output_tokens = 0
        self._service = service
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    async def texts(self, receive: Receive, patience_s: float = 0) -> AsyncGenerator[str, None]:
        """Yields the transcript in pieces, and an empty one when `patience_s` pass in silence.

        Raises if the client leaves or a window fails. However it ends, the engine stops working on it.
        """
        queue: asyncio.Queue[str | asyncio.Task[None]] = asyncio.Queue()
        tasks = [asyncio.create_task(self._hear_all(queue.put_nowait)), asyncio.create_task(_watch(receive))]
        for task in tasks:
            task.add_done_callback(queue.put_nowait)
        try:
            while True:
                try:
                    async with asyncio.timeout(patience_s or None):
                        item = await queue.get()
                except TimeoutError:
                    yield ""
                    continue
                if not isinstance(item, str):
                    item.result()
                    return
                if piece := item if self._pieces else item.lstrip():
                    self._pieces.append(piece)
                    yield piece
        finally:
            await _cancel(tasks)

    async def _hear_all(self, on_text: OnText) -> None:
        transcription = self.transcription
        if detection := await asyncio.to_thread(transcription.detection):
            await self._run([detection], lambda delta: None)
            transcription.take_detected(detection.choices[0].output)
        spans = iter(transcription.spans)
        running: deque[tuple[asyncio.Task[list[Segment]], asyncio.Queue[str | None]]] = deque()
        try:
            while True:
                running.extend(map(self._start, islice(spans, MAX_WINDOWS_AT_ONCE - len(running))))
                if not running:
                    return
                task, texts = running[0]
                while (text := await texts.get()) is not None:
                    on_text(text)
                self.segments += task.result()
                running.popleft()
        finally:
            await _cancel([task for task, _ in running])

    def _start(self, span: range) -> tuple[asyncio.Task[list[Segment]], asyncio.Queue[str | None]]:
        texts: asyncio.Queue[str | None] = asyncio.Queue()
        task = asyncio.create_task(self._hear(span, texts.put_nowait))
        task.add_done_callback(lambda _: texts.put_nowait(None))
        return task, texts

    async def _hear(self, span: range | None, on_text: OnText) -> list[Segment]:
        segments = []
        while span is not None:
            window = await asyncio.to_thread(self.transcription.open, span)
            self.num_prompt_tokens += len(window.generations[0].prompt.token_ids)

            def take(delta: Output, read: Callable[[Output], str] = window.read) -> None:
                self.num_output_tokens += len(delta.token_ids)
                on_text(read(delta))

            await self._run(window.generations, take)
            if self.transcription.order.is_timed:
                segments += window.segments()
            span = window.unheard()
        return segments

    async def _run(self, generations: Sequence[Generation], take: Callable[[Output], None]) -> None:
        """`take` gets the additions to the first of them."""
        async with aclosing(Run(self._service, generations, time.monotonic()).additions(_never)) as batches:
            async for additions in batches:
                for choice, delta in additions:
                    if choice.generation is generations[0]:
                        take(delta)


async def _watch(receive: Receive) -> None:
    await wait_for_disconnect(receive)
    raise ClientDisconnect


async def _never() -> Message:
    """Stands in for the connection, which is watched once for all windows."""
    never: asyncio.Future[Message] = asyncio.Future()
    return await never


async def _cancel(tasks: Sequence[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
