"""The replies of the routes that generate, transcribe and tokenize, and the error of all but Anthropic's."""

from typing import Literal, NotRequired, TypedDict

from firstlight.server.wire import Json


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: int


class Error(TypedDict):
    error: ErrorDetail | Literal["Unauthorized"]


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int] | None
    completion_tokens_details: dict[str, int] | None


class _Choice(TypedDict):
    index: int
    logprobs: Json | None
    finish_reason: Literal["stop", "length", "tool_calls", "repetition"]
    stop_reason: int | str | None
    token_ids: list[int] | None


class _Generated(TypedDict):
    id: str
    created: int
    model: str
    usage: Usage


class CompletionChoice(_Choice):
    text: str
    prompt_logprobs: list[Json | None] | None
    prompt_token_ids: list[int] | None


class Completion(_Generated):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class ChatMessage(TypedDict):
    role: str
    content: str | None
    reasoning: str | None
    tool_calls: NotRequired[list[ToolCall]]


class ChatChoice(_Choice):
    message: ChatMessage


class ChatCompletion(_Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_logprobs: list[Json | None] | None
    prompt_token_ids: list[int] | None


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class Transcript(TypedDict):
    text: str
    usage: Json
    task: NotRequired[Literal["transcribe", "translate"]]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[Json]]
