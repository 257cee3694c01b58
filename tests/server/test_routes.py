"""The routes beside generation, and what is refused at the door."""

import json
import re
import socket

import jsonschema
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from firstlight import SamplingParams
from firstlight.server.body import JsonGauge
from tests.support.checkpoints import SMOL_135M
from tests.support.server import wait_until

HI = [{"role": "user", "content": "héllo 😀"}]


def test_probes(server):
    assert [
        server.request(path, method=method).status
        for method, path in (("GET", "/health"), ("GET", "/ping"), ("POST", "/ping"))
    ] == [200] * 3
    assert server.json("/version")["version"] == "0.32.0"
    assert server.json("/load") == {"server_load": 0}
    assert server.json("/v1/nothing")["error"]["code"] == 404


def test_tokenize_agrees_with_transformers_and_detokenize_undoes_it(server):
    oracle = AutoTokenizer.from_pretrained(SMOL_135M)
    reply = server.json("/tokenize", {"messages": HI, "return_token_strs": True})
    assert reply["tokens"] == oracle.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert (reply["token_strs"], reply["max_model_len"]) == (oracle.convert_ids_to_tokens(reply["tokens"]), 2048)
    assert server.json("/detokenize", {"tokens": reply["tokens"]}) == {"prompt": oracle.decode(reply["tokens"])}
    assert server.json("/tokenize", {"prompt": "a " * 5000})["count"] == 5001
    assert server.json("/detokenize", {"tokens": [-1]})["error"]["param"] == "tokens"


def test_each_example_in_the_openapi_document_gets_the_reply_it_describes(server):
    document = server.json("/openapi.json")
    posts = {path: item["post"] for path, item in document["paths"].items() if "requestBody" in item.get("post", ())}
    assert len(posts) == 8
    for path, operation in posts.items():
        reply = server.json(path, operation["requestBody"]["content"]["application/json"]["example"])
        schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.validate(reply, schema | {"components": document["components"]})


def test_metrics_count_a_request_under_vllms_names(server):
    expected = {
        "prompt_tokens_total": 80,
        "prompt_tokens_cached_total": 32,
        "prefix_cache_queries_total": 80,
        "gpu_prefix_cache_hits_total": 32,
        "generation_tokens_total": 6,
        "request_success_total": 2,
        "num_preemptions_total": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 4,
        "time_per_output_token_seconds_count": 4,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "request_prompt_tokens_sum": 80,
        "request_params_n_sum": 2,
        "iteration_tokens_total_sum": 40 + 8 + 4,
    }

    def read():
        assert wait_until(server.is_idle)
        return {name: server.metric(f"vllm:{name}", model_name="smol", engine="0") for name in expected}

    server.request("/v1/completions", {"prompt": [778], "max_tokens": 1})  # the HTTP series starts with its first
    before, requests = read(), server.metric("http_requests_total", handler="/v1/completions", status="2xx")
    reply = server.request("/v1/completions", {"prompt": [777] * 40, "n": 2, "max_tokens": 3, "ignore_eos": True})
    assert {name: value - before[name] for name, value in read().items()} == expected
    assert server.metric("http_requests_total", handler="/v1/completions", status="2xx") == requests + 1
    assert server.metric("vllm:cache_config_info", block_size="16", enable_prefix_caching="True") == 1
    assert server.metric("vllm:time_to_first_token_seconds_bucket", le="2560.0") > 0
    assert server.metric("vllm:gpu_cache_usage_perc") == 0
    assert reply.headers["Server-Timing"].startswith("queue;dur=")


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        (b'{"prompt": ', {}, 400, "truncated"),
        (b'{"prompt": "\xff"}', {}, 400, "(?i)utf-8"),
        (b'{"prompt": "a", "temperature": NaN}', {}, 400, "malformed"),
        (b"[]", {}, 400, "object"),
        (b'{"prompt": "a"}', {"Content_Type": "text/plain"}, 400, "Content-Type"),
        (b'{"prompt": "a"}', {"X_Vllm_Priority": "high"}, 400, "integer"),
        (json.dumps({"prompt": "a" * 27_000_000}).encode(), {}, 400, "maximum context length"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_request_is_refused(server, body, headers, status, message):
    reply = server.request("/v1/completions", body, **headers)
    assert reply.status == status
    assert re.search(message, json.loads(reply.body)["error"]["message"])


HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"


@pytest.mark.parametrize(
    ("start", "statuses"),
    [
        (HEAD + b"Content-Length: 40000000\r\n\r\n", [b"413"]),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\n3000000\r\n" + b" " * (2**25 + 1), [b"413"]),
        (HEAD + b"Content-Length: 9999\r\n\r\n" + b'{"a":' + b"[" * 200, [b"400"]),
        (HEAD + b"Content-Length: 9999999\r\n\r\n" + b'{"prompt":[' + b"[1]," * 2**19, [b"400"]),
        (HEAD + b"X: " + b"x" * 66000, [b"400", b"431"]),
        (HEAD + b"X: " + b"x" * 66000 + b"\r\n\r\n", [b"400", b"431"]),
    ],
    ids=["declared-size", "chunked-size", "nesting", "many-arrays", "endless-header", "large-header"],
)
def test_a_limit_is_enforced_before_the_request_ends(server, start, statuses):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        connection.sendall(start)
        assert connection.recv(100).split()[1] in statuses
    assert server.request("/health").status == 200


JSON = st.recursive(st.text('[{"\\a}]'), lambda inner: st.lists(inner) | st.dictionaries(st.text('["\\'), inner))


def depth(value):
    return (
        0
        if isinstance(value, str)
        else 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)
    )


@given(JSON, st.integers(1, 7))
def test_nesting_is_measured_the_same_however_the_body_is_cut(value, size):
    text, gauge = json.dumps(value).encode(), JsonGauge()
    for start in range(0, len(text), size):
        gauge.push(text[start : start + size])
    assert gauge.deepest == depth(value)


def test_an_unknown_field_is_ignored_and_named_once(server):
    for _ in range(2):
        assert (
            server.request("/v1/completions", b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 1, "my\\nfield": 1}').status
            == 200
        )
    assert server.log.read_text().count("'my\\nfield', which is unknown") == 1


def test_stream_interval_groups_tokens_after_the_first(client):
    fields = {"stream_interval": 3, "return_token_ids": True, "ignore_eos": True, "request_id": "mine"}
    chunks = list(client.completions.create(model="smol", prompt="a", max_tokens=8, stream=True, extra_body=fields))
    assert [(chunk.id, len(chunk.choices[0].token_ids)) for chunk in chunks] == [("cmpl-mine", n) for n in (1, 3, 3, 1)]


def test_http_and_llm_give_a_chat_the_same_tokens(server, smol):
    reply = server.json("/v1/chat/completions", {"messages": HI, "seed": 4, "max_tokens": 6, "return_token_ids": True})
    (result,) = smol.chat(HI, SamplingParams(seed=4, max_tokens=6))
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (
        result.prompt_token_ids,
        result.outputs[0].token_ids,
    )


def test_a_final_message_is_continued_and_echoed(server):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two, three,"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False, "echo": True, "max_tokens": 1}
    reply = server.json("/v1/chat/completions", {"messages": messages, "temperature": 0} | fields)
    assert reply["choices"][0]["message"]["content"] == "One, two, three, four"


def test_a_text_model_refuses_a_recording(client):
    with pytest.raises(openai.BadRequestError, match="`file` is a recording, and the model 'smol' does not transcribe"):
        client.audio.transcriptions.create(model="smol", file=b"RIFF")
