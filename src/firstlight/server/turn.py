"""The chat request, and the turn that answers it. Every protocol for conversations is translated to these."""

import threading
from typing import Any, Literal

from firstlight.exceptions import ValidationError
from firstlight.frontend.chat_template import Chat
from firstlight.frontend.generation import Choice, Handling, Output
from firstlight.frontend.media.parts import MediaRequest
from firstlight.frontend.parsers import Event, Reasoning, ReplyParser
from firstlight.readers import Integer, Maybe, read_field
from firstlight.server.requests import GenerationRequest, Request
from firstlight.server.service import Service
from firstlight.server.tools import ToolChoice
from firstlight.server.wire import Json

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatRequest(GenerationRequest, kw_only=True):
    messages: list[Json]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    documents: list[Json] | None = None
    reasoning_effort: Effort | None = None
    include_reasoning: bool | None = None
    tools: list[Json] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: Any = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None

    @classmethod
    def like(cls, request: Request) -> "ChatRequest":
        """With the fields that another route's request has under the same names."""
        shared = set(request.__struct_fields__) & set(cls.__struct_fields__)
        return cls(**{name: getattr(request, name) for name in shared})

    def chat(self, service: Service, abandoned: threading.Event | None, *, with_tools: bool = True) -> Chat:
        self.refuse("functions")
        for name in ("mm_processor_kwargs", "media_io_kwargs"):
            if getattr(self, name) and not service.options.trust_request_mm_kwargs:
                raise ValidationError(
                    f"a request may not bring its own `{name}`",
                    param=name,
                    hint="start the server with `--trust-request-mm-kwargs`",
                )
        variables: Json = {"documents": self.documents} if self.documents else {}
        if self.reasoning_effort:
            variables |= {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        variables |= self.chat_template_kwargs or {}
        template = self.chat_template or variables.pop("chat_template", None)
        if template is not None and not (service.options.trust_request_chat_template and isinstance(template, str)):
            raise ValidationError(
                "a request may not bring its own `chat_template`",
                param="chat_template",
                hint="start the server with `--trust-request-chat-template`, and pass it as a string",
            )
        return Chat(
            self.messages,
            tools=self.tools if with_tools else None,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
            template=template,
            variables=variables,
            media=MediaRequest(self.mm_processor_kwargs, self.media_io_kwargs, abandoned),
        )


class Turn:
    """A chat request that is checked and ready to run, and the parsers that read its output."""

    def __init__(self, service: Service, request: ChatRequest, abandoned: threading.Event | None) -> None:
        frontend = service.frontend
        if request.top_logprobs and not request.logprobs:
            raise ValidationError("`top_logprobs` needs `logprobs` to be true", param="top_logprobs")
        read_field("top_logprobs", Maybe(Integer(-1)), request.top_logprobs)
        read_field("max_completion_tokens", Maybe(Integer(1)), request.max_completion_tokens)
        params = request.sampling_params(
            {"max_tokens": None} | frontend.info.defaults.sampling,
            max_tokens=request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens,
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
        )
        service.check_params(params)
        self._request = request
        self._reasoning = frontend.info.reasoning
        self._parallel = request.parallel_tool_calls is not False
        structured = request.structured()
        self._use = service.tools.plan(
            request.tools, request.tool_choice, structured, frontend.grammars, parallel=self._parallel
        )
        self._constrained = structured is not None or self._use.forced

        chat = request.chat(service, abandoned, with_tools=self._use.in_prompt)
        self.prompt = frontend.prompts.read_chat(
            chat, request.tokenization(params, add_special_tokens=False), request.cache_salt
        )
        markers = [*(self._use.format.markers if self._use.format else ())]
        markers += (self.prompt.thinking.start, self.prompt.thinking.end) if self.prompt.thinking else ()
        handling = Handling(grammar=self._use.grammar, markers=markers)
        self.generations = service.prepare(request, [self.prompt], params, handling)
        self._parsers: dict[Choice, ReplyParser] = {}

    @property
    def may_call(self) -> bool:
        return self._use.format is not None

    def read(self, choice: Choice, output: Output) -> list[Event]:
        """The same parser reads a whole output, or each addition to one."""
        if choice not in self._parsers:
            thinking = self.prompt.thinking
            grammar_only = self._constrained and choice.job.sampling.thinking is None
            self._parsers[choice] = ReplyParser(
                reasoning=None if grammar_only else self._reasoning,
                state=thinking.state if thinking and not grammar_only else "closed",
                tool_format=self._use.format,
                tools=self._request.tools or (),
                parallel=self._parallel,
                constrained=self._use.grammar is not None,
            )
        parser = self._parsers[choice]
        events = parser.push(output.text) + (parser.finish() if output.finish_reason else [])
        if self._request.include_reasoning is False:
            return [event for event in events if not isinstance(event, Reasoning)]
        return events

    def has_called(self, choice: Choice) -> bool:
        """Whether what has been read holds a call, and does not end inside one."""
        parser = self._parsers[choice]
        return parser.num_complete_calls > 0 and not parser.ended_inside_call
