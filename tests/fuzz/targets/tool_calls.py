"""A reply with calls, in every format. The first byte chooses the format, and the second the other settings."""

import json
import re

from firstlight.frontend.parsers import (
    REASONING_FORMATS,
    REQUIRED_CALLS,
    TOOL_FORMATS,
    Arguments,
    CallStart,
    Content,
    Reasoning,
    ReplyParser,
    named_call,
)
from firstlight.frontend.parsers.events import merge
from firstlight.frontend.parsers.literals import to_json
from tests.fuzz.properties import NOT_JSON, cuts_of, strict_json

COVERS = ("firstlight.frontend.parsers",)
RUNS = 1000
WORDS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>", "\n</parameter>\n"),
    *(f"<parameter={name}>" for name in "snomx"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>", "<|python_start|>", "<|python_end|>"),
    *('"name": "f"', '"arguments": ', '"parameters": ', '"id": "1"', "f(s=", "g()", "{}", "[]", '"""', "'''"),
    *("\\ud83d", "\\ude00", "\\x4", "\\U0010", '\\"', "null", "None", "True", "-1.5e3", "\u2028", "é", ", ", "\n\n"),
]
_ARGUMENTS = '{"s": "a\\n\\u00e9", "n": -12, "o": {"k": [true, null]}}'
_XML = "<parameter=s>\na <b>\n</parameter>\n<parameter=o>\n{'k': (1,)}\n</parameter>\n<parameter=m>\nnull\n</parameter>"
_EXAMPLES = [
    (TOOL_FORMATS["hermes"], f'<tool_call>\n{{"name": "f", "arguments": {_ARGUMENTS}}}\n</tool_call>'),
    (TOOL_FORMATS["qwen3_xml"], f"<tool_call>\n<function=f>\n{_XML}\n</function>\n</tool_call>"),
    (TOOL_FORMATS["llama3_json"], '<|python_tag|>{"parameters": "{\\"n\\": 1}", "name": "f"}; {"name": "g"}'),
    (TOOL_FORMATS["mistral"], f'[TOOL_CALLS]f[CALL_ID]a1[ARGS]{_ARGUMENTS}[TOOL_CALLS][{{"name": "g", "id": "1"}}]'),
    (TOOL_FORMATS["pythonic"], "[f(s='a', o={'k': (True, None)}), g()]"),
    (REQUIRED_CALLS, f'[{{"name": "f", "arguments": {_ARGUMENTS}}}]'),
    (named_call("f"), _ARGUMENTS),
]
_TYPES = {"s": "string", "n": "integer", "o": "object", "m": ["string", "null", "array"]}
_TOOLS = [
    {"function": {"name": "f", "parameters": {"properties": {key: {"type": kind} for key, kind in _TYPES.items()}}}},
    {"function": {"name": "g"}},
]


def seeds(_):
    for index, (_, call) in enumerate(_EXAMPLES):
        yield from (bytes([index, 0]) + text.encode() for text in (call, f"Well. {call} Done."))
        yield bytes([index, 1]) + f"Perhaps {call}\n</think>\n\n{call}".encode()


def check(data):
    (index, settings), text = data[:2].ljust(2, b"\0"), data[2:].decode(errors="replace")
    state = ("closed", "open", "undecided", "closed")[settings & 3]

    def parse(pieces):
        parser = ReplyParser(
            reasoning=REASONING_FORMATS["qwen3"],
            state=state,
            tool_format=_EXAMPLES[index % len(_EXAMPLES)][0],
            tools=_TOOLS,
            parallel=not settings & 4,
            constrained=bool(settings & 8),
        )
        events = [event for piece in pieces for event in parser.push(piece)] + parser.finish()
        return merge(events), parser.num_complete_calls, parser.ended_inside_call

    events, num_complete, _ = whole = parse([text])
    for pieces in cuts_of(text, data):
        assert parse(pieces) == whole, pieces

    starts = [event.index for event in events if isinstance(event, CallStart)]
    assert starts == list(range(len(starts)))
    arguments = [
        "".join(each.text for each in events if isinstance(each, Arguments) and each.index == i) for i in starts
    ]
    assert sum(isinstance(strict_json(each), dict) for each in arguments) >= num_complete, arguments

    shown = "".join(event.text for event in events if isinstance(event, Reasoning | Content))
    unread = iter(text)
    assert all(character in unread for character in shown), "text was made up, repeated or moved"
    if not starts and state == "closed":
        assert shown == text
    elif not starts:
        assert _bare(shown) == _bare(text)

    if (value := strict_json(text)) is not NOT_JSON and not re.search(r"\\u[dD][89a-fA-F]", text):
        assert json.dumps(strict_json(to_json(text))) == json.dumps(value)


def _bare(text):
    """Without what the think block may take."""
    return re.sub(r"[\s<>/think]", "", text)
