"""The OpenAPI document. Requests are described from the types that decode them."""

from collections.abc import Mapping
from typing import Any

import msgspec

from firstlight.server.errors import is_anthropic
from firstlight.server.openapi import pooling
from firstlight.server.openapi.dialects import (
    AnthropicError,
    AnthropicMessage,
    DeletedResponse,
    InputTokens,
    ModelResponse,
)
from firstlight.server.openapi.generation import ChatCompletion, Completion, Detokenized, Error, Tokens, Transcript
from firstlight.server.wire import Json
from firstlight.version import __version__

_FILE = {"type": "object", "required": ["file"], "properties": {"file": {"type": "string", "format": "binary"}}}
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
_POSTS: dict[str, tuple[str, Any, Json]] = {
    "/v1/completions": ("Continue a prompt.", Completion, {"prompt": "Once upon a", "max_tokens": 16}),
    "/v1/chat/completions": ("Reply to a conversation.", ChatCompletion, _CHAT),
    "/v1/responses": (
        "Reply to a conversation, in OpenAI's Responses protocol.",
        ModelResponse,
        {"input": "Hello", "max_output_tokens": 1},
    ),
    "/v1/responses/input_tokens": ("Count the tokens of a prompt.", InputTokens, {"input": "Hello"}),
    "/v1/messages": (
        "Reply to a conversation, in Anthropic's Messages protocol.",
        AnthropicMessage,
        _CHAT | {"max_tokens": 1},
    ),
    "/v1/messages/count_tokens": ("Count the tokens of a prompt.", InputTokens, {"messages": _CHAT["messages"]}),
    **pooling.POSTS,
    "/v1/load_lora_adapter": ("Load an adapter.", str, {"lora_name": "sql", "lora_path": "/adapters/sql"}),
    "/v1/unload_lora_adapter": ("Unload an adapter.", str, {"lora_name": "sql"}),
    "/tokenize": ("Text or messages to token ids.", Tokens, {"prompt": "Once upon a"}),
    "/detokenize": ("Token ids to text.", Detokenized, {"tokens": [100, 200]}),
    "/v1/audio/transcriptions": ("Write down what is said in a recording.", Transcript, {"response_format": "json"}),
    "/v1/audio/translations": ("Write it down in English.", Transcript, {"response_format": "json"}),
}
_STORED = (
    ("/v1/responses/{response_id}", "get", "A stored response, or one that runs in the background.", ModelResponse),
    ("/v1/responses/{response_id}", "delete", "Forget a response.", DeletedResponse),
    ("/v1/responses/{response_id}/cancel", "post", "Stop a response that runs in the background.", ModelResponse),
)
_RESPONSE_ID = {"name": "response_id", "in": "path", "required": True, "schema": {"type": "string"}}
_KEYS = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_GETS = {
    "/health": ("200 while requests are taken; 503 with the cause otherwise.", None),
    "/ping": ("The same as /health.", None),
    "/version": ("The vLLM release whose interfaces are followed, and firstlight's own.", "application/json"),
    "/load": ("The number of requests in progress.", "application/json"),
    "/metrics": ("Prometheus metrics.", "text/plain"),
    "/v1/models": ("The names that the model is served under.", "application/json"),
}


def document(requests: Mapping[str, type], *, root_path: str | None, guarded: bool) -> Json:
    types = [
        Error,
        AnthropicError,
        ModelResponse,
        DeletedResponse,
        *requests.values(),
        *(_POSTS[path][1] for path in requests),
    ]
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))

    def operation(summary: str, content: Json, failure: type = Error) -> Json:
        error = {"description": "An error.", "content": {"application/json": {"schema": schemas[failure]}}}
        return {
            "summary": summary,
            "responses": {"200": {"description": "Success.", "content": content}, "default": error},
        }

    paths = {path: {"get": operation(summary, {kind: {}} if kind else {})} for path, (summary, kind) in _GETS.items()}
    for path, request in requests.items():
        summary, reply, example = _POSTS[path]
        replies: Json = {"application/json": {"schema": schemas[reply]}}
        body: Json = {"application/json": {"schema": schemas[request], "example": example}}
        if path.startswith("/v1") and reply is not InputTokens and path not in pooling.POSTS:
            replies["text/event-stream"] = {}
        if reply is str:
            replies = {"text/plain": {}}
        if reply is Transcript:
            replies |= {"text/plain": {}, "text/vtt": {}}
            body = {"multipart/form-data": {"schema": {"allOf": [schemas[request], _FILE]}, "example": example}}
        post = operation(summary, replies, AnthropicError if is_anthropic(path) else Error)
        paths[path] = {"post": post | {"requestBody": {"required": True, "content": body}}}
    for path, method, summary, reply in _STORED if "/v1/responses" in requests else ():
        stored = operation(summary, {"application/json": {"schema": schemas[reply]}})
        paths.setdefault(path, {})[method] = stored | {"parameters": [_RESPONSE_ID]}
    return {
        "openapi": "3.1.0",
        "info": {"title": "firstlight", "version": __version__},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _KEYS},
        "security": [{name: []} for name in _KEYS] if guarded else [],
    }
