"""The official client against the real 135M model."""

import re

import openai
import pytest

from tests.support.checkpoints import SMOL_135M

QUESTION = {"model": "smol", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
COUNTING = {"model": "smol", "prompt": "One, two, three,", "temperature": 0}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def test_models(client):
    models = client.models.list().data
    assert [(model.id, model.root, model.max_model_len) for model in models] == [
        ("smol", SMOL_135M, 2048),
        ("alias", SMOL_135M, 2048),
    ]


def test_a_chat_is_the_same_streamed_and_whole(client):
    whole = client.chat.completions.create(**QUESTION | {"model": "alias"}, temperature=0)
    assert (whole.model, whole.choices[0].message.content) == ("smol", "The capital of France is Paris.")
    first, *chunks, last = client.chat.completions.create(**QUESTION, **WITH_USAGE, temperature=0)
    assert first.choices[0].delta.to_dict() == {"role": "assistant", "content": ""}
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 7 + ["stop"]
    assert not any("usage" in chunk.to_dict() for chunk in chunks)
    assert {(chunk.id, chunk.created) for chunk in chunks} == {(first.id, first.created)}
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (whole.usage.prompt_tokens, 8)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_several_prompts_and_choices_are_the_same_streamed_and_whole(client):
    request = {"model": "smol", "prompt": [[504, 2365], [49, 50, 51]], "n": 2, "seed": 1, "max_tokens": 5}
    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(**request, **WITH_USAGE)
    for index, choice in enumerate(whole.choices):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [each.finish_reason for each in own if each.finish_reason] == [choice.finish_reason]
    assert last.usage == whole.usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, len(whole.choices)) == (5, 20, 4)


def test_a_streamed_stop_string_never_shows_and_logprobs_stay_aligned(client):
    chunks = [
        chunk.choices[0] for chunk in client.completions.create(**COUNTING, stop="ve, s", logprobs=0, stream=True)
    ]
    assert "".join(chunk.text for chunk in chunks) == " four, fi"
    assert [token for chunk in chunks for token in chunk.logprobs.tokens] == [" four", ",", " five", ",", " six"]
    assert (chunks[-1].finish_reason, chunks[-1].stop_reason) == ("stop", "ve, s")


def test_echo_scores_the_prompt_as_evaluation_harnesses_expect(client):
    (choice,) = client.completions.create(**COUNTING, echo=True, logprobs=1, max_tokens=1).choices
    logprobs = choice.logprobs
    assert choice.text == "".join(logprobs.tokens) == "One, two, three, four"
    assert logprobs.text_offset == [0, 3, 4, 8, 9, 15, 16]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.top_logprobs[-1] == {" four": logprobs.token_logprobs[-1]}
    alone = client.completions.create(**COUNTING, echo=True, logprobs=1, max_tokens=0)
    assert alone.choices[0].logprobs.token_logprobs == logprobs.token_logprobs[:-1]
    assert (alone.choices[0].text, alone.usage.completion_tokens) == (COUNTING["prompt"], 0)


def test_text_offsets_count_characters_not_tokens(client):
    (choice,) = client.completions.create(model="smol", prompt="é𝔘 x", echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.logprobs.tokens[-1], choice.logprobs.text_offset[-1]) == (" x", 2)


def test_chat_logprobs_have_the_asked_length_and_raw_bytes(client):
    def positions(**fields):
        reply = client.chat.completions.create(**QUESTION, logprobs=True, max_tokens=3, seed=0, **fields)
        return reply.choices[0].logprobs.content

    assert [position.top_logprobs for position in positions()] == [[]] * 3
    for position in positions(top_logprobs=3, top_p=0.3):
        assert len({entry.token for entry in position.top_logprobs}) == 3
        assert position.top_logprobs[0].token == position.token == bytes(position.bytes).decode()
    assert positions(logit_bias={"187": 100})[0].bytes == [0xF0]  # "ð" in the vocabulary


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"prompt": [5] * 2048}, "prompt", "^This model's maximum context length is 2048 tokens"),
        ({"prompt": [5, 49152]}, "prompt", "49152"),
        ({"prompt": []}, "prompt", "empty"),
        ({"temperature": "hot"}, "temperature", "Expected `float"),
        ({"max_tokens": 2049}, "max_tokens", "^This model's maximum context length is 2048 tokens"),
        ({"stop": list("abcde")}, "stop", "limit is 4"),
        ({"prompt": ["a"] * 1025}, "prompt", "limit is 1024"),
        ({"prompt": ["a"] * 3, "n": 8000, "temperature": 1}, "n", "24000 choices"),
        ({"prompt": [5] * 2000, "n": 16000, "temperature": 1}, "n", "repeated for each choice"),
        ({"seed": 2**64}, "seed", "integer"),
        ({"logit_bias": {"49152": 1}}, "logit_bias", "49152"),
        ({"guided_regex": "("}, "guided_regex", "unclosed group"),
        ({"structured_outputs": {"json": ""}}, "structured_outputs", "no JSON schema"),
        ({"structured_outputs": {"json_object": False}}, "structured_outputs", "exactly one"),
        ({"thinking_token_budget": 5}, "thinking_token_budget", "reasoning parser"),
        ({"top_p": 2}, "top_p", "at most 1"),
        ({"n": 2}, "n", "temperature"),
        ({"suffix": "x"}, "suffix", "not supported"),
        ({"use_beam_search": True, "stop": "a"}, "stop", "beam search"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_field(client, stream, fields, param, message):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(**COUNTING, stream=stream, extra_body=fields)
    assert (refusal.value.body["param"], refusal.value.body["code"]) == (param, 400)
    assert re.search(message, refusal.value.body["message"])
    assert client.completions.create(**COUNTING, max_tokens=1).choices[0].text == " four"


def test_an_unknown_model_is_a_404(client):
    with pytest.raises(openai.NotFoundError, match="The model `x` does not exist"):
        client.chat.completions.create(**QUESTION | {"model": "x"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_in_the_engine_reaches_the_client(client, stream):
    with pytest.raises(openai.APIError, match="no token is left"):
        list(
            client.completions.create(**COUNTING, stream=stream, extra_body={"allowed_token_ids": [2], "min_tokens": 1})
        )
