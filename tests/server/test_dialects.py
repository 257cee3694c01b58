"""Responses and Messages through their official SDKs, which check every reply and event against their own types."""

import json
import math
import re
from contextlib import contextmanager

import openai
import pytest

from tests.server import agents
from tests.server.agents import FUNCTION, KEY, QUESTION, TOOL, blocks_of, converse, outline, respond
from tests.server.scripted import CITY, write_scripted_model
from tests.support.checkpoints import edit_tensors
from tests.support.server import serve, wait_until

pytestmark = pytest.mark.full

POISON = "~"  # in a prompt, it makes the engine fail the request
ENDLESS = {"ignore_eos": True}
NO_THINKING = {"reasoning": {"effort": "none"}}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_scripted_model(tmp_path_factory.mktemp("agent"), agents.SCRIPT, agents.TEMPLATE, special=True)
    poison = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"][f"<0x{ord(POISON):X}>"]
    edit_tensors(folder / "model.safetensors", lambda all: all["model.embed_tokens.weight"][poison].fill_(math.nan))
    flags = f"""--served-model-name m --api-key {KEY} --responses-store-bytes 20k --enable-prompt-tokens-details
        --no-disable-uvicorn-access-log --enable-log-requests --sse-keep-alive-interval 0.05"""
    with serve(folder, folder, *flags.split()) as running:
        yield running
        assert "Traceback" not in running.log.read_text()
        assert not re.search("resp_[0-9a-f]{32}", running.log.read_text())


@pytest.fixture(scope="module")
def client(server):
    return agents.openai_client(server, _strict_response_validation=True)


@pytest.fixture(scope="module")
def claude(server):
    return agents.anthropic_client(server, _strict_response_validation=True)


@contextmanager
def asleep(server):
    """The engine stands still, so whatever is sent meanwhile stays unfinished."""
    server.engine.suspend()
    try:
        yield
    finally:
        server.engine.resume()


@both_ways
def test_a_stored_response_is_read_back_continued_and_deleted(client, stream):
    first = respond(
        client, stream=stream, tools=[FUNCTION], metadata={"a": "b"}, extra_headers={"X-Request-Id": "mine"}
    )
    stored = client.responses.retrieve(first.id)
    assert (outline(stored), stored.usage, stored.metadata) == (outline(first), first.usage, {"a": "b"})
    assert "mine" not in first.id
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "sunny"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    second = respond(client, stream=stream, tools=[FUNCTION], input=[QUESTION, *references, result])
    assert second.output_text == "It is sunny."
    assert second.usage.input_tokens_details.cached_tokens > 0
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError) as caught:
        respond(client, stream=stream, previous_response_id=first.id)
    assert caught.value.param == "previous_response_id"
    assert respond(client, stream=stream, previous_response_id=second.id).status == "completed"


def test_the_store_forgets_the_oldest_and_keeps_only_what_it_is_asked_to(client, server):
    first, *_, last = (respond(client, stream=False, max_output_tokens=1, metadata={"a": "b" * 8000}) for _ in range(3))
    unwanted = respond(client, stream=False, max_output_tokens=1, store=False)
    huge = respond(client, stream=True, max_output_tokens=1, metadata={"a": "b" * 30_000})
    assert (last.store, unwanted.store, huge.store) == (True, False, False)
    assert client.responses.retrieve(last.id).id == last.id
    for response in (first, unwanted, huge):
        with pytest.raises(openai.NotFoundError, match="--responses-store-bytes"):
            client.responses.retrieve(response.id)
    assert server.metric("http_requests_total", handler="/v1/responses/{response_id}", method="GET", status="4xx") >= 3


def test_a_background_response_is_polled_or_cancelled(client, server):
    with asleep(server):
        kept, dropped = (respond(client, stream=False, tools=[FUNCTION], background=True) for _ in range(2))
        assert (kept.status, client.responses.retrieve(kept.id).status) == ("queued", "in_progress")
        with pytest.raises(openai.BadRequestError, match="has not finished"):
            respond(client, stream=False, previous_response_id=kept.id)
        assert client.responses.cancel(dropped.id).status == "cancelled"
        assert server.json("/load", X_Api_Key=KEY) == {"server_load": 1}
    assert wait_until(lambda: client.responses.retrieve(kept.id).status == "completed")
    assert client.responses.retrieve(kept.id).output_text == "Asking."
    assert client.responses.retrieve(dropped.id).status == "cancelled"
    with pytest.raises(openai.BadRequestError, match="only a `background`"):
        client.responses.cancel(respond(client, stream=False, max_output_tokens=1).id)


