"""POST /v1/chat/completions"""

import os
import threading
from collections.abc import Iterable, Iterator

from firstlight.frontend.generation import Choice, Output
from firstlight.frontend.messages import text_of
from firstlight.frontend.parsers import Arguments, CallStart, Content, Event, Reasoning
from firstlight.server.choices import ChoicesReply
from firstlight.server.service import Service
from firstlight.server.turn import ChatRequest, Turn
from firstlight.server.wire import Json


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest, abandoned: threading.Event | None = None) -> None:
        self.request = request
        self._turn = Turn(service, request, abandoned)
        super().__init__(service, request, self._turn.generations)
        self._prompt = self._turn.prompt
        self._opened = False
        self._shows_tokens = request.include_reasoning is not False or self._prompt.thinking is None

    def output_details(self) -> Json | None:
        if self._prompt.thinking is None:
            return None
        return {"reasoning_tokens": sum(choice.thinking.num_tokens for choice in self.choices if choice.thinking)}

    def whole_fields(self) -> Json:
        return {
            "prompt_logprobs": self.prompt_logprobs(self.generations[0]),
            "prompt_token_ids": self._prompt.token_ids if self.request.return_token_ids else None,
        }

    def whole_choice(self, choice: Choice) -> Json:
        parsed = _message_fields(self._turn.read(choice, choice.output))
        for call in parsed.get("tool_calls", ()):
            del call["index"]
        content = self._echo() + parsed.get("content", "")
        message = {
            "role": self.service.options.response_role,
            "refusal": None,
            "reasoning": None,
            "reasoning_content": None,
        }
        message |= parsed | {"content": content or (None if parsed else "")}
        return {"token_ids": None, "message": message} | self._choice(choice, choice.output)

    def chunks(self, choice: Choice, delta: Output) -> Iterator[Json]:
        if not self._opened:
            self._opened = True
            ids = {"prompt_token_ids": self._prompt.token_ids} if self.request.return_token_ids else {}
            opening = {"role": self.service.options.response_role, "content": self._echo()}
            for each in self.choices:
                yield {
                    "choices": [{"index": each.index, "delta": opening, "logprobs": None, "finish_reason": None}]
                } | ids
        parsed, fields = _message_fields(self._turn.read(choice, delta)), self._choice(choice, delta)
        if parsed or not delta.text or delta.finish_reason or fields["logprobs"] or "token_ids" in fields:
            yield {"choices": [{"delta": parsed or {"content": ""}} | fields]}

    def _echo(self) -> str:
        last = self.request.messages[-1]
        return text_of(last) if self.request.echo and last["role"] == self.service.options.response_role else ""

    def _choice(self, choice: Choice, output: Output) -> Json:
        scored = choice.job.sampling.logprobs is not None and self._shows_tokens
        count = -1 if self.request.logprob_token_ids else self.request.top_logprobs or 0
        finish_reason = output.finish_reason
        if (
            finish_reason == "stop"
            and self._turn.has_called(choice)
            and isinstance(self.request.tool_choice, str | None)
        ):
            finish_reason = "tool_calls"
        fields = {
            "index": choice.index,
            "logprobs": {"content": [self.scored_token(each, count) for each in output.scores]} if scored else None,
            "finish_reason": finish_reason,
            "stop_reason": output.stop_reason,
        }
        return (
            fields | {"token_ids": output.token_ids} if self.request.return_token_ids and self._shows_tokens else fields
        )


def _message_fields(events: Iterable[Event]) -> Json:
    fields: Json = {}
    calls: dict[int, Json] = {}
    for event in events:
        match event:
            case Content(text):
                fields["content"] = fields.get("content", "") + text
            case Reasoning(text):  # under both names, since older clients know only the second
                fields["reasoning"] = fields["reasoning_content"] = fields.get("reasoning", "") + text
            case CallStart(index, name):
                call_id = f"chatcmpl-tool-{os.urandom(8).hex()}"
                calls[index] = {
                    "index": index,
                    "id": call_id,
                    "type": "function",
                    "function": {"name": name, "arguments": ""},
                }
            case Arguments(index, text):
                calls.setdefault(index, {"index": index, "function": {"arguments": ""}})["function"]["arguments"] += (
                    text
                )
    return fields | {"tool_calls": list(calls.values())} if calls else fields
