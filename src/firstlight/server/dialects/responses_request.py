"""A request of OpenAI's Responses protocol, and its translation."""

import threading
from bisect import bisect_left
from typing import Any, Literal

from msgspec import Struct, structs

from firstlight.exceptions import ValidationError
from firstlight.server.dialects.request import Dialect, new_conversation
from firstlight.server.dialects.responses_input import add_item, resolve
from firstlight.server.dialects.responses_tools import Toolbox
from firstlight.server.requests import NamedSchema, ResponseFormat
from firstlight.server.service import Service
from firstlight.server.tokenization import count_tokens
from firstlight.server.turn import ChatRequest, Effort
from firstlight.server.wire import Json

_LOGPROBS = "message.output_text.logprobs"


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: TextFormat | None = None


class ReasoningConfig(Struct):
    effort: Effort | None = None


class ResponsesRequest(Dialect, kw_only=True):
    input: str | list[Json] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] | None = None
    store: bool | None = None
    background: bool | None = None
    metadata: dict[str, str] | None = None
    user: Any = None

    stop: str | list[str] | None = None
    include_stop_str_in_output: bool | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: int | None = None
    structured_outputs: Json | None = None

    # Known only so that they can be refused: ignoring one would give a wrong answer.
    conversation: Any = None
    prompt: Any = None
    moderation: Any = None
    previous_input_messages: Any = None

    @property
    def format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat("text")

    def translate(self, service: Service) -> "ResponsesChat":
        self.refuse("conversation", "prompt", "moderation", "previous_input_messages")
        is_stored = self.store is not False and service.responses.max_bytes > 0
        if self.background and (self.stream or not is_stored):
            problem = "cannot go with `stream`" if self.stream else "needs `store`, and the server's store to be on"
            raise ValidationError(f"`background` {problem}", param="background")
        if self.format.type == "json_schema" and self.format.schema is None:
            raise ValidationError("`text.format.schema` is missing", param="text.format")

        earlier = service.responses.conversation(self.previous_response_id) if self.previous_response_id else []
        items = resolve(self.input or [], service.responses)
        if not items and not earlier:
            raise ValidationError("`input` is missing or empty", param="input")
        conversation = new_conversation(service, "input")
        conversation.instruct([self.instructions or ""])
        for where, each in (("previous_response_id", earlier), ("input", items)):
            for index, item in enumerate(each):
                add_item(conversation, item, f"{where}[{index}]")
        is_unfinished = bool(items) and items[-1].get("status") in ("in_progress", "incomplete")

        packed = service.responses.pack(earlier + items) if is_stored else None
        if self.background and packed is None:
            raise ValidationError(
                "`background` needs the response to be stored, and this conversation is larger than the store",
                param="background",
                hint="leave out `background`, or raise `--responses-store-bytes`",
            )

        toolbox = Toolbox(self.tools or [])
        tools, tool_choice = toolbox.offer(self.tool_choice or "auto")
        return ResponsesChat(
            **self.chat_fields(conversation.finish(), continues=is_unfinished),
            max_tokens=self.max_output_tokens,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=ResponseFormat(self.format.type, NamedSchema(self.format.schema)),
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            logprobs=_LOGPROBS in (self.include or ()) or bool(self.top_logprobs),
            top_logprobs=self.top_logprobs,
            stop=self.stop,
            include_stop_str_in_output=self.include_stop_str_in_output,
            include_reasoning=self.include_reasoning,
            thinking_token_budget=self.thinking_token_budget,
            structured_outputs=self.structured_outputs,
            source=structs.replace(self, input=None),  # which would keep what truncation drops
            toolbox=toolbox,
            items=packed,
        )


class ResponsesChat(ChatRequest, kw_only=True):
    source: ResponsesRequest
    toolbox: Toolbox
    items: bytes | None  # the conversation, if it is to be stored

    def truncate(self, service: Service, abandoned: threading.Event | None) -> None:
        """Under `truncation: auto`, drops the oldest turns until a reply has room. Instructions and tools stay."""
        if self.source.truncation != "auto":
            return
        context, messages = service.frontend.config.memory.max_model_len, self.messages
        room = context - max(1, min(self.max_tokens or context // 8, context // 2))
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        head = messages[:1] if messages[0]["role"] == "system" else []

        def fits(start: int) -> bool:
            self.messages = head + messages[start:] if start else messages  # in place, since errors point into it
            try:
                return count_tokens(service, self, abandoned) <= room
            except ValidationError as error:
                if error.param == "prompt":  # too long even to count
                    return False
                raise

        if len(questions) > 1 and not fits(0):
            first_kept = questions[bisect_left(questions, True, 1, len(questions) - 1, key=fits)]
            self.messages = head + messages[first_kept:]
