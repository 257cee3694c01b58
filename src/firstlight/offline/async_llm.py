"""Streaming from asyncio code."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from copy import copy
from dataclasses import replace
from typing import Any, Self

from firstlight.frontend.generation import Handling
from firstlight.inputs import PromptType
from firstlight.offline.arguments import EngineArgs, options_of
from firstlight.offline.pooling import as_tensor, output_of, reading_of
from firstlight.offline.session import Loaded, Session
from firstlight.offline.streams import Request, Requests, Stream
from firstlight.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from firstlight.pooling_params import PoolingParams
from firstlight.sampling_params import SamplingParams


class AsyncLLM(Loaded):
    """It belongs to no event loop: it may be made outside one, and used from several."""

    def __init__(self, session: Session) -> None:
        """Use `from_engine_args`."""
        super().__init__(session)
        self._requests = Requests(self._frontend)

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: object = None
    ) -> Self:
        """Blocks until the model is ready. The other arguments change nothing."""
        return cls(Session(options_of(engine_args)))

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields as `output_kind` asks, up to an output that is `finished`. Closing or cancelling it aborts."""
        arguments = prompt, sampling_params, lora_request, tokenization_kwargs, priority
        async with aclosing(self._follow(request_id, lambda each: self._requests.prepare(each, *arguments))) as outputs:
            async for output in outputs:
                yield output

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yields the one output of `LLM.encode`, or none if it is aborted."""
        pooler, results = self._frontend.require_pooler(), []
        reading = replace(reading_of(tokenization_kwargs, lora_request), handling=Handling(priority))

        def prepare(request: Request) -> Stream:
            results.extend(pooler.pool([prompt], [pooling_params], reading))
            return Stream(request.id, results[0].generations[0], None)

        async with aclosing(self._follow(request_id, prepare)) as outputs:
            async for output in outputs:
                if output.finished and results[0].generations[0].choices[0].output.pooled:
                    yield output_of(PoolingRequestOutput, request_id, results[0], as_tensor)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request's last output has the finish reason `abort`."""
        self._requests.abort(request_id)

    def get_num_unfinished_requests(self) -> int:
        return len(self._requests)

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        self._frontend.engine.reset_prefix_cache()
        return True

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """As `LLM.sleep`. Requests that come meanwhile wait for `wake_up`."""
        await asyncio.to_thread(self._frontend.engine.sleep.begin, level, mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        return await asyncio.to_thread(self._frontend.engine.sleep.end, tags)

    async def is_sleeping(self) -> bool:
        return self._frontend.engine.sleep.is_sleeping

    async def check_health(self) -> None:
        """Raises once the engine has failed for good, or has been shut down."""
        if failure := self._frontend.engine.failure:
            raise copy(failure)

    @property
    def errored(self) -> bool:
        return self._frontend.engine.failure is not None

    @property
    def is_running(self) -> bool:
        return not self.errored

    def shutdown(self, timeout: float | None = None) -> None:
        self.close()

    async def _follow(
        self, request_id: str, prepare: Callable[[Request], Stream]
    ) -> AsyncGenerator[RequestOutput, None]:
        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def on_news() -> None:
            with suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(news.set)

        request = self._requests.open(request_id)
        try:
            stream = await asyncio.to_thread(prepare, request)
            self._requests.submit(request, stream, on_news)
            finished = False
            while not finished:
                await news.wait()
                news.clear()
                output = stream.take()
                if output.error is not None:
                    raise copy(self._frontend.engine.failure or output.error)
                if finished := output.finished:
                    self._requests.close(request)
                yield output
        finally:
            self._requests.close(request)
