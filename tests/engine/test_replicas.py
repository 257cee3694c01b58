"""Replicas over simulated engines, and last over real ones."""

import logging
import sys
import threading
from collections import defaultdict
from queue import SimpleQueue

import pytest

from firstlight import LLM, SamplingParams
from firstlight.config.host import Memory
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Gpu, Seat, Split
from firstlight.engine import client, replicas
from firstlight.engine.launcher import LocalLauncher
from firstlight.engine.sites import ThisMachine, describe_seats, open_site
from firstlight.exceptions import InstallationError, ResourceError
from firstlight.plan import Update
from tests.engine.test_supervisor import CONFIG, ELSEWHERE, POISON, Simulated, expected
from tests.support.checkpoints import SMOL_135M
from tests.support.engine import job
from tests.support.ranks import client_of, rank_processes
from tests.support.server import is_gone, serve, wait_until


class Machine(LocalLauncher):
    """One replica's. It can be taken away, and it can hold up a step or a start."""

    def __init__(self):
        super().__init__()
        self.is_there, self.may_start, self.may_step = True, threading.Event(), threading.Event()
        self.may_start.set()
        self.may_step.set()
        self.dies_if = lambda jobs: False
        self.seen = set()

    def prepare(self, config):
        assert self.may_start.wait(60)
        if not self.is_there:
            raise ResourceError("its machine is gone", hint="bring it back")
        return super().prepare(config)

    def fate(self, rung, jobs):
        assert self.may_step.wait(60)
        self.seen |= {each.id for each in jobs}
        if any(POISON in each.prompt for each in jobs):
            return "crash", ELSEWHERE
        return ("outside", "") if self.dies_if(jobs) else None

    def vanish_after(self, num_tokens):
        self.is_there, self.dies_if = False, lambda jobs: len(jobs[0].output) == num_tokens


class Bench(ThisMachine):
    def __init__(self):
        self.machines = [Machine(), Machine()]
        self.engine = replicas.Replicas(self, 2)
        self.results, self._finished = defaultdict(list), SimpleQueue()

    def launcher(self, replica):
        return self.machines[replica]

    def claim_seats(self, sources):
        return [CONFIG.seat] * 2

    def start(self):
        self.engine.claim_seats([])
        self.engine.start(CONFIG)
        return self

    def submit(self, *prompts, n=1):
        """Returns the jobs' ids, and the requests' replicas."""
        requests = [[job(prompt, self.engine.new_id(), max_tokens=6) for _ in range(n)] for prompt in prompts]
        chosen = self.engine.submit([(each, self._listen) for each in request] for request in requests)
        return [each.id for request in requests for each in request], chosen

    def collect(self, job_ids):
        assert {self._finished.get(timeout=60) for _ in job_ids} == set(job_ids)
        return [self.results[job_id] for job_id in job_ids]

    def run(self, *prompts):
        job_ids, chosen = self.submit(*prompts)
        return self.collect(job_ids), chosen

    def _listen(self, update):
        self.results[update.job_id] = update.error or self.results[update.job_id] + update.token_ids
        if update.finish_reason:
            self._finished.put(update.job_id)


@pytest.fixture
def bench(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "firstlight")
    monkeypatch.delenv("FIRSTLIGHT_KERNELS", raising=False)
    monkeypatch.setattr(client, "Ranks", lambda machine: Simulated(machine.fate))
    bench = Bench()
    yield bench
    bench.engine.close()


def test_requests_are_spread_with_their_choices_together(bench):
    job_ids, chosen = bench.start().submit([1], [2], n=3)
    assert (bench.collect(job_ids), chosen) == ([expected([1])] * 3 + [expected([2])] * 3, [0, 1])
    assert [machine.seen for machine in bench.machines] == [set(job_ids[:3]), set(job_ids[3:])]


def test_a_prompt_returns_to_its_cache_until_that_replica_restarts(bench):
    first, prompt = bench.start().machines[0], [1] * 100
    assert [bench.run(prompt)[1] for _ in range(2)] == [[0], [0]]
    first.dies_if = lambda jobs: not bench.engine.num_restarts
    assert [bench.run(prompt)[1] for _ in range(2)] == [[0], [1]]


def test_while_one_restarts_the_other_goes_on_and_takes_what_is_new(bench, caplog):
    first = bench.start().machines[0]
    first.may_start.clear()
    first.dies_if = lambda jobs: len(jobs[0].output) == 2 and not bench.engine.num_restarts
    (held_up, other), _ = bench.submit([1], [2])
    assert bench.collect([other]) == [expected([2])]
    wait_until(lambda: bench.engine.num_restarts)
    assert bench.run([3], [4], [5]) == ([expected([3]), expected([4]), expected([5])], [1, 1, 1])
    first.may_start.set()
    assert bench.collect([held_up]) == [expected([1])]
    assert [each.num_restarts for each in bench.engine.clients] == [1, 0]
    assert "replica 0: the engine died" in caplog.text


def test_one_that_gives_up_hands_its_jobs_on_and_returns_with_its_machine(bench, caplog, monkeypatch):
    monkeypatch.setattr(replicas, "_FIRST_RETRY_S", 0.01)
    first = bench.start().machines[0]
    first.vanish_after(3)
    assert bench.run([1], [2]) == ([expected([1]), expected([2])], [0, 1])
    assert (bench.run([3], [4])[1], bench.engine.failure) == ([1, 1], None)
    assert "replica 0: its machine is gone\nhint: bring it back\nthe other replicas (1) take its 1 seq" in caplog.text
    wait_until(lambda: "trying again" in caplog.text)
    first.is_there, first.dies_if = True, lambda jobs: False
    wait_until(lambda: "replica 0 serves again" in caplog.text)
    assert bench.run([5]) == ([expected([5])], [0])


