"""Offline inference from Python."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from functools import cached_property, partial
from numbers import Integral
from queue import SimpleQueue
from typing import Any, Self

from tqdm.auto import tqdm

from firstlight.exceptions import EngineError, FirstlightError, ValidationError
from firstlight.frontend.chat_template import Chat
from firstlight.frontend.generation import Choice, Generation, Handling, Output
from firstlight.frontend.media.parts import MediaRequest
from firstlight.frontend.prompts import Prompt, Tokenization
from firstlight.inputs import PromptType
from firstlight.log import quote
from firstlight.offline.arguments import EngineArgs, options_of
from firstlight.offline.beams import as_beams, as_sampling_params
from firstlight.offline.llm_engine import LLMEngine
from firstlight.offline.session import Blocking, Session, tokenization
from firstlight.offline.streams import Stream
from firstlight.outputs import BeamSearchOutput, RequestOutput
from firstlight.readers import Integer, Maybe, OneOf
from firstlight.sampling_params import BeamSearchParams, SamplingParams, read_field

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Progress = bool | Callable[..., Any]


class LLM(Blocking):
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
        lora_request: None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        raise_errors: bool = True,
    ) -> list[RequestOutput]:
        """One output per prompt, in order.

        If a prompt is refused, none is run. With `raise_errors=False` the rest are, and its output has `error`.
        """
        _refuse_unsupported(lora_request=lora_request)
        read = partial(self._frontend.prompts.read, mm_processor_kwargs=mm_processor_kwargs)
        readers = [partial(read, prompt) for prompt in _as_prompts(prompts)]
        how = tokenization(tokenization_kwargs, add_special_tokens=True)
        return self._run(self._prepare(readers, how, sampling_params, priority), use_tqdm, raise_errors)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        lora_request: None = None,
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
        _refuse_unsupported(lora_request=lora_request)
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
        return self._run(self._prepare(readers, how, sampling_params, priority), use_tqdm, raise_errors)

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: None = None,
        use_tqdm: Progress = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """For each prompt, the best `beam_width` sequences found. `concurrency_limit` prompts are searched at once."""
        _refuse_unsupported(lora_request=lora_request)
        readers = [partial(self._frontend.prompts.read, prompt) for prompt in _as_prompts(prompts)]
        how, sampling = tokenization(None, add_special_tokens=True), as_sampling_params(params, self._frontend)
        limit = read_field("concurrency_limit", Maybe(Integer(1)), concurrency_limit)
        limit = limit or max(1, self._frontend.config.max_num_seqs // params.beam_width)
        prepare = partial(self._frontend.prepare_beams, length_penalty=params.length_penalty)
        prepared = list(self._prepare(readers, how, sampling, None, prepare=prepare))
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
        readers: Sequence[Callable[[Tokenization], Prompt]],
        how: Callable[..., Tokenization],
        params: Params,
        priorities: Sequence[int] | None,
        *,
        prepare: Callable[[Prompt, SamplingParams, Handling], Generation] | None = None,
    ) -> Iterator[Generation | FirstlightError]:
        prepare = prepare or self._frontend.prepare
        all_params = _one_each(
            "sampling_params", self.get_default_sampling_params() if params is None else params, len(readers)
        )
        all_priorities = _one_each("priority", 0 if priorities is None else priorities, len(readers))
        for index, (read, each, priority) in enumerate(zip(readers, all_params, all_priorities, strict=True)):
            try:
                if not isinstance(each, SamplingParams):
                    raise ValidationError(f"`sampling_params` must be SamplingParams, not {quote(each)}")
                yield prepare(read(how(max_tokens=each.max_tokens)), each.clone(), Handling(priority))
            except ValidationError as error:
                yield _placed(error.with_traceback(None), index, len(readers))

    def _run(
        self, prepared: Iterable[Generation | FirstlightError], progress: Progress, raise_errors: bool
    ) -> list[RequestOutput]:
        items: list[Generation | FirstlightError] = []
        for item in prepared:
            if raise_errors and isinstance(item, FirstlightError):
                raise copy(item)  # one that this frame held would keep the `LLM` alive, in a cycle
            items.append(item)
        places = {item: index for index, item in enumerate(items) if isinstance(item, Generation)}
        with closing(self._finished_choices(list(places), progress)) as choices:
            for choice in choices:
                if choice.output.error is not None:
                    if failure := self._frontend.engine.failure:  # it holds the class, the kind and the fix
                        self._report.save(failure)
                        if raise_errors:
                            raise copy(failure)
                    index = places[choice.generation]
                    items[index] = error = _placed(choice.output.error, index, len(items))
                    if raise_errors:
                        raise copy(error)
        return [self._request_output(item) for item in items]

    def _finished_choices(self, generations: list[Generation], progress: Progress) -> Generator[Choice, None, None]:
        if self.is_sleeping():
            raise EngineError("the engine is asleep", hint="call `wake_up()` first")
        finished: SimpleQueue[Choice] = SimpleQueue()

        def listen(choice: Choice, delta: Output) -> None:
            if delta.finish_reason:
                finished.put(choice)

        total, num_tokens = sum(len(generation.choices) for generation in generations), 0
        new_bar = progress if callable(progress) else partial(tqdm, disable=not progress)
        try:
            self._frontend.submit(generations, listen)
            with new_bar(total=total, desc="Generating", unit="seq", dynamic_ncols=True) as bar:
                for _ in range(total):
                    choice = finished.get()
                    yield choice
                    num_tokens += len(choice.output.token_ids)
                    bar.set_postfix_str(f"{num_tokens} tokens out", refresh=False)
                    bar.update()
        finally:
            self._frontend.abort(generations)  # what is left after an error or Ctrl-C

    def _request_output(self, generation: Generation | FirstlightError) -> RequestOutput:
        if isinstance(generation, FirstlightError):
            return RequestOutput(str(next(self._request_ids)), None, [], None, [], finished=True, error=generation)
        return Stream(str(next(self._request_ids)), generation, self._frontend.tokenizer).whole()


def _as_prompts(prompts: PromptType | Sequence[PromptType]) -> Sequence[object]:
    many = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    return [many] if many and isinstance(many[0], Integral) else many


def _placed(error: FirstlightError, index: int, count: int) -> FirstlightError:
    if count > 1:
        error.note = "; ".join(filter(None, (f"in prompt {index} of {count}, counting from 0", error.note)))
    return error


def _refuse_unsupported(**arguments: object) -> None:
    for name, value in arguments.items():
        if value:
            raise ValidationError(f"`{name}` is not supported yet", param=name)


def _one_each(name: str, given: object, count: int) -> Sequence[Any]:
    items = list(given) if isinstance(given, Iterable) else [given] * count
    if len(items) != count:
        raise ValidationError(f"`{name}` has {len(items)} items for {count} prompts", param=name)
    return items
