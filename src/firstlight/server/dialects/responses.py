"""POST /v1/responses and /v1/responses/input_tokens"""

import asyncio
import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from firstlight.exceptions import FirstlightError, ValidationError
from firstlight.frontend.generation import Output
from firstlight.server.dialects.parts import Part, PartsReply
from firstlight.server.dialects.request import respelling
from firstlight.server.dialects.responses_request import ResponsesChat
from firstlight.server.dialects.responses_store import ID_BYTES, ID_PREFIX, Running, item_id
from firstlight.server.dialects.responses_tools import custom_input
from firstlight.server.errors import HttpError
from firstlight.server.running import Run
from firstlight.server.service import Service
from firstlight.server.tokenization import count_tokens
from firstlight.server.turn import Turn
from firstlight.server.wire import Json, JsonResponse

_LOGGED_DIGITS = 8
_NAMES = {
    "messages": "input",
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "truncate_prompt_tokens": "truncation",
}
_TYPES = {  # by an item's type: the start of its id, the name of its text in events, and that text's key when done
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


def count_input_tokens(
    service: Service, request: ResponsesChat, abandoned: threading.Event | None = None
) -> JsonResponse:
    with respelling(request, _NAMES):
        request.truncate(service, abandoned)
        count = count_tokens(service, request, abandoned)
    return JsonResponse({"object": "response.input_tokens", "input_tokens": count})


class ResponsesReply(PartsReply):
    id_prefix = ID_PREFIX

    def __init__(self, service: Service, request: ResponsesChat, abandoned: threading.Event | None = None) -> None:
        # An id that the client chose could be another's, so it only names the request in the log.
        secret = os.urandom(ID_BYTES).hex()
        request.request_id = request.request_id or secret[:_LOGGED_DIGITS]
        with respelling(request, _NAMES):
            request.truncate(service, abandoned)
            super().__init__(service, request, Turn(service, request, abandoned))
        thinking = self.turn.prompt.thinking
        if request.logprobs and (self.turn.may_call or (thinking and thinking.state != "closed")):
            raise ValidationError(
                "logprobs are given only for a reply that is all text, and this one may reason or call a tool",
                param="top_logprobs" if request.top_logprobs else "include",
                hint='set `reasoning.effort` and `tool_choice` to "none", or use /v1/chat/completions',
            )
        self.request = request
        self.conversation_bytes = len(request.items or b"")
        self._response_id = ID_PREFIX + secret
        self._numbers = itertools.count()
        self._logprobs: list[Json] = []
        self._num_logprobs_sent = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.request.source.background:
            await super().__call__(scope, receive, send)
            return
        place, cancelled = ExitStack(), asyncio.Event()
        run = place.enter_context(self.admitted(scope))  # a full queue still gets its status
        task = asyncio.create_task(self._run_in_background(place, run, cancelled))
        running = Running(msgspec.json.encode(self._response("in_progress")), task, cancelled)
        self.service.responses.running[self._response_id] = running
        await JsonResponse(self._response("queued"))(scope, receive, send)

    async def _run_in_background(self, place: ExitStack, run: Run, cancelled: asyncio.Event) -> None:
        async def receive() -> Message:
            await cancelled.wait()
            return {"type": "http.disconnect"}

        with place:
            place.callback(self.service.responses.running.pop, self._response_id)
            try:
                await self.run_to_end(run, receive)
                await asyncio.to_thread(self.whole)
            except ClientDisconnect:
                self._store(self._response("cancelled"))
            except FirstlightError as error:
                self._store(self._failed(HttpError.of(error)))

    def encode(self, event: Json) -> bytes:
        event["sequence_number"] = next(self._numbers)
        return super().encode(event)

    def opening(self) -> bytes:
        return self.encode({"type": "response.created", "response": self._response("in_progress")}) + self.waiting()

    def waiting(self) -> bytes:
        """Some clients count only events against their timeout, and a long prompt takes a CPU minutes."""
        if self.parts:
            return super().waiting()
        return self.encode({"type": "response.in_progress", "response": self._response("in_progress")})

    def read(self, output: Output) -> Iterator[Json]:
        ends_in_stop_token = output.finish_reason == "stop" and not isinstance(output.stop_reason, str)
        scores = output.scores[:-1] if ends_in_stop_token else output.scores
        self._logprobs += (self.scored_token(each, self.request.top_logprobs or 0) for each in scores)
        return super().read(output)

    def opened(self, part: Part) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": part.index, "item": self._item(part)}
        if part.kind != "call":
            yield self._event("content_part.added", part) | {"part": self._content(part)}

    def added(self, part: Part, text: str) -> Iterator[Json]:
        kind = self._type(part)
        if kind == "custom_tool_call":  # its text is known only once the arguments are whole
            return
        event = self._event(f"{_TYPES[kind][1]}.delta", part) | {"delta": text}
        if kind == "message":
            event["logprobs"], self._num_logprobs_sent = self._logprobs[self._num_logprobs_sent :], len(self._logprobs)
        yield event

    def closed(self, part: Part) -> Iterator[Json]:
        item = self._item(part)
        _, name, key = _TYPES[item["type"]]
        if item["type"] == "custom_tool_call":
            yield self._event(f"{name}.delta", part) | {"delta": item[key]}
        done = self._event(f"{name}.done", part)
        if part.kind == "call":
            yield done | {"name": item["name"], key: item[key]}
        else:
            yield done | {key: part.text} | ({"logprobs": self._logprobs} if part.kind == "text" else {})
            yield self._event("content_part.done", part) | {"part": self._content(part)}
        yield {"type": "response.output_item.done", "output_index": part.index, "item": item}

    def closing(self, error: HttpError | None) -> bytes:
        if error is not None:
            return self.encode({"type": "response.failed", "response": self._failed(error)})
        return self.encode({"type": "response.completed", "response": self.finished()})

    def finished(self) -> Json:
        """It is stored before it is sent, since the next request can follow at once."""
        if self.choice.output.finish_reason == "stop":
            response = self._response("completed") | {"completed_at": int(time.time())}
        else:
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._store(response | {"usage": self._usage()})

    def _store(self, response: Json) -> Json:
        items = self.request.items
        return response | {"store": items is not None and self.service.responses.put(response, items)}

    def _failed(self, error: HttpError) -> Json:
        code = "invalid_prompt" if error.status == 400 else "server_error"
        return self._response("failed") | {"error": {"code": code, "message": error.body["error"]["message"]}}

    def _response(self, status: str) -> Json:
        source, params = self.request.source, self.choice.generation.params
        return {
            "id": self._response_id,
            "object": "response",
            "created_at": self.created,
            "completed_at": None,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [self._item(part) for part in self.parts],
            "usage": None,
            "instructions": source.instructions,
            "previous_response_id": source.previous_response_id,
            "max_output_tokens": source.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": source.top_logprobs or 0,
            "tools": source.tools or [],
            "tool_choice": source.tool_choice or "auto",
            "parallel_tool_calls": source.parallel_tool_calls is not False,
            "text": {"format": source.format},
            "reasoning": {"effort": self.request.reasoning_effort, "summary": None},
            "truncation": source.truncation or "disabled",
            "store": self.request.items is not None,
            "background": bool(source.background),
            "metadata": source.metadata or {},
        }

    def _usage(self) -> Json:
        thinking = self.choice.thinking
        return {
            "input_tokens": self.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.choice.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": thinking.num_tokens if thinking else 0},
            "total_tokens": self.num_prompt_tokens + self.num_output_tokens,
        }

    def _type(self, part: Part) -> str:
        if part.kind == "call":
            return "custom_tool_call" if self.request.toolbox.callee(part.name).is_custom else "function_call"
        return "message" if part.kind == "text" else "reasoning"

    def _id(self, part: Part) -> str:
        return item_id(_TYPES[self._type(part)][0], self._response_id, part.index)

    def _event(self, name: str, part: Part) -> Json:
        event = {"type": f"response.{name}", "item_id": self._id(part), "output_index": part.index}
        return event if part.kind == "call" else event | {"content_index": 0}

    def _item(self, part: Part) -> Json:
        item: Json = {"id": self._id(part), "type": self._type(part), "status": part.status}
        if part.kind == "call":
            callee = self.request.toolbox.callee(part.name)
            item |= {"call_id": f"call_{part.nonce}", "name": callee.name}
            item |= {"namespace": callee.namespace} if callee.namespace else {}
            return item | ({"input": custom_input(part.text)} if callee.is_custom else {"arguments": part.text})
        item["content"] = [self._content(part)] if part.pieces or part.status != "in_progress" else []
        return item | {"role": "assistant"} if part.kind == "text" else item | {"summary": []}

    def _content(self, part: Part) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": part.text}
        logprobs = self._logprobs if part.pieces else []
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}
