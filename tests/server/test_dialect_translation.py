"""Responses and Messages requests become the chat requests that a client of chat completions would send."""

from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.exceptions import ValidationError
from firstlight.frontend.chat_template import ChatRenderer
from firstlight.server.dialects.messages_request import MessagesRequest
from firstlight.server.dialects.responses_request import ResponsesRequest
from firstlight.server.dialects.responses_store import ResponseStore, item_id
from firstlight.server.dialects.responses_tools import custom_input
from firstlight.server.errors import HttpError
from tests.support.templates import LING_STYLE, QWEN3_5_STYLE

SYSTEM_ON_TOP = "{% for message in messages | sort(attribute='role') %}{{ message.content }}{% endfor %}"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def service_with(template=QWEN3_5_STYLE, store_bytes=10_000):
    tokenizer = SimpleNamespace(escape=str, special_tokens={"bos_token": "<s>", "eos_token": "</s>"})
    frontend = SimpleNamespace(
        prompts=ChatRenderer(tokenizer, template),
        info=SimpleNamespace(reasoning=None),
        config=SimpleNamespace(memory=SimpleNamespace(max_model_len=1000)),
    )
    return SimpleNamespace(frontend=frontend, responses=ResponseStore(store_bytes))


SERVICE = service_with()


def from_messages(*messages, service=SERVICE, **fields):
    return msgspec.convert({"max_tokens": 9, "messages": messages} | fields, MessagesRequest).translate(service)


def from_responses(*items, service=SERVICE, **fields):
    return msgspec.convert({"input": items} | fields, ResponsesRequest).translate(service)


def say(role, *content):
    return {
        "role": role,
        "content": [{"type": "text", "text": each} if isinstance(each, str) else each for each in content],
    }


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "read", "input": {"path": call_id}}


def result(call_id, *content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": say("", *content)["content"]} | fields


def outline(chat):
    return [
        (each["role"], *(part.get("text") or part["image_url"] for part in each["content"])) for each in chat.messages
    ]


def test_a_turn_as_claude_code_sends_it():
    chat = from_messages(
        say("user", "<reminder>", {"type": "text", "text": "fix it", "cache_control": {"type": "ephemeral"}}),
        say("assistant", {"type": "thinking", "thinking": "hm", "signature": "x"}, "Reading.", use("a"), use("b")),
        say("user", result("a", "one", PICTURE), "go on", result("b", "no such file", is_error=True)),
        say("system", "be brief"),
        system=say("", "x-anthropic-billing-header: cc_version=2; cch=71f0a;", "You code.", "Well.")["content"],
        tools=[{"name": "read", "description": "Reads.", "input_schema": SCHEMA, "cache_control": {}}],
        thinking={"type": "enabled", "budget_tokens": 31999},
        max_tokens=32000,
        metadata={"user_id": "u"},
    )
    assert outline(chat) == [
        ("system", "You code.", "Well."),
        ("user", "<reminder>", "fix it"),
        ("assistant", "Reading."),
        ("tool", "one"),
        ("tool", "Error:", "no such file"),
        ("user", "data:;base64,AAAA", "go on", "be brief"),
    ]
    assert chat.messages[2]["reasoning"] == "hm"
    assert [call["id"] for call in chat.messages[2]["tool_calls"]] == ["a", "b"]
    assert [message["tool_call_id"] for message in chat.messages[3:5]] == ["a", "b"]
    assert chat.tools == [
        {"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": SCHEMA}}
    ]
    assert (chat.max_tokens, chat.thinking_token_budget, chat.continue_final_message) == (1000, None, False)


def test_a_turn_as_codex_sends_it():
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"},
    }
    files = {"type": "namespace", "name": "files", "description": "", "tools": [{"type": "function", "name": "read"}]}
    chat = from_responses(
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Sandboxed."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "<environment>"}]},
        {"role": "user", "content": "fix it"},
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "hm"}],
            "encrypted_content": None,
        },
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Reading."}]},
        {"type": "function_call", "call_id": "a", "name": "read", "namespace": "files", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
        {"type": "function_call_output", "call_id": "a", "output": "one"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "done"}]},
        instructions="You code.",
        tools=[patch, files, {"type": "web_search"}],
        tool_choice="auto",
        include=["reasoning.encrypted_content"],
        reasoning={"effort": "medium", "summary": "auto"},
        store=False,
    )
    assert outline(chat) == [
        ("system", "You code.", "Sandboxed."),
        ("user", "<environment>", "fix it"),
        ("assistant", "Reading."),
        ("tool", "one"),
        ("tool", "done"),
    ]
    assert [call["function"] for call in chat.messages[2]["tool_calls"]] == [
        {"name": "files__read", "arguments": "{}"},
        {"name": "patch", "arguments": {"input": "+x"}},
    ]
    assert [tool["function"]["name"] for tool in chat.tools] == ["patch", "files__read"]
    assert "start: A" in chat.tools[0]["function"]["description"]
    assert (chat.messages[2]["reasoning"], chat.reasoning_effort, chat.items) == ("hm", "medium", None)


