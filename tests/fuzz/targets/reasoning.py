"""A reply with a think block, against the rules in docs/tools-and-reasoning.md. The first byte chooses the state."""

from firstlight.frontend.parsers import REASONING_FORMATS, Content, Reasoning, ReplyParser
from firstlight.frontend.parsers.events import merge
from tests.fuzz.properties import cuts_of

COVERS = tuple(f"firstlight.frontend.parsers.{name}" for name in ("reply", "output", "source", "reasoning", "events"))
RUNS = 3000
WORDS = ["<think>", "</think>", "</thi", "\n\n", "\r\n", "    ", "\u3000", "\x1c", "é"]


def seeds(_):
    texts = ("<think>\nHm.\n</think>\n\n    indented", " so it is.</think>Yes </think>", "No <think> here", "<think>")
    return [bytes([state]) + text.encode() for state in range(3) for text in texts]


def check(data):
    state, text = ("closed", "open", "undecided")[sum(data[:1]) % 3], data[1:].decode(errors="replace")

    def parse(pieces):
        parser = ReplyParser(reasoning=REASONING_FORMATS["qwen3"], state=state, tool_format=None, tools=())
        return merge([event for piece in pieces for event in parser.push(piece)] + parser.finish())

    events = parse([text])
    for pieces in cuts_of(text, data):
        assert parse(pieces) == events, pieces
    assert [type(event) for event in events] in ([], [Reasoning], [Content], [Reasoning, Content])
    thought, answer = ("".join(each.text for each in events if type(each) is kind) for kind in (Reasoning, Content))
    if state == "closed" or (state == "undecided" and not text.lstrip().startswith("<think>")):
        assert (thought, answer) == ("", text)
    else:
        before, _, after = text.lstrip().removeprefix("<think>").partition("</think>")
        assert (thought.strip(), answer.strip()) == (before.strip(), after.strip())
