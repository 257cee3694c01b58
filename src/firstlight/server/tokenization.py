"""POST /tokenize and /detokenize"""

import threading

from firstlight.exceptions import ValidationError
from firstlight.frontend.detokenizer import Detokenizer
from firstlight.server.requests import Request
from firstlight.server.service import Service
from firstlight.server.turn import ChatRequest
from firstlight.server.wire import Json, JsonResponse

MAX_TEXT_BYTES = 2**23  # each may be a token, and tokenizing takes many times the memory of the text


class TokenizeRequest(Request, kw_only=True):
    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    tools: list[Json] | None = None
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: Json | None = None


class DetokenizeRequest(Request, kw_only=True):
    tokens: list[int]


def tokenize(service: Service, request: TokenizeRequest, abandoned: threading.Event | None = None) -> JsonResponse:
    prompts = service.frontend.prompts
    if (request.prompt is None) == (request.messages is None):
        raise ValidationError("exactly one of `prompt` and `messages` is needed", param="prompt")
    tokenizer, text = prompts.require_tokenizer("prompt"), request.prompt
    if text is None:
        text = prompts.expand_chat(ChatRequest.like(request).chat(service, abandoned))
    add = request.messages is None if request.add_special_tokens is None else request.add_special_tokens
    tokens = _encode(service, text, add_special_tokens=add)
    return JsonResponse(
        {
            "count": len(tokens),
            "max_model_len": service.frontend.config.memory.max_model_len,
            "tokens": tokens,
            "token_strs": list(map(tokenizer.piece, tokens)) if request.return_token_strs else None,
        }
    )


def count_tokens(service: Service, request: ChatRequest, abandoned: threading.Event | None) -> int:
    """The length of the prompt that the request would get, even if that is more than the context."""
    with_tools = request.tool_choice != "none" or not service.options.exclude_tools_when_tool_choice_none
    text = service.frontend.prompts.expand_chat(request.chat(service, abandoned, with_tools=with_tools))
    return len(_encode(service, text, add_special_tokens=False))


def _encode(service: Service, text: str, *, add_special_tokens: bool) -> list[int]:
    if (size := len(text.encode(errors="replace"))) > MAX_TEXT_BYTES:
        raise ValidationError(f"the text has {size} bytes, and the limit is {MAX_TEXT_BYTES}", param="prompt")
    return service.frontend.prompts.require_tokenizer("prompt").encode(text, add_special_tokens=add_special_tokens)


def detokenize(service: Service, request: DetokenizeRequest) -> JsonResponse:
    prompts = service.frontend.prompts
    detokenizer = Detokenizer(prompts.require_tokenizer("tokens"), (), skip_special=False)
    text = "".join(map(detokenizer.push, prompts.check_token_ids(request.tokens, "tokens")))
    return JsonResponse({"prompt": text + detokenizer.flush()})
