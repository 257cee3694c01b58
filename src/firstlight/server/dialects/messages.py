"""POST /v1/messages and /v1/messages/count_tokens"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from firstlight.exceptions import ValidationError
from firstlight.server.dialects.messages_request import MessagesChat, carry
from firstlight.server.dialects.parts import Part, PartsReply
from firstlight.server.dialects.request import is_too_long, respelling
from firstlight.server.errors import HttpError
from firstlight.server.service import Service
from firstlight.server.tokenization import count_tokens
from firstlight.server.turn import Turn
from firstlight.server.wire import Json, JsonResponse

_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format", "required": "any"}
_DELTAS = {  # by the kind of part: the type, and the key for the text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@contextmanager
def _in_own_words(request: MessagesChat) -> Iterator[None]:
    try:
        with respelling(request, _NAMES):
            yield
    except ValidationError as error:
        if is_too_long(error):  # by these words, clients know to compact the conversation
            error.message = f"prompt is too long: {error.message}"
            error.hint = "shorten it, or raise `--max-model-len`"
        raise


def count_message_tokens(
    service: Service, request: MessagesChat, abandoned: threading.Event | None = None
) -> JsonResponse:
    with _in_own_words(request):
        return JsonResponse({"input_tokens": count_tokens(service, request, abandoned)})


class MessagesReply(PartsReply):
    id_prefix = "msg_"

    def __init__(self, service: Service, request: MessagesChat, abandoned: threading.Event | None = None) -> None:
        with _in_own_words(request):
            super().__init__(service, request, Turn(service, request, abandoned))
        self._omits_thinking = request.omits_thinking

    def opening(self) -> bytes:
        return self.encode({"type": "message_start", "message": self._message()})

    def waiting(self) -> bytes:
        return self.encode({"type": "ping"})

    def opened(self, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": part.index, "content_block": self._block(part)}

    def added(self, part: Part, text: str) -> Iterator[Json]:
        if not (part.kind == "reasoning" and self._omits_thinking):
            kind, key = _DELTAS[part.kind]
            yield {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, key: text}}

    def closed(self, part: Part) -> Iterator[Json]:
        if part.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._signature(part)}
            yield {"type": "content_block_delta", "index": part.index, "delta": delta}
        yield {"type": "content_block_stop", "index": part.index}

    def closing(self, error: HttpError | None) -> bytes:
        if error is not None:
            return self.encode(error.anthropic_body())
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self.encode(delta) + self.encode({"type": "message_stop"})

    def finished(self) -> Json:
        return self._message() | self._stop()

    def _message(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [self._block(part) for part in self.parts],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _block(self, part: Part) -> Json:
        if part.kind == "text":
            return {"type": "text", "text": part.text}
        if part.kind == "reasoning":
            shown = "" if self._omits_thinking else part.text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(part) if part.pieces else ""}
        arguments = msgspec.Raw(part.text) if part.status == "completed" else {}
        return {"type": "tool_use", "id": f"toolu_{part.nonce}", "name": part.name, "input": arguments}

    def _signature(self, part: Part) -> str:
        """Nothing is signed, but some clients drop a block that has no signature."""
        return carry(part.text) if self._omits_thinking else part.nonce

    def _stop(self) -> Json:
        output = self.choice.output
        if output.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self.turn.has_called(self.choice):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        usage = {"input_tokens": self.num_prompt_tokens, "output_tokens": self.num_output_tokens}
        if self.service.options.enable_prompt_tokens_details:  # in this protocol, the counts of input add up
            cached = self.choice.num_cached_tokens
            usage["input_tokens"] -= cached
            usage |= {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return usage
