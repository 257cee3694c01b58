"""The shape that completions and chat completions share: a list of choices, streamed as chunks."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from firstlight.frontend.generation import Choice, Generation, Output
from firstlight.frontend.logprobs import as_logprobs
from firstlight.server.errors import HttpError
from firstlight.server.reply import Reply
from firstlight.server.requests import GenerationRequest, StreamOptions
from firstlight.server.service import Service
from firstlight.server.wire import DONE, Json, encode_event, finite


class ChoicesReply(Reply):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, request: GenerationRequest, generations: list[Generation]) -> None:
        super().__init__(service, request, generations)
        asked, forced = request.stream_options or StreamOptions(), service.options.enable_force_include_usage
        self._final_usage = asked.include_usage or forced
        self._running_usage = (asked.include_usage and asked.continuous_usage_stats) or forced
        self._chunk_head = self._head(self.chunk_object)

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def chunks(self, choice: Choice, delta: Output) -> Iterator[Json]:
        """The fields of each chunk that an addition calls for."""

    def whole_fields(self) -> Json:
        return {}

    def output_details(self) -> Json | None:
        return None

    def prompt_logprobs(self, generation: Generation) -> list[Any] | None:
        if self._request.prompt_logprobs is None or generation.prompt_scores is None:
            return None
        positions = [as_logprobs(scores, self.service.frontend.tokenizer) for scores in generation.prompt_scores]
        for position in positions:
            for entry in position.values():
                entry.logprob = finite(entry.logprob)
        return [None, *positions]

    def whole(self) -> Json:
        body = self._head(self.whole_object) | {"service_tier": None, "system_fingerprint": None}
        body |= {"choices": list(map(self.whole_choice, self.choices)), "usage": self._usage()}
        return body | self.whole_fields()

    def events(self, choice: Choice, delta: Output) -> Iterator[bytes]:
        for chunk in self.chunks(choice, delta):
            yield encode_event(self._chunk_head | chunk | ({"usage": self._usage()} if self._running_usage else {}))

    def closing(self, error: HttpError | None) -> bytes:
        last = b""
        if error is not None:
            last = encode_event(error.body)
        elif self._final_usage:
            last = encode_event(self._chunk_head | {"choices": [], "usage": self._usage()})
        return last + DONE

    def _head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _usage(self) -> Json:
        cached = {"cached_tokens": sum(generation.num_cached_tokens for generation in self.generations)}
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self.num_output_tokens,
            "total_tokens": self.num_prompt_tokens + self.num_output_tokens,
            "prompt_tokens_details": cached if self.service.options.enable_prompt_tokens_details else None,
            "completion_tokens_details": self.output_details(),
        }
