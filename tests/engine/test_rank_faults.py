"""Real ranks, real sockets, real signals. test_ranks.py covers the front's corners."""

import ipaddress
import os
import time

import psutil
import pytest

from firstlight import LLM, SamplingParams
from firstlight.config.host import find_cores
from firstlight.exceptions import EngineError
from firstlight.kernels.ladder import usable_rungs
from tests.support import faults
from tests.support.checkpoints import SMOL_135M
from tests.support.engine import job, new_core, run
from tests.support.ranks import client_of, rank_processes
from tests.support.server import is_gone, serve, wait_until

RUNGS = usable_rungs()
PROMPTS = [{"prompt_token_ids": ids} for ids in ([5, 6, 7], list(range(8, 16)), [10])]
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=0, prompt_logprobs=0)
RANDOM = SamplingParams(n=2, seed=3, max_tokens=40, ignore_eos=True, logprobs=2, frequency_penalty=0.4)
STALL_S = 6
full = pytest.mark.full


def start(model, folder, *fault, **options):
    faults.inject(folder, *fault)
    return LLM(model, dtype="float32", **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder := tmp_path_factory.mktemp("faults"))
        yield folder


@pytest.fixture(scope="module")
def pair(tiny_llama, folder):
    with start(tiny_llama, folder, faults.on_cue, str(folder), 20, tensor_parallel_size=2) as llm:
        yield llm


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def assert_matches_one_rank(llm, model):
    """float32 sums in another order differ by about 1e-6, and by ten times that after thirty layers."""
    jobs = [job(each["prompt_token_ids"], index, max_tokens=20, logprobs=0) for index, each in enumerate(PROMPTS)]
    expected = run(new_core(model, num_token_ids=llm._frontend.config.vocabulary.size, max_model_len=256), *jobs)
    for index, output in enumerate(llm.generate(PROMPTS, GREEDY)):
        (found,) = output.outputs
        assert found.token_ids == expected[index].token_ids
        logprobs = [scores[token].logprob for token, scores in zip(found.token_ids, found.logprobs, strict=True)]
        assert logprobs == pytest.approx([scores[0].logprob for scores in expected[index].scores], abs=2e-4)


def assert_resumes_bit_for_bit(llm, folder, rank, how):
    expected, before = [output.outputs for output in llm.generate(PROMPTS, RANDOM)], rank_processes(llm)
    (folder / str(rank)).write_text(how)
    assert [output.outputs for output in llm.generate(PROMPTS, RANDOM)] == expected
    assert (all(map(is_gone, before)), client_of(llm).rung) == (True, RUNGS[0])


def test_two_ranks_match_one(pair, tiny_llama):
    assert_matches_one_rank(pair, tiny_llama)


def test_ranks_listen_only_on_loopback(pair):
    for process in rank_processes(pair):
        addresses = [each.laddr.ip for each in process.net_connections()]
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_every_thread_of_a_rank_stays_on_its_seat(pair):
    seats = pair._frontend.config.seats
    assert all(seat.cpus for seat in seats) == (sum(map(len, find_cores())) > 1)
    for process, seat in zip(rank_processes(pair), seats, strict=True):
        expected = frozenset(seat.cpus or os.sched_getaffinity(0))
        assert {frozenset(os.sched_getaffinity(thread.id)) for thread in process.threads()} == {expected}


def test_idle_ranks_sleep(pair):
    pair.generate(PROMPTS, GREEDY)
    for process in rank_processes(pair):
        threads = [psutil.Process(thread.id) for thread in process.threads()]
        assert wait_until(lambda threads=threads: all(thread.status() == "sleeping" for thread in threads))


