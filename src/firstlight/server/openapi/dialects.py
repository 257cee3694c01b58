"""The replies of OpenAI's Responses protocol and of Anthropic's Messages."""

from typing import Literal, TypedDict

from firstlight.server.wire import Json


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ModelResponse(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "cancelled", "failed"]
    error: Json | None
    incomplete_details: Json | None
    output: list[Json]
    usage: ResponseUsage | None
    store: bool


class DeletedResponse(TypedDict):
    id: str
    deleted: bool


class AnthropicMessage(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[str, int]


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


class InputTokens(TypedDict):
    input_tokens: int
