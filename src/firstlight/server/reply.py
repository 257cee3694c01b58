"""Runs a generating request and sends its reply, whole or as server-sent events. A protocol says how those look."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from typing import ClassVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from firstlight.exceptions import FirstlightError
from firstlight.frontend.generation import Choice, Generation, Output
from firstlight.log import logger
from firstlight.plan import Scores, TokenScore
from firstlight.readers import Integer, Maybe, Text, read_field
from firstlight.server.admission import Demand
from firstlight.server.errors import HttpError
from firstlight.server.requests import GenerationRequest, QueuedRequest
from firstlight.server.running import Run
from firstlight.server.service import Service
from firstlight.server.wire import WAITING, EventStream, Json, JsonResponse, finite


class WholeReply(ABC):
    """An ASGI response, sent when all its jobs have ended."""

    id_prefix: ClassVar[str]
    conversation_bytes = 0  # what it keeps for the store of responses, which its prompt may be a small part of

    def __init__(self, service: Service, request: QueuedRequest, generations: list[Generation]) -> None:
        self.service = service
        self.generations = generations
        self.choices = [choice for generation in generations for choice in generation.choices]
        self.id = self.id_prefix + read_field("request_id", Text(256), request.request_id or os.urandom(8).hex())
        self.created = int(time.time())
        has_adapter = any(choice.job.adapter for choice in self.choices)
        self.model = request.model if request.model and has_adapter else service.names[0]
        self.num_prompt_tokens = sum(len(generation.prompt.token_ids) for generation in generations)
        self.num_output_tokens = 0  # of a stream: those sent so far

    @abstractmethod
    def whole(self) -> Json:
        """The body, once every choice has finished. It is made on a thread."""

    def visible(self, output: Output) -> Output:
        return output

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.admitted(scope) as run:
            await self._whole(run, scope, receive, send)

    @contextmanager
    def admitted(self, scope: Scope) -> Iterator[Run]:
        """Holds the request's place in the queue, or refuses it."""
        options = self.service.options
        with self.service.admission.hold(Demand.of(self.generations, self.conversation_bytes)):
            for prompt in (generation.prompt for generation in self.generations if options.enable_log_requests):
                logger.info("%r asks %r", self.id, (prompt.text or prompt.token_ids)[: options.max_log_len])
            yield Run(self.service, self.generations, scope["arrived_at"])
        for output in (choice.output for choice in self.choices if options.enable_log_outputs):
            logger.info("%r got %r (%s)", self.id, output.text[: options.max_log_len], output.finish_reason or "abort")

    async def run_to_end(self, run: Run, receive: Receive) -> None:
        async with aclosing(run.additions(receive)) as additions:
            async for _ in additions:
                pass
        self.num_output_tokens = sum(len(self.visible(choice.output).token_ids) for choice in self.choices)

    async def _whole(self, run: Run, scope: Scope, receive: Receive, send: Send) -> None:
        await self.run_to_end(run, receive)
        times = (f"{name.removesuffix('_s')};dur={1000 * value:.1f}" for name, value in run.times._asdict().items())
        headers = {"Server-Timing": ", ".join(times)}
        response = await asyncio.to_thread(lambda: JsonResponse(self.whole(), headers=headers))
        await response(scope, receive, send)


class Reply(WholeReply):
    """One that is generated, and so may be streamed."""

    def __init__(self, service: Service, request: GenerationRequest, generations: list[Generation]) -> None:
        super().__init__(service, request, generations)
        self._request = request
        self._interval = read_field("stream_interval", Maybe(Integer(1)), request.stream_interval)

    @abstractmethod
    def events(self, choice: Choice, delta: Output) -> Iterator[bytes]:
        """What a stream sends for an addition."""

    @abstractmethod
    def closing(self, error: HttpError | None) -> bytes:
        """What ends a stream."""

    def opening(self) -> bytes:
        """What a stream sends before its first token."""
        return b""

    def waiting(self) -> bytes:
        """What a stream sends after a long silence."""
        return WAITING

    def token_name(self, token_id: int) -> str:
        tokenizer = self.service.frontend.tokenizer
        if tokenizer is None or self._request.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return tokenizer.token_text(token_id)

    def scored_token(self, scores: Scores, count: int) -> Json:
        """The sampled token leads the top list, and counts as one of its `count` entries (-1: all)."""
        distinct = list({score.token_id: score for score in scores}.values())
        top = distinct if count == -1 else distinct[:count]
        return self._entry(scores[0]) | {"top_logprobs": [self._entry(score) for score in top]}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.admitted(scope) as run:
            if self._request.stream:
                await self._stream(run, receive, EventStream(send))
            else:
                await self._whole(run, scope, receive, send)

    async def _stream(self, run: Run, receive: Receive, stream: EventStream) -> None:
        options = self.service.options
        interval, patience_s = self._interval or options.stream_interval, options.sse_keep_alive_interval
        unsent: defaultdict[Choice, Output] = defaultdict(Output)
        begun: set[Choice] = set()

        def events(choice: Choice, delta: Output) -> Iterator[bytes]:
            unsent[choice].extend(self.visible(delta))
            if choice in begun and len(unsent[choice].token_ids) < interval and not delta.finish_reason:
                return
            begun.add(choice)
            self.num_output_tokens += len(unsent[choice].token_ids)
            yield from self.events(choice, unsent.pop(choice))

        await stream.open()
        if opening := self.opening():
            await stream.write(opening)
        written_at = time.monotonic()
        try:
            async with aclosing(run.additions(receive, patience_s)) as batches:
                async for additions in batches:
                    body = b"".join(event for addition in additions for event in events(*addition))
                    # A parser can hold text back for as long as a proxy is willing to wait.
                    if body or not additions or 0 < patience_s <= time.monotonic() - written_at:
                        await stream.write(body or self.waiting())
                        written_at = time.monotonic()
            last = self.closing(None)
        except ClientDisconnect:
            last = b""
        except FirstlightError as error:
            last = self.closing(HttpError.of(error))
        await stream.close(last)

    def _entry(self, score: TokenScore) -> Json:
        data = self.service.frontend.prompts.require_tokenizer("logprobs").token_bytes(score.token_id)
        return {"token": self.token_name(score.token_id), "logprob": finite(score.logprob), "bytes": list(data)}