def test_the_engine_fails_with_its_last_replica(bench):
    for machine, num_tokens in zip(bench.start().machines, (1, 3), strict=True):
        machine.vanish_after(num_tokens)
    assert bench.run([1])[0] == ["replica 1: its machine is gone\nhint: bring it back"]
    assert isinstance(bench.engine.failure, ResourceError)
    with pytest.raises(ResourceError, match="its machine is gone"):
        bench.submit([2])


def test_all_must_start(bench):
    bench.machines[1].is_there = False
    with pytest.raises(ResourceError, match="replica 1: its machine is gone"):
        bench.start()
    assert all(each.failure for each in bench.engine.clients)


def test_a_replica_that_gets_no_thread_fails_the_start(bench, monkeypatch):
    start, second = threading.Thread.start, bench.engine.clients[1]

    def refuse(thread):
        if thread._target == second._supervise:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(ResourceError, match="replica 1: cannot start the engine process: can't start new thread"):
        bench.start()
    assert all(each.failure for each in bench.engine.clients)


def test_a_request_that_killed_one_replica_is_not_let_into_another(bench):
    bench.start()
    ([first], homes), ([second], other_homes) = bench.run([POISON]), bench.run([POISON])
    assert ("kills the engine" in first, second, homes + other_homes) == (True, first, [0, 1])
    assert bench.machines[1].seen == set()


def test_a_job_that_is_aborted_between_two_replicas_runs_in_neither(bench, monkeypatch):
    heir, arrived = bench.start().engine.clients[1], threading.Event()
    adopt, abort = heir.adopt, heir.abort
    monkeypatch.setattr(heir, "adopt", lambda jobs: (bench.engine.abort([jobs[0].job.id]), adopt(jobs)))
    monkeypatch.setattr(heir, "abort", lambda job_ids: (arrived.set() if heir.num_held else None, abort(job_ids)))
    bench.machines[1].may_step.clear()
    bench.machines[0].vanish_after(2)
    (job_id,), _ = bench.submit([1])
    wait_until(lambda: arrived.is_set() and not heir.num_held)
    bench.machines[1].may_step.set()
    assert bench.results[job_id] == expected([1], 2)


def test_times_from_another_machine_are_put_on_our_clock(bench, monkeypatch):
    monkeypatch.setattr(bench, "clock_lag_s", lambda replica: 1000)
    adopted, heard = [], []
    monkeypatch.setattr(bench.start().engine.clients[0], "adopt", adopted.extend)
    bench.engine.submit([[(job([1], 7), heard.append)]])
    adopted[0].listener(Update(7, [1], started_at=5))
    assert heard[0].started_at == 1005


def test_the_ready_line_says_devices_and_ranks():
    memory = Memory(1, 1)
    cards = [Seat(memory, 1, gpu=Gpu(index, "H100"), node=node) for node in "ab" for index in range(4)]
    assert describe_seats([Seat(memory, 2)], Split()) == "2 threads"
    assert describe_seats([Seat(memory, 4)] * 3, Split(shards=3)) == "12 threads, as 3 shards"
    assert describe_seats(cards, Split(2, 2)) == "8 x H100 of 2 nodes, as 2 replicas of 2 stages of 2 shards"


def test_without_ray_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InstallationError, match=r"pip install 'ray>="):
        open_site(EngineOptions(model="m", distributed_executor_backend="ray"))


@pytest.mark.full
def test_two_real_replicas_answer_alike_and_count_apart(tiny_llama, tmp_path):
    with serve(tmp_path, tiny_llama, "-dp", 2) as server:

        def ask(prompt, **fields):
            body = {"prompt": prompt, "max_tokens": 8, "seed": 1, "logprobs": 1, "ignore_eos": True} | fields
            return server.json("/v1/completions", body)["choices"]

        def counts(name):
            return [server.metric(f"vllm:{name}", engine=engine) for engine in "01"]

        prompt = list(range(10, 80))
        assert ask(prompt, cache_salt="a") == ask(prompt, cache_salt="b")
        assert counts("request_success_total") == [1, 1]
        ask([*prompt, 3], cache_salt="b", n=2)
        assert (counts("generation_tokens_total"), counts("prefix_cache_hits_total")) == ([8, 24], [0, 128])
        assert (server.metric("firstlight:replicas_ready"), counts("num_requests_waiting")) == (2, [0, 0])
        assert server.wait_for_log(r"ready in .* threads, as 2 replicas \(")


@pytest.mark.full
def test_replicas_give_one_engines_bits_even_when_one_is_killed(smol):
    prompts = [{"prompt_token_ids": [token] * 40} for token in range(10, 16)]
    params = SamplingParams(seed=5, max_tokens=8, logprobs=2, ignore_eos=True)

    def answers(llm):
        return [each.outputs for each in llm.generate(prompts, params, use_tqdm=False)]

    wanted = answers(smol)
    with LLM(SMOL_135M, max_model_len=2048, data_parallel_size=2) as llm:
        assert answers(llm) == wanted
        (victim,), (other,) = rank_processes(llm, 0), rank_processes(llm, 1)
        victim.suspend()  # so that it dies with its share unanswered
        threading.Thread(target=lambda: wait_until(lambda: client_of(llm).num_held) and victim.kill()).start()
        assert answers(llm) == wanted
        assert (rank_processes(llm, 1), [client_of(llm, index).num_restarts for index in (0, 1)]) == ([other], [1, 0])
        everyone = [other, *rank_processes(llm, 0)]
    assert all(map(is_gone, everyone))
