"""On real hybrids, a saved state spares exactly the known part of a prompt, and changes no bit of the answer."""

import pytest
from msgspec import structs

from firstlight import LLM, SamplingParams
from tests.engine.test_processes import engine_of
from tests.support.checkpoints import random_tokens
from tests.support.engine import engine_config, job, new_core, run
from tests.support.published import make
from tests.support.templates import QWEN3_5_STYLE

SAMPLED = {"max_tokens": 12, "temperature": 1.0, "logprobs": 3}
SYSTEM = {"role": "system", "content": "once upon a time there was a long system prompt"}


@pytest.fixture(scope="module", params=["qwen3.5-moe-text", "ling-no-mtp"])
def model(request, tmp_path_factory):
    return make(request.param).write(tmp_path_factory.mktemp("hybrid"))


def uncached(model, *jobs):
    return run(new_core(model, enable_prefix_caching=False), *jobs)


def test_prompts_that_fork_compute_their_trunk_once(model):
    jobs = [job(random_tokens(75) + [3 + i] * 20, i, seed=i, **SAMPLED) for i in range(5)]
    results = run(new_core(model), *jobs)
    assert [result.num_cached_tokens for result in results] == [0, 75, 75, 75, 75]
    assert results == uncached(model, *jobs)


def test_a_completion_goes_on_from_an_earlier_one(model):
    core, first = new_core(model), job(random_tokens(50), 0, **SAMPLED)
    second = job([*first.prompt, *run(core, first)[0].token_ids, *random_tokens(9)], 1, **SAMPLED)
    (result,) = run(core, second)
    assert (result.num_cached_tokens, [result]) == (50 + 11, uncached(model, second))


def test_few_slots_and_few_blocks_change_no_answer(model):
    slot_bytes = engine_config(model).memory.states.slot_bytes
    limits = {"state_cache_memory_bytes": 3 * slot_bytes, "max_num_seqs": 4, "max_num_batched_tokens": 37}
    core = new_core(model, num_gpu_blocks_override=13, max_model_len=160, **limits)
    jobs = [
        job(random_tokens(41, i % 2) + random_tokens(5 * i, 9), i, boundaries=(41,), **SAMPLED | {"max_tokens": 40})
        for i in range(12)
    ]
    results = run(core, *jobs)
    assert core.stats().num_preemptions > 0
    assert any(result.num_cached_tokens for result in results)
    assert results == uncached(model, *jobs)
    assert run(core, *(structs.replace(each, id=each.id + 12) for each in jobs)) == results


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(make("qwen3.5-text").write(tmp_path_factory.mktemp("chat")), chat_template=QWEN3_5_STYLE) as llm:
        yield llm


def user(text):
    return {"role": "user", "content": text}


def test_a_chat_computes_only_its_new_part(llm):
    params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True, logprobs=2)
    tokenizer = llm._frontend.tokenizer

    def ask(*messages):
        """The text of the prompt that was computed."""
        (reply,) = llm.chat([SYSTEM, *messages], params)
        (fresh,) = llm.generate({"prompt_token_ids": reply.prompt_token_ids, "cache_salt": str(next(salts))}, params)
        assert (fresh.num_cached_tokens, fresh.outputs[0].logprobs) == (0, reply.outputs[0].logprobs)
        return "".join(map(tokenizer.token_text, reply.prompt_token_ids[reply.num_cached_tokens :]))

    salts, ending = iter(range(99)), "</s>\n<s>assistant\n<think>\n"
    answer = {"role": "assistant", "reasoning": "dropped", "content": "yes"}
    assert ask(user("first")).startswith("<s>system")
    assert ask(user("first"), answer, user("second")) == f"yes</s>\n<s>user\nsecond{ending}"
    assert ask(user("first"), answer, user("second"), answer, user("third")) == f"yes</s>\n<s>user\nthird{ending}"
    assert ask(user("another")) == f"another{ending}"
    assert ask(user("another")) == "<think>\n"


def test_a_run_of_tool_calls_keeps_the_state_that_the_next_question_needs(llm):
    params, tokenizer = SamplingParams(max_tokens=4, ignore_eos=True), llm._frontend.tokenizer
    call = {"role": "assistant", "reasoning": "hm", "content": "so", "tool_calls": [{"function": {"name": "f"}}]}
    messages = [SYSTEM, user("use a tool")]
    for added in [[]] + [[call, {"role": "tool", "content": "done"}]] * 3 + [[user("thanks")]]:
        messages += added
        (reply,) = llm.chat(messages, params)
        computed = "".join(map(tokenizer.token_text, reply.prompt_token_ids[reply.num_cached_tokens :]))
        if len(added) == 2:
            assert computed.count("done") == 1
    assert computed.startswith("so<tool_call>")
    assert computed.count("done") == 3


@pytest.mark.full
def test_output_is_unchanged_when_the_engine_is_killed_midway(llm, monkeypatch):
    params = SamplingParams(n=2, seed=3, max_tokens=700, ignore_eos=True, logprobs=1)
    expected = llm.chat([SYSTEM, user("go on")], params)[0].outputs
    engine, deliver = engine_of(llm), llm._frontend._on_update

    def deliver_and_kill(choice, listener, update):
        deliver(choice, listener, update)
        if choice.index == 0 and 0 <= len(choice.output.token_ids) - 5 < len(update.token_ids):
            engine.kill()

    monkeypatch.setattr(llm._frontend, "_on_update", deliver_and_kill)
    assert llm.chat([SYSTEM, user("go on")], params)[0].outputs == expected
    assert engine_of(llm).pid != engine.pid