@pytest.mark.parametrize(
    ("template", "role"), [(LING_STYLE, "system"), (QWEN3_5_STYLE, "user"), (SYSTEM_ON_TOP, "user")]
)
def test_a_late_instruction_keeps_its_place(template, role):
    messages = say("user", "a"), say("assistant", "b"), say("system", "c")
    assert outline(from_messages(*messages, service=service_with(template)))[2] == (role, "c")


def test_documents_and_search_results_are_read_as_text():
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "d"}}
    found = {"type": "search_result", "title": "S", "source": "here", "content": [{"type": "text", "text": "s"}]}
    assert outline(from_messages(say("user", document, found))) == [("user", "T", "d", "S", "here", "s")]


def test_only_an_unfinished_answer_is_continued():
    question, begun = say("user", "a"), say("assistant", "b")
    assert from_messages(question, begun).continue_final_message
    assert not from_messages(question, say("assistant", use("a"))).continue_final_message
    assert from_responses(question, begun | {"status": "incomplete"}).continue_final_message
    assert not from_responses(question, begun).continue_final_message


def test_a_custom_tool_gets_its_text_or_else_the_arguments_as_they_are():
    assert custom_input('{"input": "+a\\n-b"}') == "+a\n-b"
    for arguments in ('{"input": 1}', '{"input": "cu', "[]"):
        assert custom_input(arguments) == arguments


def test_allowed_tools_are_the_only_ones_offered():
    tools = [{"type": "function", "name": name} for name in "ab"]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
    chat = from_responses(say("user", "a"), tools=tools, tool_choice=choice)
    assert (chat.tools, chat.tool_choice) == ([{"type": "function", "function": {"name": "b"}}], "required")


