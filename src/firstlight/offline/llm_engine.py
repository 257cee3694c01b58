"""Requests added one by one, and their outputs fetched in a loop."""

from collections.abc import Iterable, Mapping
from copy import copy
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self

from firstlight.inputs import PromptType
from firstlight.offline.arguments import EngineArgs, options_of
from firstlight.offline.session import Blocking, Session
from firstlight.offline.streams import Request, Requests
from firstlight.outputs import RequestOutput
from firstlight.sampling_params import SamplingParams

_LOOK_UP_S = 0.1  # for another thread's abort or sleep


class LLMEngine(Blocking):
    """The engine steps by itself, so `step` only collects: it can return several tokens of a request at once."""

    def __init__(self, session: Session) -> None:
        """Use `from_engine_args`."""
        super().__init__(session)
        self._requests = Requests(self._frontend)
        self._news: SimpleQueue[Request] = SimpleQueue()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> Self:
        return cls(Session(options_of(engine_args)))

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: Any = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        priority: int = 0,
    ) -> str:
        request = self._requests.open(request_id)
        try:
            stream = self._requests.prepare(request, prompt, params, lora_request, tokenization_kwargs, priority)
            self._requests.submit(request, stream, partial(self._news.put, request))
        except BaseException:
            self._requests.close(request)
            raise
        return request_id

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They give no more outputs."""
        for request in self._requests.abort(request_ids):
            self._requests.close(request)

    def step(self) -> list[RequestOutput]:
        """Waits for news, unless none can come. A request that failed is `finished`, with its `error` set."""
        outputs: list[RequestOutput] = []
        while not outputs and self.has_unfinished_requests():
            try:
                requests = [self._news.get(timeout=_LOOK_UP_S)]
            except Empty:
                if self.is_sleeping():
                    break
                continue
            requests += [self._news.get_nowait() for _ in range(self._news.qsize())]
            for request in requests:
                if (stream := request.stream) is not None:
                    outputs.append(stream.take())
                    if outputs[-1].finished:
                        self._requests.close(request)
        if (failure := self._frontend.engine.failure) and any(output.error for output in outputs):
            raise copy(failure)
        return outputs

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def get_num_unfinished_requests(self) -> int:
        return len(self._requests)
