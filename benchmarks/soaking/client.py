"""Sends a case, and reads the reply of any protocol, whole or streamed, into one form."""

import http.client
import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from soaking.mix import CHAT, MESSAGES, RESPONSES, Case, Json

_LOST_AFTER_S = 300  # of silence


@dataclass
class Answer:
    """All that must be the same in any two runs of a case."""

    text: str = ""
    calls: list[list[str]] = field(default_factory=list)  # the name and the arguments of each
    logprobs: list[Any] = field(default_factory=list)
    finish: str | None = None
    num_tokens: int | None = None


@dataclass
class Exchange:
    case: Case
    began_at: float = field(default_factory=time.monotonic)
    first_text_at: float | None = None  # of a stream
    ended_at: float = 0.0
    status: int | None = None
    error: str | None = None  # from the server or the connection
    answer: Answer = field(default_factory=Answer)
    response_id: str | None = None


def send(port: int, case: Case) -> Exchange:
    exchange = Exchange(case)
    try:
        _post(port, exchange, case.body)
        if case.follow_up and exchange.error is None:
            assert isinstance(case.body, dict)
            exchange.answer.finish = None
            _post(port, exchange, case.body | {"input": case.follow_up, "previous_response_id": exchange.response_id})
    except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
        if not (case.leaves_after_s and isinstance(error, TimeoutError)):
            exchange.error = repr(error)
    exchange.ended_at = time.monotonic()
    return exchange


def _post(port: int, exchange: Exchange, body: Json | bytes) -> None:
    case, data = exchange.case, body if isinstance(body, bytes) else json.dumps(body).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=case.leaves_after_s or _LOST_AFTER_S)) as link:
        link.request("POST", case.path, data, {"Content-Type": "application/json"} | case.headers)
        reply = link.getresponse()
        exchange.status = reply.status
        if reply.status != 200:
            exchange.error = json.load(reply)["error"]["message"]
            return
        for event in islice(_events(reply), case.leaves_after_events):
            if error := event.get("error") or event.get("response", {}).get("error"):
                exchange.error = error["message"]
                return
            _READERS[case.path](exchange, event)
            if exchange.answer.text and exchange.first_text_at is None:
                exchange.first_text_at = time.monotonic()


def _events(reply: http.client.HTTPResponse) -> Iterator[Json]:
    """A whole reply is one."""
    if reply.headers.get_content_type() == "application/json":
        yield json.load(reply)
    else:
        yield from (json.loads(line[6:]) for line in reply if line.startswith(b"data: {"))


def _read_chat(exchange: Exchange, event: Json) -> None:
    answer = exchange.answer
    for choice in event["choices"]:
        message = choice.get("message") or choice["delta"]
        answer.text += message.get("content") or ""
        for function in (call["function"] for call in message.get("tool_calls", ())):
            if "name" in function:
                answer.calls.append([function["name"], ""])
            answer.calls[-1][1] += function["arguments"]
        answer.logprobs += map(_scores, choice["logprobs"]["content"] if choice["logprobs"] else ())
        answer.finish = choice["finish_reason"]
    if event.get("usage"):
        answer.num_tokens = event["usage"]["completion_tokens"]


def _read_responses(exchange: Exchange, event: Json) -> None:
    answer, kind = exchange.answer, event.get("type", "whole")
    if kind == "response.output_text.delta":
        answer.text += event["delta"]
    elif kind in ("response.completed", "whole"):
        response = event.get("response", event)
        for part in (part for item in response["output"] for part in item["content"]):
            answer.text += part["text"] if kind == "whole" else ""
            answer.logprobs += map(_scores, part["logprobs"])
        answer.finish, exchange.response_id = response["status"], response["id"]
        answer.num_tokens = (answer.num_tokens or 0) + response["usage"]["output_tokens"]


def _read_messages(exchange: Exchange, event: Json) -> None:
    answer = exchange.answer
    if event["type"] == "content_block_delta":
        answer.text += event["delta"]["text"]
    elif event["type"] in ("message_delta", "message"):
        answer.text += "".join(block["text"] for block in event.get("content", ()))
        answer.finish, answer.num_tokens = event.get("delta", event)["stop_reason"], event["usage"]["output_tokens"]


def _scores(entry: Json) -> list[tuple[str, float]]:
    return [(each["token"], each["logprob"]) for each in (entry, *entry["top_logprobs"])]


_READERS: dict[str, Callable[[Exchange, Json], None]] = {
    CHAT: _read_chat,
    RESPONSES: _read_responses,
    MESSAGES: _read_messages,
}
