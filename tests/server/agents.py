"""The official SDKs as an agent uses them, on a scripted model that calls a tool and then reports its result."""

import openai

from tests.server.scripted import CITY

# The model reports only if the reasoning, the call and its result all came back, in one piece and in order.
TEMPLATE = """{% if tools %}Tools: {{ tools | tojson }} Call them so:
<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>{% endif %}
{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}
{% set asked = messages[-2] | default({}) %}{% set call = asked.tool_calls[0] if asked.tool_calls else none %}
{% if call and call.id == messages[-1].tool_call_id and messages[-1].content == "sunny" and
  (asked.reasoning, asked.content, call.function.arguments) == ("Let me see.", "Asking.", {"city": "Paris"}) %}<result>
{%- elif enable_thinking is false %}<think>\n\n</think>\n\n{% else %}<turn>{% endif %}"""
SCRIPT = ["<result>", "It is", " sunny.", "</s>", "<turn>", "<think>", "Let me", " see.", "</think>", "\n\nAsking."]
SCRIPT += ["<tool_call>", '\n{"name": "weather", "arguments": ', '{"city": ', '"Paris"}}\n', "</tool_call>", "</s>"]
QUESTION = {"role": "user", "content": "a"}
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
TOOL = {"name": "weather", "input_schema": CITY}
KEY = "s3cret"


def openai_client(server, **options):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, **options)


def anthropic_client(server, api_key=KEY, **options):
    import anthropic  # it takes a second, which every run would pay when it collects

    return anthropic.Anthropic(base_url=server.url, api_key=api_key, max_retries=0, **options)


def respond(client, *, stream, **fields):
    """A response. If streamed, its events are checked against it."""
    fields = {"model": "m", "input": "a", "temperature": 0, "max_output_tokens": 80} | fields
    if not stream:
        return client.responses.create(**fields)
    with client.responses.stream(**fields) as events:
        events = list(events)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [events[0].type, events[1].type] == ["response.created", "response.in_progress"]
    assert events[-1].type == "response.completed"
    indices = [event.output_index for event in events if hasattr(event, "output_index")]
    assert indices == sorted(indices)
    for index, item in enumerate(response.output):
        added, *inner, done = (event for event in events if getattr(event, "output_index", None) == index)
        assert (added.type, done.type) == ("response.output_item.added", "response.output_item.done")
        assert {added.item.id, done.item.id, *(event.item_id for event in inner)} == {item.id}
        assert "".join(getattr(event, "delta", "") for event in inner) == text_of(done.item) == text_of(item)
    return response


def text_of(item):
    if item.type in ("message", "reasoning"):
        return "".join(part.text for part in item.content)
    return item.arguments if item.type == "function_call" else item.input


def outline(response):
    return [(item.type, text_of(item)) for item in response.output]


def converse(client, *, stream, **fields):
    """A message. If streamed, it is the one that the SDK puts together from the events."""
    extra = {"temperature": 0} | fields.pop("extra_body", {})
    fields = {"model": "m", "messages": [QUESTION], "max_tokens": 80, "extra_body": extra} | fields
    if not stream:
        return client.messages.create(**fields)
    with client.messages.stream(**fields) as events:
        names = [event.type for event in events if event.type.startswith(("message", "content_block_s"))]
        message = events.get_final_message()
    blocks = ["content_block_start", "content_block_stop"] * len(message.content)
    assert names == ["message_start", *blocks, "message_delta", "message_stop"]
    return message


def blocks_of(message):
    keys = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [(block.type, getattr(block, keys[block.type])) for block in message.content]


def with_result(message):
    """The conversation, once the call that ends `message` has been answered."""
    result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": "sunny"}
    return [QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
