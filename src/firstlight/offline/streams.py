"""A request's additions, gathered into the `RequestOutput`s that its `output_kind` asks for."""

import threading
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from firstlight.exceptions import FirstlightError, ValidationError
from firstlight.frontend.frontend import Frontend
from firstlight.frontend.generation import Choice, Generation, Output
from firstlight.frontend.logprobs import as_logprobs
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.log import quote
from firstlight.offline.preparing import prepare_generation, tokenization
from firstlight.outputs import CompletionOutput, Logprob, RequestOutput
from firstlight.sampling_params import RequestOutputKind, SamplingParams


class Stream:
    """One thread adds while another takes. What comes between two takes is merged, so a slow reader falls behind
    by one output at most."""

    def __init__(self, request_id: str, generation: Generation, tokenizer: Tokenizer | None) -> None:
        self.request_id = request_id
        self.generation = generation
        self.error: FirstlightError | None = None
        self.on_news: Callable[[], None] = lambda: None  # called once between two takes, on any thread
        self._kind = generation.params.output_kind
        self._tokenizer = tokenizer if generation.params.detokenize else None
        self._lock = threading.Lock()
        self._unfinished = set(generation.choices)
        self._untaken: dict[Choice, Output] = {}
        self._has_told = False
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._totals = {
            choice: CompletionOutput(choice.index, "", [], None, None, lora_request=generation.lora_request)
            for choice in generation.choices
        }

    def add(self, choice: Choice, delta: Output) -> None:
        with self._lock:
            if choice not in self._unfinished:
                return
            self._untaken.setdefault(choice, Output()).extend(delta)
            if delta.finish_reason:
                self._unfinished.remove(choice)
            if delta.error is not None:
                self.error = delta.error
                self._end("error")
            self._tell()

    def abort(self) -> None:
        with self._lock:
            if self._unfinished:
                self._end("abort")
                self._tell()

    def take(self) -> RequestOutput:
        with self._lock:
            untaken, self._untaken, self._has_told, finished = self._untaken, {}, False, not self._unfinished
        outputs = [self._merge(choice, untaken[choice]) for choice in sorted(untaken, key=lambda each: each.index)]
        generation, is_delta = self.generation, self._kind is RequestOutputKind.DELTA
        prompt_logprobs = None if is_delta else self._prompt_logprobs
        if self._prompt_logprobs is None and (scores := generation.prompt_scores) is not None:
            prompt_logprobs = self._prompt_logprobs = [None, *(as_logprobs(each, self._tokenizer) for each in scores)]
        if not is_delta:
            totals = self._totals.values()
            outputs = [replace(each, token_ids=each.token_ids.copy(), logprobs=copy(each.logprobs)) for each in totals]
        return RequestOutput(
            request_id=self.request_id,
            prompt=generation.prompt.text,
            prompt_token_ids=generation.prompt.token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=outputs,
            finished=finished,
            lora_request=generation.lora_request,
            num_cached_tokens=generation.num_cached_tokens,
            error=self.error,
        )

    def whole(self) -> RequestOutput:
        """In place of `add` and `take`, for a request that has finished."""
        self._untaken = {choice: choice.output for choice in self._unfinished}
        self._unfinished = set()
        return self.take()

    def _end(self, reason: str) -> None:
        for choice in self._unfinished:
            self._untaken.setdefault(choice, Output()).finish_reason = reason
        self._unfinished = set()

    def _tell(self) -> None:
        if not self._has_told and not (self._unfinished and self._kind is RequestOutputKind.FINAL_ONLY):
            self._has_told = True
            self.on_news()

    def _merge(self, choice: Choice, delta: Output) -> CompletionOutput:
        """Adds to the choice's total, and returns the addition alone."""
        total, logprobs = self._totals[choice], None
        total.text += delta.text
        total.token_ids += delta.token_ids
        total.finish_reason, total.stop_reason = delta.finish_reason, delta.stop_reason
        if choice.job.sampling.logprobs is not None:
            logprobs = [as_logprobs(scores, self._tokenizer) for scores in delta.scores]
            total.logprobs = total.logprobs or []
            total.logprobs += logprobs
            total.cumulative_logprob = sum((each[0].logprob for each in delta.scores), total.cumulative_logprob or 0.0)
        return replace(total, text=delta.text, token_ids=delta.token_ids, logprobs=logprobs)


class Request:
    """It exists from before its prompt is read, so that an early abort is not lost."""

    def __init__(self, request_id: str) -> None:
        self.id = request_id
        self.stream: Stream | None = None
        self.is_aborted = False


class Requests:
    """The unfinished requests of an `AsyncLLM` or an `LLMEngine`. Several may have one id."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._by_id: dict[str, list[Request]] = {}
        self._count = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._count

    def open(self, request_id: str) -> Request:
        if not isinstance(request_id, str):
            raise ValidationError(f"`request_id` must be a string, not {quote(request_id)}", param="request_id")
        with self._lock:
            self._by_id.setdefault(request_id, []).append(request := Request(request_id))
            self._count += 1
        return request

    def prepare(
        self,
        request: Request,
        prompt: object,
        params: SamplingParams,
        lora_request: Any,
        tokenization_kwargs: Mapping[str, Any] | None,
        priority: int,
    ) -> Stream:
        """It can take a while, and nothing runs until `submit`."""
        frontend, how = self._frontend, tokenization(tokenization_kwargs, add_special_tokens=True)
        read = partial(frontend.prompts.read, prompt)
        generation = prepare_generation(frontend, read, how, params, priority, lora_request)
        return Stream(request.id, generation, frontend.tokenizer)

    def submit(self, request: Request, stream: Stream, on_news: Callable[[], None]) -> None:
        request.stream, stream.on_news = stream, on_news
        self._frontend.submit([stream.generation], stream.add)
        if request.is_aborted:
            self._stop(request)

    def abort(self, request_ids: str | Iterable[str]) -> list[Request]:
        """Each has one last output to take. An unknown id is of a request that has ended."""
        named = [request_ids] if isinstance(request_ids, str) else list(request_ids)
        with self._lock:
            requests = [request for request_id in named for request in self._by_id.get(request_id, ())]
        for request in requests:
            self._stop(request)
        return requests

    def close(self, request: Request) -> None:
        """However it has ended, and any number of times."""
        with self._lock:
            if request not in (namesakes := self._by_id.get(request.id, [])):
                return
            namesakes.remove(request)
            self._count -= 1
            if not namesakes:
                del self._by_id[request.id]
        self._stop(request)
        request.stream = None

    def _stop(self, request: Request) -> None:
        request.is_aborted = True
        if (stream := request.stream) is not None:
            self._frontend.abort([stream.generation])
            stream.abort()
