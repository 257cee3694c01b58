"""What the users ask. A case follows from its seed alone, and so does the right answer to it."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

Json = dict[str, Any]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
_TOPICS = [
    "tides",
    "sourdough",
    "the Silk Road",
    "compilers",
    "bees",
    "Jupiter",
    "chess",
    "Zürich",
    "東京",
    "🚀 launches",
]
_ASKS = ["Explain {} to a child.", "Write a short poem about {}.", "List {n} facts about {}.", "What is new in {}?"]
_SYSTEM = "You are a careful assistant. Answer in plain words, say so when you do not know, and never invent a source."


@dataclass(frozen=True)
class Case:
    kind: str
    path: str
    body: Json | bytes
    headers: dict[str, str] = field(default_factory=dict)
    schema: Json | None = None  # which a finished answer, or each call's arguments, must satisfy
    follow_up: str | None = None  # a second turn, by `previous_response_id`
    leaves_after_events: int | None = None
    leaves_after_s: float | None = None


def draw(seed: str, context: int) -> Case:
    rng = random.Random(seed)
    (make,) = rng.choices(list(_SHARES), list(_SHARES.values()))
    return make(rng, context)


def _question(rng: random.Random) -> str:
    return rng.choice(_ASKS).format(rng.choice(_TOPICS), n=rng.randrange(2, 99))


def _sampling(rng: random.Random) -> Json:
    seeded = {"temperature": rng.choice([0.7, 1.0]), "seed": rng.randrange(2**31)}
    extra = rng.choice([{}, {"top_p": 0.9}, {"top_k": 40}, {"repetition_penalty": 1.2}, {"frequency_penalty": 0.5}])
    return {"stream": rng.random() < 0.6} | ({"temperature": 0} if rng.random() < 0.4 else seeded | extra)


def _chat_body(rng: random.Random, question: str, **fields: Any) -> Json:
    messages = [{"role": "system", "content": _SYSTEM}] if rng.random() < 0.5 else []
    messages.append({"role": "user", "content": question})
    scores = {"logprobs": True, "top_logprobs": rng.randrange(3)}
    return {"messages": messages, "max_tokens": rng.randrange(8, 80)} | scores | _sampling(rng) | fields


def _schema(rng: random.Random) -> Json:
    """Thousands of different ones, so that caches of grammars overflow."""
    properties = {
        "name": {"type": "string", "maxLength": rng.randrange(4, 24)},
        "count": {"type": "integer", "minimum": 0, "maximum": rng.randrange(9, 999)},
        "size": {"enum": ["small", "medium", "large"]},
    }
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _chat(rng: random.Random, context: int) -> Case:
    extra = rng.choice([{}, {}, {"ignore_eos": True}, {"stop": [" and the", ".\n"]}])
    return Case("chat", CHAT, _chat_body(rng, _question(rng), **extra))


def _tools(rng: random.Random, context: int) -> Case:
    schema, named = _schema(rng), {"type": "function", "function": {"name": "order"}}
    functions = [{"name": name, "parameters": schema, "strict": True} for name in ("order", "cancel")]
    tools = [{"type": "function", "function": function} for function in functions]
    choice = rng.choice(["required", "required", named, "auto"])
    body = _chat_body(rng, _question(rng), tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=80)
    return Case("tools", CHAT, body, schema=schema)


def _structured(rng: random.Random, context: int) -> Case:
    schema = _schema(rng)
    form = {"type": "json_schema", "json_schema": {"name": "thing", "schema": schema}}
    return Case("schema", CHAT, _chat_body(rng, _question(rng), response_format=form, max_tokens=80), schema=schema)


def _long(rng: random.Random, context: int) -> Case:
    """Half are about one document, which the prefix cache may still hold."""
    author = random.Random(0 if rng.random() < 0.5 else rng.random())
    document = " ".join(_question(author) for _ in range(author.randrange(context // 48, context // 20)))
    return Case("long prompt", CHAT, _chat_body(rng, f"{document}\n\n{_question(rng)}"))


def _responses(rng: random.Random, context: int) -> Case:
    body = {"input": _question(rng), "max_output_tokens": rng.randrange(8, 48), "top_logprobs": 1, "truncation": "auto"}
    return Case("responses", RESPONSES, body | _sampling(rng), follow_up=rng.choice([None, _question(rng)]))


def _messages(rng: random.Random, context: int) -> Case:
    body = {"system": _SYSTEM, "messages": [{"role": "user", "content": _question(rng)}]}
    return Case("messages", MESSAGES, body | {"max_tokens": rng.randrange(8, 80)} | _sampling(rng))


def _disconnect(rng: random.Random, context: int) -> Case:
    """In the middle of a stream, while waiting for a whole reply, or with the body half sent."""
    body = _chat_body(rng, _question(rng), max_tokens=context // 2, ignore_eos=True, stream=False)
    waiting = Case("disconnect", CHAT, body, leaves_after_s=rng.uniform(0.01, 0.4))
    reading = Case("disconnect", CHAT, body | {"stream": True}, leaves_after_events=rng.randrange(1, 24))
    return rng.choice([reading, reading, waiting, replace(waiting, headers={"Content-Length": "100000"})])


def _malformed(rng: random.Random, context: int) -> Case:
    good = _chat_body(rng, _question(rng))
    text, wrong_schema = json.dumps(good).encode(), {"schema": {"type": f"thing{rng.random()}"}}
    bodies = [
        text[: rng.randrange(len(text))],
        rng.randbytes(200),
        text.replace(b"user", b"us\xff"),
        b'{"messages": ' + b"[" * 5000,
        good | {"messages": "hello"},
        good | {"messages": []},
        good | {"messages": [{"role": "user", "content": "word " * 2 * context}]},
        good | {"temperature": -1},
        good | {"max_tokens": 10**9},
        good | {"model": f"absent-{rng.random()}"},
        good | {"tool_choice": "required"},
        good | {"response_format": {"type": "json_schema", "json_schema": wrong_schema}},
    ]
    others = [
        Case("malformed", CHAT, good, {"Content-Type": "text/plain"}),
        Case("malformed", CHAT, b"{", {"Content-Length": str(2**40)}),
        Case("malformed", f"/v1/{rng.random()}", good),
        Case("malformed", RESPONSES, {"input": "Go on.", "previous_response_id": f"resp_{rng.randbytes(16).hex()}"}),
        Case("malformed", MESSAGES, {"messages": good["messages"][-1:]}),  # it lacks `max_tokens`
    ]
    return rng.choice([*(Case("malformed", CHAT, body) for body in bodies), *others])


_SHARES: dict[Callable[[random.Random, int], Case], int] = {
    _chat: 28,
    _tools: 10,
    _structured: 10,
    _long: 5,
    _responses: 8,
    _messages: 7,
    _disconnect: 12,
    _malformed: 20,
}