def test_the_id_of_a_response_reaches_no_log(client, server):
    response = respond(client, stream=False, max_output_tokens=1)
    for path in (f"/v1/responses/{response.id}/input_items", f"/v1/items/{response.output[0].id}/last"):
        assert server.request(path, X_Api_Key=KEY).status == 404
    server.wait_for_log("/last")
    assert f"'{response.id[:13]}' asks" in server.log.read_text()
    assert response.id[13:] not in server.log.read_text()


def test_conversations_that_wait_to_be_stored_count_against_the_queue(client, server):
    turns = [{"role": "user", "content": "b" * 15_100}, {"role": "assistant", "content": "c"}, QUESTION]
    asked = {"stream": False, "max_output_tokens": 1, "truncation": "auto"}
    asked["previous_response_id"] = respond(client, input=turns, **asked).id
    with asleep(server):
        for _ in range(16 * 20_000 // 15_500):
            respond(client, background=True, **asked)
        with pytest.raises(openai.InternalServerError, match="bytes of conversations to store"):
            respond(client, background=True, **asked)
    assert wait_until(lambda: server.json("/load", X_Api_Key=KEY) == {"server_load": 0})
    assert respond(client, stream=False, max_output_tokens=1).store


@both_ways
def test_a_reply_that_is_cut_inside_a_call_says_so(client, claude, stream):
    response = respond(client, stream=stream, tools=[FUNCTION], max_output_tokens=8)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]
    message = converse(claude, stream=stream, tools=[TOOL], max_tokens=8)
    assert (message.stop_reason, blocks_of(message)[-1]) == ("max_tokens", ("tool_use", {}))


@both_ways
def test_structured_output_follows_the_reasoning(client, claude, stream):
    form = {"type": "json_schema", "schema": CITY}
    response = respond(client, stream=stream, text={"format": form | {"name": "city"}})
    assert (outline(response)[0], json.loads(response.output_text)) == (("reasoning", "Let me see."), {"city": "Oslo"})
    message = converse(claude, stream=stream, output_config={"format": form})
    assert (message.stop_reason, json.loads(message.content[1].text)) == ("end_turn", {"city": "Oslo"})


@both_ways
def test_a_call_can_be_forced_or_forbidden(client, claude, stream):
    for choice in ("required", {"type": "function", "name": "weather"}):
        call = respond(client, stream=stream, tools=[FUNCTION], tool_choice=choice, parallel_tool_calls=False).output[
            -1
        ]
        assert (call.name, call.status, json.loads(call.arguments)) == ("weather", "completed", {"city": "Oslo"})
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}):
        message = converse(claude, stream=stream, tools=[TOOL], tool_choice=choice)
        assert (message.stop_reason, blocks_of(message)[1:]) == ("tool_use", [("tool_use", {"city": "Oslo"})])
    assert respond(client, stream=stream, tools=[FUNCTION], tool_choice="none").output[-1].type == "message"
    assert converse(claude, stream=stream, tools=[TOOL], tool_choice={"type": "none"}).stop_reason == "end_turn"


@both_ways
def test_custom_tools_and_namespaces_come_back_as_they_were_given(client, stream):
    call = respond(client, stream=stream, tools=[{"type": "custom", "name": "weather"}]).output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "weather", '{"city": "Paris"}')
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [FUNCTION]}]
    call = respond(client, stream=stream, tools=tools, tool_choice="required", parallel_tool_calls=False).output[-1]
    assert (call.type, call.namespace, call.name) == ("function_call", "sky", "weather")


@both_ways
def test_logprobs_are_those_of_chat_completions(client, stream):
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    response = respond(client, stream=stream, max_output_tokens=3, **asked, **NO_THINKING)
    chat = client.chat.completions.create(
        model="m",
        messages=[QUESTION],
        temperature=0,
        max_tokens=3,
        reasoning_effort="none",
        logprobs=True,
        top_logprobs=2,
    )
    expected = [entry.to_dict() for entry in chat.choices[0].logprobs.content]
    assert [entry.to_dict() for entry in response.output[0].content[0].logprobs] == expected != []
    with pytest.raises(openai.BadRequestError, match="may reason"):
        respond(client, stream=stream, **asked)


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(client):
    turns = [{"role": role, "content": f"{number}" * 150} for number in range(6) for role in ("user", "assistant")]
    fields = {"input": [*turns, QUESTION], "instructions": "Be good.", "max_output_tokens": 100}
    with pytest.raises(openai.BadRequestError, match=r"(?s)maximum context length.*`truncation`") as caught:
        respond(client, stream=False, **fields)
    assert caught.value.param == "input"
    counts = [
        client.responses.input_tokens.count(
            model="m", input=fields["input"][start:], instructions="Be good."
        ).input_tokens
        for start in range(0, 13, 2)
    ]
    longest = next(count for count in counts if count <= 1024 - 100)
    assert respond(client, stream=False, truncation="auto", **fields).usage.input_tokens == longest > counts[-1]


