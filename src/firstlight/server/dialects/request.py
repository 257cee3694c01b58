"""What a protocol's request does to become a chat request, and to get its errors in its own words."""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from firstlight.exceptions import ValidationError
from firstlight.frontend.chat_template import Chat
from firstlight.server.dialects.conversation import ORIGIN, Conversation
from firstlight.server.requests import Request
from firstlight.server.service import Service
from firstlight.server.turn import ChatRequest
from firstlight.server.wire import Json

_PROBE = [
    ("system", "probe-a"),
    ("user", "probe-b"),
    ("assistant", "probe-c"),
    ("user", "probe-d"),
    ("system", "probe-e"),
]


class Dialect(Request, kw_only=True):
    """The fields here go to the chat request as they are."""

    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, float] | None = None
    skip_special_tokens: bool | None = None
    priority: int | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None
    kv_transfer_params: Any = None
    vllm_xargs: Json | None = None

    def translate(self, service: Service) -> ChatRequest:
        raise NotImplementedError  # a struct cannot have `ABCMeta`

    def chat_fields(self, messages: list[Json], *, continues: bool) -> Json:
        """`continues` says that a last message of the assistant's, unless it calls a tool, is to be written on."""
        continued = continues and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        fields = {name: getattr(self, name) for name in Dialect.__struct_fields__}
        return fields | {
            "messages": messages,
            "continue_final_message": continued,
            "add_generation_prompt": not continued,
        }


def new_conversation(service: Service, param: str) -> Conversation:
    @functools.cache
    def takes_late_system() -> bool:
        """Some templates refuse such a message, some drop it, and some move it to the top."""
        try:
            text = service.frontend.prompts.render(Chat([{"role": role, "content": said} for role, said in _PROBE]))
        except ValidationError:
            return False
        return text.find(_PROBE[-1][1]) > text.find(_PROBE[-2][1])

    return Conversation(takes_late_system, param)


def is_too_long(error: ValidationError) -> bool:
    return error.param == "prompt" and error.message.startswith("This model's maximum context length")


@contextmanager
def respelling(request: ChatRequest, names: Mapping[str, str]) -> Iterator[None]:
    """Makes an error point into the request that was sent. `names` has its words for the chat request's."""

    def origin(found: re.Match[str]) -> str:
        return str(request.messages[int(found[1])]["content"][int(found[2])].get(ORIGIN, found[0]))

    def respell(text: str) -> str:
        text = re.sub(r"(?<=^`)messages\[(\d+)\]\.content\[(\d+)\]", origin, text)
        return re.sub(r"(?<=[`\"])\w+(?=[`\"])", lambda word: names.get(word[0], word[0]), text)

    try:
        yield
    except ValidationError as error:
        error.message, error.hint = respell(error.message), error.hint and respell(error.hint)
        error.param = error.param and names.get(error.param, error.param)
        raise
