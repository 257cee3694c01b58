"""Offline inference from Python."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

from firstlight.exceptions import FirstlightError, ValidationError
from firstlight.frontend.chat_template import Chat
from firstlight.frontend.generation import Generation
from firstlight.frontend.media.parts import MediaRequest
from firstlight.frontend.prompts import Tokenization, in_prompt
from firstlight.inputs import PromptType
from firstlight.lora.request import LoRARequest
from firstlight.offline.arguments import EngineArgs, options_of
from firstlight.offline.beams import as_beams, as_sampling_params
from firstlight.offline.llm_engine import LLMEngine
from firstlight.offline.pooling import PoolingMethods
from firstlight.offline.preparing import Prepare, Read, prepare_generation, tokenization
from firstlight.offline.running import Progress, as_prompts, one_each
from firstlight.offline.session import Session
from firstlight.offline.streams import Stream
from firstlight.outputs import BeamSearchOutput, RequestOutput
from firstlight.readers import Integer, Maybe, OneOf, read_field
from firstlight.sampling_params import BeamSearchParams, SamplingParams

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM(PoolingMethods):
    """A model, running in child processes. Any engine option in docs/options.md is a keyword.

    They end, and their memory returns, when the object is closed or dropped.
    """

    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(Session({"model": model, **options}))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**options_of(engine_args))

    @cached_property
    def llm_engine(self) -> LLMEngine:
        return LLMEngine(self._session)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        raise_errors: bool = True,
    ) -> list[RequestOutput]:
        """One output per prompt, in order.

        If a prompt is refused, none is run. With `raise_errors=False` the rest are, and its output has `error`.
        """
        read = partial(self._frontend.prompts.read, mm_processor_kwargs=mm_processor_kwargs)
        readers = [partial(read, prompt) for prompt in as_prompts(prompts)]
        how = tokenization(tokenization_kwargs, add_special_tokens=True)
        return self._run(self._prepare(readers, how, sampling_params, priority, lora_request), use_tqdm, raise_errors)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        *,
        raise_errors: bool = True,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them."""
        formats = OneOf("auto", "string", "openai")
        as_chat = partial(
            Chat,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            template=chat_template,
            content_format=read_field("chat_template_content_format", formats, chat_template_content_format),
            variables=chat_template_kwargs,
            media=MediaRequest(mm_processor_kwargs),
        )
        nested = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if nested else [messages]
        readers = [partial(self._frontend.prompts.read_chat, as_chat(each)) for each in conversations]
        how = tokenization(tokenization_kwargs, add_special_tokens=False)
        return self._run(self._prepare(readers, how, sampling_params, priority, lora_request), use_tqdm, raise_errors)

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: Adapters = None,
        use_tqdm: Progress = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """For each prompt, the best `beam_width` sequences found. `concurrency_limit` prompts are searched at once."""
        readers = [partial(self._frontend.prompts.read, prompt) for prompt in as_prompts(prompts)]
        how, sampling = tokenization(None, add_special_tokens=True), as_sampling_params(params, self._frontend)
        limit = read_field("concurrency_limit", Maybe(Integer(1)), concurrency_limit)
        limit = limit or max(1, self._frontend.config.max_num_seqs // params.beam_width)
        prepare = partial(self._frontend.prepare_beams, length_penalty=params.length_penalty)
        prepared = list(self._prepare(readers, how, sampling, None, lora_request, prepare=prepare))
        prepared.sort(key=lambda item: not isinstance(item, FirstlightError))  # a refusal is raised before any run
        results = []
        for start in range(0, len(prepared), limit):
            results += self._run(prepared[start : start + limit], use_tqdm, raise_errors=True)
        return [as_beams(result, params, self._frontend.tokenizer) for result in results]

    def get_default_sampling_params(self) -> SamplingParams:
        """What is used when a call passes none: the model's own defaults, where it has any."""
        return SamplingParams(**self._frontend.info.defaults.sampling)

    def _prepare(
        self,
        readers: Sequence[Read],
        how: Tokenization,
        params: Params,
        priorities: Sequence[int] | None,
        lora_requests: Adapters,
        *,
        prepare: Prepare | None = None,
    ) -> Iterator[Generation | FirstlightError]:
        all_params = one_each(
            "sampling_params", self.get_default_sampling_params() if params is None else params, len(readers)
        )
        all_priorities = one_each("priority", 0 if priorities is None else priorities, len(readers))
        all_adapters = one_each("lora_request", lora_requests, len(readers))
        rows = zip(readers, all_params, all_priorities, all_adapters, strict=True)
        for index, (read, each, priority, lora_request) in enumerate(rows):
            try:
                yield prepare_generation(self._frontend, read, how, each, priority, lora_request, prepare)
            except ValidationError as error:
                yield in_prompt(error.with_traceback(None), index, len(readers))

    def _run(
        self, prepared: Iterable[Generation | FirstlightError], progress: Progress, raise_errors: bool
    ) -> list[RequestOutput]:
        return [self._request_output(item) for item in self._run_all(prepared, progress, raise_errors)]

    def _request_output(self, generation: Generation | FirstlightError) -> RequestOutput:
        if isinstance(generation, FirstlightError):
            return RequestOutput(str(next(self._request_ids)), None, [], None, [], finished=True, error=generation)
        return Stream(str(next(self._request_ids)), generation, self._frontend.tokenizer).whole()
