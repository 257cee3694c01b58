"""What the checkpoint and the operator set, as a request sees it."""

import json
import math

import pytest

from tests.support.checkpoints import copy_of, edit_json, edit_tensors
from tests.support.server import serve

HI = {"messages": [{"role": "user", "content": "a"}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
POISON = 7


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    folder = copy_of(tiny_llama, tmp_path_factory.mktemp("settings"))
    edit_json(folder / "generation_config.json", temperature=1.5, top_k=1, eos_token_id=[2, 270])
    edit_json(folder / "config.json", auto_map={"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"})
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    edit_tensors(folder / "model.safetensors", lambda all: all["model.embed_tokens.weight"][POISON].fill_(math.nan))
    flags = """--override-generation-config.max_new_tokens 6 --default-chat-template-kwargs {"mood":"calm"}
        --trust-remote-code --trust-request-chat-template --response-role bot --exclude-tools-when-tool-choice-none
        --chat-template-content-format openai --disable-log-stats --disable-page"""
    with serve(folder, folder, *flags.split()) as running:
        yield running


def tokens(server, **fields):
    body = {"prompt": [5, 6], "return_token_ids": True, "ignore_eos": True, "logit_bias": {POISON: -100}} | fields
    return server.json("/v1/completions", body)["choices"][0]["token_ids"]


def test_the_checkpoints_defaults_fill_only_unset_fields_and_are_printed(server):
    assert tokens(server, seed=1, top_k=None) == tokens(server, temperature=0) != tokens(server, seed=1, top_k=0)
    assert "temperature=1.5, top_k=1" in server.log.read_text()


def test_the_operators_max_new_tokens_is_a_cap_and_every_eos_id_still_stops(server):
    assert [len(tokens(server, max_tokens=asked)) for asked in (None, 2, 100)] == [6, 2, 6]
    assert tokens(server, ignore_eos=False, logit_bias={270: 100}) == [270]


def test_template_settings(server):
    def rendered(**fields):
        template = "{{ mood }} {{ messages[0].content[0].type }} {{ tools is none }}"
        reply = server.json("/v1/chat/completions", HI | {"chat_template": template, "return_token_ids": True} | fields)
        assert reply["choices"][0]["message"]["role"] == "bot"
        return server.json("/detokenize", {"tokens": reply["prompt_token_ids"]})["prompt"]

    assert rendered(tools=TOOLS, tool_choice="none") == "calm text True"
    assert rendered(chat_template_kwargs={"mood": "sad"}) == "sad text True"


def test_a_doubled_bos_is_reported_once(server):
    for _ in range(2):
        tokens(server, prompt="<s>a")
    assert server.log.read_text().count("two BOS tokens") == 1


def test_nan_logits_are_a_500_with_the_cause_and_the_next_request_is_served(server):
    reply = server.request("/v1/completions", {"prompt": [POISON]})
    assert (reply.status, "NaN" in json.loads(reply.body)["error"]["message"]) == (500, True)
    assert len(tokens(server)) == 6


def test_without_statistics_only_http_metrics_remain(server):
    text = server.request("/metrics").body
    assert ("vllm:" in text, "http_requests_total" in text) == (False, True)


def test_the_page_can_be_switched_off(server):
    assert [server.request(path).status for path in ("/", "/page/app.js", "/page/state")] == [404] * 3
    assert "browser" not in server.log.read_text()