@both_ways
def test_thinking_is_turned_off_limited_or_left_out(claude, stream):
    assert {block.type for block in converse(claude, stream=stream, thinking={"type": "disabled"}).content} == {"text"}
    limited = converse(claude, stream=stream, tools=[TOOL], thinking={"type": "enabled", "budget_tokens": 1})
    assert blocks_of(limited)[:2] == [("thinking", "Let me"), ("text", "Asking.")]
    hidden = converse(claude, stream=stream, tools=[TOOL], thinking={"type": "adaptive", "display": "omitted"})
    assert blocks_of(hidden)[0] == ("thinking", "")
    answer = converse(claude, stream=stream, tools=[TOOL], messages=agents.with_result(hidden))
    assert blocks_of(answer) == [("text", "It is sunny.")]


@both_ways
def test_a_begun_answer_is_continued_up_to_a_stop_sequence(claude, stream):
    begun = [QUESTION, {"role": "assistant", "content": "<result>"}]
    message = converse(claude, stream=stream, messages=begun, stop_sequences=["sun"])
    assert (blocks_of(message), message.stop_reason, message.stop_sequence) == (
        [("text", "It is ")],
        "stop_sequence",
        "sun",
    )


@both_ways
def test_a_billing_line_does_not_spoil_the_cache_and_the_counts_add_up(claude, stream):
    def system(number):
        texts = f"x-anthropic-billing-header: cch={number};", f"{stream} " * 20
        return [{"type": "text", "text": text} for text in texts]

    first, second = (converse(claude, stream=stream, system=system(n), max_tokens=1).usage for n in range(2))
    total = claude.messages.count_tokens(model="m", messages=[QUESTION], system=system(2)).input_tokens
    assert {usage.input_tokens + usage.cache_read_input_tokens for usage in (first, second)} == {total}
    assert (first.cache_read_input_tokens, second.output_tokens) == (0, 1)
    assert second.input_tokens <= 16


def test_errors_on_anthropics_routes_have_its_shape(server, claude):
    import anthropic

    def refusal(client=claude, **fields):
        with pytest.raises(anthropic.APIStatusError) as caught:
            converse(client, stream=True, **fields)
        assert caught.value.body["type"] == "error"
        return (
            f"{caught.value.status_code} {caught.value.body['error']['type']}: {caught.value.body['error']['message']}"
        )

    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    assert refusal(agents.anthropic_client(server, "wrong")).startswith("401 authentication_error")
    assert refusal(model="other").startswith("404 not_found_error: The model `other`")
    assert refusal(max_tokens=0).startswith("400 invalid_request_error: `max_tokens`")
    assert "`$.messages[0].role`" in refusal(messages=[{"role": "robot", "content": "a"}])
    assert "prompt is too long" in refusal(system="b" * 2000)
    assert "`messages[0].content[0]`: it holds image" in refusal(
        system="b", messages=[{"role": "user", "content": [picture]}]
    )
    assert server.json("/v1/messages/batches", X_Api_Key=KEY)["error"]["type"] == "not_found_error"
    assert (
        converse(agents.anthropic_client(server, None, auth_token=KEY), stream=False, max_tokens=1).stop_reason
        == "max_tokens"
    )
    assert claude.messages.count_tokens(model="m", messages=[QUESTION], system="b" * 2000).input_tokens > 2000


def test_a_failure_in_the_engine_ends_each_kind_of_reply_in_its_own_way(client, claude):
    import anthropic

    *_, last = client.responses.create(model="m", input=POISON, stream=True)
    assert (last.type, last.response.status, last.response.error.code) == ("response.failed", "failed", "server_error")
    later = client.responses.create(model="m", input=POISON, background=True)
    assert wait_until(lambda: client.responses.retrieve(later.id).status == "failed")
    for stream in (False, True):
        with pytest.raises(anthropic.APIStatusError) as caught:
            converse(claude, stream=stream, system=POISON)
        assert caught.value.body["error"]["type"] == "api_error"


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("/v1/messages", {"messages": [QUESTION], "max_tokens": 900}, b"event: ping\n"),
        ("/v1/responses", {"input": "a"}, b"event: response.in_progress\n"),
    ],
)
def test_a_silent_stream_sends_events_and_ends_when_its_client_leaves(server, path, body, sign):
    headers = {"Content-Type": "application/json", "X-Api-Key": KEY}
    with asleep(server):
        with server.connect() as connection:
            connection.request("POST", path, json.dumps(body | ENDLESS | {"stream": True}), headers)
            signs = (line for line in connection.getresponse() if line == sign)
            assert [next(signs), next(signs)] == [sign] * 2
            signs.close()
        assert wait_until(lambda: server.json("/load", X_Api_Key=KEY) == {"server_load": 0})
    assert wait_until(server.is_idle)
