"""Sleep and the reset of the prefix cache: over simulated engines, and last over real ones."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight import LLM, SamplingParams
from firstlight.engine import client
from firstlight.exceptions import EngineError, ResourceError, ValidationError
from tests.engine.test_replicas import Bench
from tests.engine.test_supervisor import Simulated, expected
from tests.support.checkpoints import random_tokens
from tests.support.engine import job
from tests.support.ranks import rank_processes
from tests.support.server import is_gone, serve, wait_until

ABORTED = "the engine was put to sleep during the request"


class TestSimulated:
    @pytest.fixture(autouse=True)
    def _simulate(self, monkeypatch):
        monkeypatch.delenv("FIRSTLIGHT_KERNELS", raising=False)
        monkeypatch.setattr(client, "Ranks", lambda machine: Simulated(machine.fate))

    @pytest.fixture
    def bench(self):
        yield (bench := Bench().start())
        bench.engine.close()

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from(["submit", "submit", "wake", (0, "keep"), (1, "keep"), (2, "abort")]), max_size=12))
    def test_in_any_order_every_job_ends_once_with_its_own_tokens(self, acts):
        bench, prompts = Bench().start(), {}
        for index, act in enumerate([*acts, "wake"]):
            if act == "submit":
                prompts[bench.submit([index])[0][0]] = [index]
            elif act == "wake":
                assert bench.engine.sleep.end()
            else:
                bench.engine.sleep.begin(*act)
        for prompt, result in zip(prompts.values(), bench.collect(list(prompts)), strict=True):
            assert result == expected(prompt) or (result == ABORTED and (2, "abort") in acts)
        assert bench.engine.num_restarts == 0
        assert [each.num_held for each in bench.engine.clients] == [0, 0]
        bench.engine.close()

    @pytest.mark.parametrize(("mode", "outcome"), [("abort", ABORTED), ("keep", expected([1]))])
    def test_a_running_job_is_ended_or_kept_and_a_new_one_waits(self, bench, mode, outcome):
        for machine in bench.machines:
            machine.may_step.clear()
        running, _ = bench.submit([1])
        bench.engine.sleep.begin(1, mode)
        late, (withdrawn,) = bench.submit([2])[0], bench.submit([3])[0]
        bench.engine.abort([withdrawn])
        for machine in bench.machines:
            machine.may_step.set()
        assert not bench.engine.sleep.end(["weights"])
        assert late[0] not in bench.results
        assert bench.engine.sleep.end(["kv_cache"])
        assert bench.collect(running + late) == [outcome, expected([2])]
        assert all(withdrawn not in machine.seen for machine in bench.machines)

    def test_waiting_lets_the_running_finish_first(self, bench):
        job_ids, _ = bench.submit([1], [2])
        bench.engine.sleep.begin(1, "wait")
        assert bench.collect(job_ids) == [expected([1]), expected([2])]

    @pytest.mark.parametrize(("mode", "outcome"), [("abort", ABORTED), ("wait", expected([1], 4))])
    @pytest.mark.parametrize("gap", [1, 2], ids=["to the second replica", "to the first"])
    def test_a_request_of_rounds_does_not_slip_through_between_two(self, bench, monkeypatch, mode, outcome, gap):
        """As a beam search does, it submits each round when it hears of the last."""
        ends, is_between, is_held_back = [], threading.Event(), threading.Event()
        hold_back = client.EngineClient.hold_back

        def hold_back_and_tell(self):
            hold_back(self)
            if self is bench.engine.clients[-1]:
                is_held_back.set()

        def submit(output):
            def listen(update):
                if update.error or len(output) == 3:
                    return ends.append(update.error or output + update.token_ids)
                if len(output) + 1 == gap:
                    is_between.set()
                    assert is_held_back.wait(60)
                    for machine in bench.machines if mode == "abort" else ():
                        machine.may_step.clear()
                return submit(output + update.token_ids)

            bench.engine.submit(
                [[(job([1], bench.engine.new_id(), output=output, max_tokens=len(output) + 1), listen)]]
            )

        monkeypatch.setattr(client.EngineClient, "hold_back", hold_back_and_tell)
        submit([])
        assert is_between.wait(60)
        bench.engine.sleep.begin(1, mode)
        for machine in bench.machines:
            machine.may_step.set()
        assert ends == [outcome]

    def test_a_close_or_a_failed_waking_ends_the_jobs_that_wait(self, bench):
        bench.engine.sleep.begin()
        job_ids, _ = bench.submit([1], [2])
        for machine in bench.machines:
            machine.is_there = False
        with pytest.raises(ResourceError, match="its machine is gone"):
            bench.engine.sleep.end()
        assert all("its machine is gone" in result for result in bench.collect(job_ids))
        other = Bench().start()
        other.engine.sleep.begin()
        job_ids, _ = other.submit([1])
        other.engine.close()
        assert other.collect(job_ids) == ["the engine has been closed"]


def test_a_reset_hides_what_was_cached_and_keeps_salts_apart(smol):
    def num_cached(**extra):
        prompt = {"prompt_token_ids": random_tokens(17, 71), **extra}
        return smol.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)[0].num_cached_tokens

    assert [num_cached(), num_cached(), smol.reset_prefix_cache()] == [0, 16, True]
    assert [num_cached(), num_cached(), num_cached(cache_salt="a")] == [0, 16, 0]


def test_a_pause_keeps_the_process_and_refuses_a_call_that_would_hang(smol):
    before, engine, params = rank_processes(smol), smol.llm_engine, SamplingParams(temperature=0, max_tokens=3)
    with pytest.raises(ValidationError, match="`level`"):
        smol.sleep(3)
    engine.add_request("a", "One, two,", params)
    smol.sleep(0, "keep")
    try:
        with pytest.raises(EngineError, match="asleep"):
            smol.generate("a")
    finally:
        assert smol.wake_up(["scheduling"])
    outputs = [output for _ in iter(engine.has_unfinished_requests, False) for output in engine.step()]
    assert (outputs[-1].outputs[0].text, rank_processes(smol)) == (" three, four", before)


def test_the_development_routes_are_closed_by_default(server):
    assert [server.request(path, {}).status for path in ("/sleep", "/reset_prefix_cache")] == [404, 404]


@pytest.mark.full
def test_all_ranks_end_and_a_kept_request_goes_on_as_it_would_have(tiny_llama):
    params = SamplingParams(seed=1, max_tokens=120, ignore_eos=True)
    with LLM(tiny_llama, tensor_parallel_size=2) as llm:
        engine, ranks = llm.llm_engine, rank_processes(llm)
        engine.add_request("a", "a", params)
        outputs = engine.step()
        llm.sleep(0, "keep")
        while more := engine.step():  # it gives none once the engine stands still
            outputs += more
        llm.sleep(mode="keep")
        assert all(map(is_gone, ranks))
        assert llm.is_sleeping()
        assert llm.wake_up()
        while engine.has_unfinished_requests():
            outputs += engine.step()
        assert outputs[-1].outputs == llm.generate("a", params)[0].outputs


@pytest.mark.full
def test_the_routes_give_the_memory_back_and_a_request_waits_for_the_waking(tiny_llama, tmp_path):
    env = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": os.getcwd()}
    flags = ["--enable-sleep-mode", "--logits-processors", "tests.support.processors:Counting"]
    body = {"prompt": "a", "max_tokens": 3, "return_token_ids": True, "vllm_xargs": {"start": 270}}
    with serve(tmp_path, tiny_llama, *flags, env=env) as server, ThreadPoolExecutor() as pool:
        assert server.json("/reset_prefix_cache", {}) == {"success": True}
        assert server.json("/sleep?level=x", {})["error"]["param"] == "level"
        assert server.json("/sleep?level=2", {}) == {"status": "sleeping", "level": 2}
        assert psutil.Process(server.process.pid).children() == []
        assert (server.json("/is_sleeping"), server.request("/health").status) == ({"is_sleeping": True}, 200)
        assert server.metric("vllm:engine_sleep_state", sleep_state="discard_all") == 1
        reply = pool.submit(server.json, "/v1/completions", body)
        wait_until(lambda: server.metric("vllm:num_requests_waiting"))
        assert server.json("/wake_up", {}) == {"status": "awake", "tags": None}
        assert reply.result()["choices"][0]["token_ids"] == [270, 271, 272]
        assert server.metric("firstlight:engine_restarts") == 0
        refused = server.request("/v1/completions", body | {"vllm_xargs": {"start": "x"}})
        assert (refused.status, json.loads(refused.body)["error"]["message"]) == (400, "`start` must be an integer")
