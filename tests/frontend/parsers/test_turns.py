import json

import pytest

from firstlight.frontend.parsers.turns import Turn, TurnReader

SAID = [
    Turn('She said "no}, {" and left \\ ]', 0.0, 1.5, "0"),
    Turn("[Silence]", 1.5, 2.0, None),
    Turn("naïve 你好 😀\nthen more", 2.0, 7.56, "1"),
]


def written(keys=("Start", "End", "Speaker", "Content"), **layout):
    rows = [(turn.start_s, turn.end_s, turn.speaker and int(turn.speaker), turn.text) for turn in SAID]
    turns = [{key: value for key, value in zip(keys, row, strict=True) if value is not None} for row in rows]
    return json.dumps(turns, **layout)


def read(text, size=1):
    reader = TurnReader()
    turns = [turn for start in range(0, len(text), size) for turn in reader.push(text[start : start + size])]
    return turns + reader.push("", is_last=True)


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    "text",
    [
        written(separators=(",", ":"), ensure_ascii=False),
        "assistant\n" + written(indent=2) + "\n",
        "```json\n" + written(("Start time", "End time", "Speaker ID", "Content")) + "\n```",
    ],
)
def test_turns_are_those_of_the_json_however_the_text_arrives(text, size):
    assert read(text, size) == SAID


def test_a_turn_is_given_as_soon_as_the_next_starts():
    assert TurnReader().push('[{"Start":0,"End":1,"Content":"a"},{"S') == [Turn("a", 0.0, 1.0)]


def test_a_transcript_cut_anywhere_keeps_the_words_so_far():
    text = written()
    heard = ["|".join(turn.text for turn in read(text[:end], 1000)) for end in range(len(text) + 1)]
    assert all(heard[-1].startswith(each) for each in heard)
    assert heard[text.index(" more")] == heard[-1].removesuffix(" more")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("[]\n", []),
        ("just words", [Turn("just words")]),
        ('[{"Start":"soon","End":1e999,"Content":"a\\ud83d"}]', [Turn("a")]),
        (
            '[{"Start":1.5,"End":2,"Speaker":0,"Content":"a "quote"\\n\\q"},{"Content":"next"}]',
            [Turn('a "quote"\n\\q', 1.5, 2.0, "0"), Turn("next")],
        ),
    ],
)
def test_what_is_not_json_loses_no_words(text, expected):
    assert read(text) == expected
