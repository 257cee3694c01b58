"""A reasoning, tool-calling server, on a tiny model whose weights spell out a script."""

import json

import openai
import pytest

from tests.server import agents
from tests.server.agents import FUNCTION, QUESTION, SCRIPT, TEMPLATE, TOOL, blocks_of, converse, outline, respond
from tests.server.scripted import ASK, CITY, WEATHER, ask, write_scripted_model
from tests.support.server import serve


@pytest.fixture(scope="module", params=[False, True], ids=["plain-tags", "special-tags"])
def server(request, tmp_path_factory):
    folder = write_scripted_model(tmp_path_factory.mktemp("scripted"), SCRIPT, TEMPLATE, special=request.param)
    with serve(folder, folder, "--served-model-name", "m") as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def test_the_parsers_are_recognised_and_named(server):
    assert "--reasoning-parser qwen3" in server.log.read_text()
    assert "--tool-call-parser hermes" in server.log.read_text()


def test_reasoning_content_and_a_call_come_apart(client):
    choice, reasoning_tokens = ask(client, tools=[WEATHER], stop=["</thinker>"])
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning, reasoning_tokens, choice.message.content) == ("Let me see.", 2, "Asking.")
    assert (call.function.name, call.function.arguments, choice.finish_reason) == (
        "weather",
        '{"city": "Paris"}',
        "tool_calls",
    )


def test_a_call_can_be_sent_back_with_its_result(client):
    message = ask(client, tools=[WEATHER])[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [{"type": "text", "text": "sunny"}]}
    choice, _ = ask(client, tools=[WEATHER], tool_choice="none", messages=[*ASK["messages"], message.to_dict(), result])
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_on_the_responses_api_calls_a_tool_and_reads_its_result(client, stream):
    first = respond(client, stream=stream, tools=[FUNCTION])
    assert outline(first) == [
        ("reasoning", "Let me see."),
        ("message", "Asking."),
        ("function_call", '{"city": "Paris"}'),
    ]
    assert (first.status, first.output[-1].name) == ("completed", "weather")
    assert (first.usage.output_tokens, first.usage.output_tokens_details.reasoning_tokens) == (11, 2)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "sunny"}
    history = [QUESTION, *(item.to_dict() for item in first.output)]
    for fields in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [*history, result], "store": False},
    ):
        assert outline(respond(client, stream=stream, tools=[FUNCTION], **fields)) == [("message", "It is sunny.")]


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_on_anthropics_api_calls_a_tool_and_reads_its_result(server, stream):
    claude = agents.anthropic_client(server)
    first = converse(claude, stream=stream, tools=[TOOL])
    assert blocks_of(first) == [("thinking", "Let me see."), ("text", "Asking."), ("tool_use", {"city": "Paris"})]
    assert (first.stop_reason, first.content[-1].name, first.usage.output_tokens) == ("tool_use", "weather", 11)
    count = claude.messages.count_tokens(model="m", messages=[QUESTION], tools=[TOOL]).input_tokens
    assert first.usage.input_tokens == count == server.json("/tokenize", ASK | {"tools": [WEATHER]})["count"]
    second = converse(claude, stream=stream, tools=[TOOL], messages=agents.with_result(first))
    assert (blocks_of(second), second.stop_reason) == ([("text", "It is sunny.")], "end_turn")


@pytest.mark.parametrize(("fields", "finish_reason"), [({"max_tokens": 8}, "length"), ({"stop": "Paris"}, "stop")])
def test_a_call_that_is_cut_keeps_its_text_and_the_true_reason(client, fields, finish_reason):
    choice, _ = ask(client, tools=[WEATHER], **fields)
    assert choice.finish_reason == finish_reason
    assert choice.message.tool_calls[0].function.arguments.startswith('{"city"')


def test_a_strict_tool_is_enforced_where_the_model_calls_it(client):
    choice, _ = ask(client, tools=[WEATHER | {"function": WEATHER["function"] | {"strict": True}}])
    assert (choice.message.reasoning, choice.message.content) == ("Let me see.", "Asking.")
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"city": "Oslo"}


@pytest.mark.parametrize(("budget", "reasoning"), [(0, None), (1, "Let me"), (50, "Let me see.")])
def test_a_thinking_budget_closes_the_block_and_an_answer_follows(client, budget, reasoning):
    choice, _ = ask(client, tools=[WEATHER], thinking_token_budget=budget)
    assert (choice.message.reasoning, choice.message.content) == (reasoning, "Asking.")


@pytest.mark.parametrize(("fields", "reasoning"), [({}, "Let me see."), ({"reasoning_effort": "none"}, None)])
def test_a_schema_holds_from_the_end_of_thinking(client, fields, reasoning):
    choice, _ = ask(client, guided_json=CITY, **fields)
    assert (choice.message.reasoning, json.loads(choice.message.content)) == (reasoning, {"city": "Oslo"})
    choice, _ = ask(client, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False, **fields)
    assert (choice.message.reasoning, choice.finish_reason) == (reasoning, "tool_calls")


def test_with_tools_and_a_schema_the_model_may_call_or_answer(client, server):
    (tag,) = server.json("/tokenize", {"prompt": "<tool_call>", "add_special_tokens": False})["tokens"]
    both = {"tools": [WEATHER | {"function": WEATHER["function"] | {"strict": True}}], "guided_json": CITY}
    answered, _ = ask(client, **both, logit_bias={tag: -100})
    assert (json.loads(answered.message.content), answered.message.tool_calls) == ({"city": "Oslo"}, None)
    called, _ = ask(client, **both, logit_bias={tag: 30})
    assert (called.message.content, called.message.tool_calls[0].function.name) == (None, "weather")
    with pytest.raises(openai.BadRequestError, match="leaves no room"):
        ask(client, tools=[WEATHER], guided_regex="a")


def test_a_schema_on_a_plain_prompt_holds_from_the_first_token(client):
    reply = client.completions.create(
        model="m", prompt="<turn>", max_tokens=80, temperature=0, extra_body={"guided_json": CITY}
    )
    assert json.loads(reply.choices[0].text) == {"city": "Oslo"}


def test_hidden_reasoning_does_not_leak_through_tokens(client):
    choice, _ = ask(client, include_reasoning=False, logprobs=True, return_token_ids=True)
    assert (choice.message.reasoning, choice.logprobs, choice.token_ids) == (None, None, None)


def test_a_structural_tag_constrains_only_what_follows_its_trigger(client):
    structure = {"begin": "<tool_call>\n", "schema": CITY, "end": "</tool_call>"}
    choice, _ = ask(
        client, response_format={"type": "structural_tag", "triggers": ["<tool_call>"], "structures": [structure]}
    )
    assert choice.message.content.startswith("Asking.")
    assert '"Oslo"' in choice.message.content
    for triggers, wrong in ((["x"], structure), ([""], structure), (None, structure), (["<"], structure | {"end": 1})):
        with pytest.raises(openai.BadRequestError, match="malformed"):
            ask(client, response_format={"type": "structural_tag", "triggers": triggers, "structures": [wrong]})