@pytest.mark.parametrize(
    ("translate", "content", "fields", "param", "words"),
    [
        (from_messages, result("lost"), {}, "messages", r"`messages\[0\].content\[0\]` answers the call 'lost'"),
        (from_messages, PICTURE | {"type": "document"}, {}, "messages", "is a PDF"),
        (from_messages, "a", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools", "web_search_20250305"),
        (from_messages, "a", {"tools": [{"name": "s"}]}, "tools", "no `input_schema`"),
        (from_messages, "a", {"mcp_servers": [{}]}, "mcp_servers", "not supported"),
        (from_responses, {"type": "input_file"}, {}, "input", r"`input\[0\]`.*'input_file'"),
        (from_responses, {"type": "input_image", "file_id": "f"}, {}, "input", "image_url"),
        (from_responses, "a", {"input": [{"type": ["x"]}]}, "input", r"`input\[0\]`"),
        (from_responses, "a", {"input": []}, "input", "empty"),
        (from_responses, "a", {"tools": [{"type": "web_search"}]}, "tools", "'web_search'"),
        (from_responses, "a", {"tools": [{"type": "function", "name": "f"}, {"type": "mcp"}]}, "tools", "'mcp'"),
        (from_responses, "a", {"tools": [{"type": "function", "name": "f"}] * 2}, "tools", "two tools named 'f'"),
        (from_responses, "a", {"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not in `tools`"),
        (from_responses, "a", {"text": {"format": {"type": "json_schema"}}}, "text.format", "missing"),
        (from_responses, "a", {"conversation": "c"}, "conversation", "not supported"),
        (from_responses, "a", {"background": True, "store": False}, "background", "needs `store`"),
        (from_responses, "a", {"background": True, "stream": True}, "background", "`stream`"),
        (from_responses, "a", {"background": True, "input": "a" * 10_000}, "background", "larger than the store"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(translate, content, fields, param, words):
    with pytest.raises(ValidationError, match=words) as caught:
        translate(say("user", content), **fields)
    assert caught.value.param == param


TURNS = st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(0, 2), st.booleans()), max_size=4)


@settings(max_examples=40)
@given(TURNS)
def test_one_conversation_gives_one_prompt_in_all_three_protocols(turns):
    """Each turn may think, speak, call, and be followed by a question."""
    chat, messages, items = ([say("user", "q")] for _ in range(3))
    for number, (thinks, speaks, num_calls, asks) in enumerate(turns):
        text, ids = f"t{number}" if speaks or not num_calls else "", [f"c{number}{index}" for index in range(num_calls)]
        calls = [{"name": "read", "arguments": f'{{"path": "{name}"}}'} for name in ids]
        question = [say("user", f"q{number}")] if asks or not num_calls else []
        answer = {"role": "assistant", "content": text, "reasoning": "hm" * thinks}
        chat += [answer | {"tool_calls": [{"function": call} for call in calls]}]
        chat += [*({"role": "tool", "content": name} for name in ids), *question]
        messages += [say("assistant", *[{"type": "thinking", "thinking": "hm"}] * thinks, text, *map(use, ids))]
        messages += [*(say("user", result(name, name)) for name in ids), *question]
        items += [{"type": "reasoning", "summary": [{"text": "hm"}]}] * thinks + [say("assistant", text)] * bool(text)
        items += [{"type": "function_call", "call_id": name} | call for name, call in zip(ids, calls, strict=True)]
        items += [*({"type": "function_call_output", "call_id": name, "output": name} for name in ids), *question]
    translated = from_messages(*messages), from_responses(*items)
    requests = [*translated, msgspec.structs.replace(translated[0], messages=chat)]
    assert len({SERVICE.frontend.prompts.render(request.chat(SERVICE, None)) for request in requests}) == 1


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(["put", "get", "delete"]), st.integers(0, 3500)), max_size=25))
def test_the_store_keeps_the_most_recently_used_within_its_bytes(steps):
    store, sizes = ResponseStore(3000), {}  # in the order of use
    for number, (action, size) in enumerate(steps):
        if action == "put":
            if store.put({"id": str(number)}, b"a" * size):
                sizes[str(number)] = store.get(str(number), "id").num_bytes
                assert sizes[str(number)] > size
            else:
                assert size > 2500
            while sum(sizes.values()) > 3000:
                del sizes[oldest := next(iter(sizes))]
                with pytest.raises(HttpError, match="--responses-store-bytes"):
                    store.get(oldest, "id")
        elif sizes:
            name = list(sizes)[size % len(sizes)]
            held = sizes.pop(name)
            if action == "delete":
                store.delete(name)
            else:
                assert msgspec.json.decode(store.get(name, "id").response) == {"id": name}
                sizes[name] = held
        assert store.num_bytes == sum(sizes.values()) <= 3000


def test_a_stored_conversation_goes_on_by_its_id_or_by_references_to_its_items():
    service, name = service_with(), "resp_" + "0" * 32
    answer = say("assistant", "b") | {"type": "message", "id": item_id("msg", name, 0)}
    service.responses.put({"id": name, "output": [answer]}, from_responses(say("user", "a"), instructions="old").items)
    reference, expected = (
        {"type": "item_reference", "id": answer["id"]},
        [("user", "a"), ("assistant", "b"), ("user", "c")],
    )
    assert outline(from_responses(say("user", "c"), previous_response_id=name, service=service)) == expected
    assert outline(from_responses(say("user", "a"), reference, say("user", "c"), service=service)) == expected
    with pytest.raises(ValidationError, match="same item"):
        from_responses(reference, reference, service=service)
    with pytest.raises(HttpError, match=r"item with id .* was not found"):
        from_responses({"id": item_id("msg", name, 1)}, service=service)
    with pytest.raises(HttpError, match="the store is off"):
        from_responses(previous_response_id=name, service=service_with(store_bytes=0))


def test_what_truncation_drops_stays_only_in_the_json_for_the_store():
    service = service_with()
    service.responses.put({"id": "first", "output": []}, from_responses(say("user", "ancient")).items)
    request = from_responses(say("assistant", "older"), say("user", "a"), previous_response_id="first", service=service)
    request.messages = request.messages[-1:]
    assert [item["content"][0]["text"] for item in msgspec.json.decode(request.items)] == ["ancient", "older", "a"]
    request.items = None
    assert "ancient" not in repr(request)
    assert "older" not in repr(request)