@pytest.mark.parametrize(
    ("rank", "how", "told"),
    [
        (1, "SIGKILL", "rank 1 was killed by SIGKILL"),
        pytest.param(0, "segfault", "rank 0 was ended by SIGSEGV", marks=full),
    ],
)
@pytest.mark.full
def test_a_dead_rank_is_named_and_streams_resume(pair, folder, caplog, rank, how, told):
    assert_resumes_bit_for_bit(pair, folder, rank, how)
    (line,) = caplog.messages
    assert line.startswith(f"the engine died ({told}")


@full
def test_a_stuck_rank_is_named_and_not_those_that_wait_for_it(tiny_llama, own_folder, caplog):
    sizes = {"pipeline_parallel_size": 3, "stall_timeout": 3 * STALL_S}
    with start(tiny_llama, own_folder, faults.on_cue, str(own_folder), 20, **sizes) as llm:
        time.sleep(STALL_S + 1)  # followers that wait for work are not stuck
        assert_matches_one_rank(llm, tiny_llama)
        for rank, how in enumerate(("SIGSTOP", "hang-with-gil", "hang")):
            assert_resumes_bit_for_bit(llm, own_folder, rank, how)
    assert [line.partition(f" for {STALL_S} s")[0] for line in caplog.messages if "died" in line] == [
        "the engine died (something stopped rank 0",
        "the engine died (rank 1 made no progress",
        "the engine died (rank 2 made no progress",
    ]


@full
def test_stages_of_shards_match_one_rank_with_steps_overlapped(tiny_llama):
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with LLM(tiny_llama, dtype="float32", async_scheduling=True, **sizes) as llm:
        assert_matches_one_rank(llm, tiny_llama)


@full
def test_the_real_model_on_three_ranks_matches_one_and_is_the_same_in_a_crowd():
    with LLM(SMOL_135M, dtype="float32", max_model_len=256, tensor_parallel_size=3, enable_prefix_caching=False) as llm:
        assert_matches_one_rank(llm, SMOL_135M)
        long = {"prompt_token_ids": list(range(1000, 1100))}  # its rows are added up in pieces
        assert llm.generate([long, PROMPTS[0]], GREEDY)[1].outputs == llm.generate(PROMPTS[0], GREEDY)[0].outputs


@full
@pytest.mark.parametrize(
    ("fault", "line"),
    [
        (("wrong_numbers", RUNGS[0]), "failed their self-test and are struck out: on rank 1, "),
        (
            ("in_self_test", {RUNGS[0]: "SIGILL"}),
            "failed their self-test and are struck out: rank 1 was ended by SIGILL",
        ),
        (
            ("in_kernel", "segfault", RUNGS[0]),
            "failed on a request that the next rung can run and are struck out: rank 1",
        ),
    ],
)
def test_a_rung_that_fails_on_one_rank_is_struck_out_on_all(tiny_llama, own_folder, caplog, fault, line):
    with start(tiny_llama, own_folder, faults.on_rank, 1, *fault, tensor_parallel_size=2) as llm:
        assert_matches_one_rank(llm, tiny_llama)
        assert [rank.signs.rung for rank in client_of(llm)._ranks.members] == [RUNGS[1]] * 2
    (told,) = [each for each in caplog.messages if "struck out" in each]
    assert told.startswith(f"the {RUNGS[0]} kernels {line}")


@full
def test_a_follower_that_cannot_load_ends_the_start_and_leaves_no_process(tiny_llama, own_folder):
    before = psutil.Process().children()
    with pytest.raises(EngineError, match="while loading\nnote: rank 1 raised RuntimeError: injected"):
        start(tiny_llama, own_folder, faults.on_rank, 1, "while_loading", "raise", tensor_parallel_size=2)
    assert psutil.Process().children() == before


@full
def test_no_rank_outlives_a_server_that_is_killed_not_even_a_stopped_one(tiny_llama, tmp_path):
    with serve(tmp_path, tiny_llama, "-tp", 2) as server:
        first, second = psutil.Process(server.process.pid).children(recursive=True)
        second.suspend()
        server.process.kill()
        assert wait_until(lambda: is_gone(first) and is_gone(second))
