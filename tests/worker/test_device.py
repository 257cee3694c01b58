"""The engine on the pretend GPU, whose rung launches the C++ kernels, against the same engine on the CPU."""

import math
from contextlib import suppress
from functools import partial

import pytest
import torch

from firstlight import progress
from firstlight.engine.core import Core
from firstlight.engine.loop import _rehearse_prompt
from firstlight.exceptions import InstallationError, ResourceError
from firstlight.kernels.cuda.operators import OperatorKernels
from firstlight.kernels.memory import reserve_on
from firstlight.kernels.reference import TorchKernels
from firstlight.parallel.errors import PeerLostError
from firstlight.worker.decode_graphs import sizes_for
from firstlight.worker.follower import Follower
from tests.support import pretend_gpu
from tests.support.engine import engine_config, grammar_config, job, new_core, run, varied_jobs
from tests.support.launched import LaunchedKernels
from tests.support.pretend_gpu import DEVICE, PretendGpu
from tests.support.published import make
from tests.support.shards import PeerFailed, native, on_every_rank

SMALL = {"max_model_len": 128, "num_gpu_blocks_override": 40, "max_num_seqs": 2}
JOBS = [job(range(3, 20 + i), i, seed=i, max_tokens=4 + i, temperature=1.0, logprobs=1) for i in range(2)]


@pytest.fixture
def gpu():
    with PretendGpu() as gpu:
        yield gpu


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make("qwen3.5-text").write(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return run(new_core(tiny_llama), *JOBS)


def assert_same(results, expected):
    """The logits are the same bits. A logprob also has a float32 sum over the vocabulary, in another order."""
    for result, oracle in zip(results, expected, strict=True):
        assert (result.token_ids, result.error) == (oracle.token_ids, oracle.error)
        ours, theirs = (
            [score for row in each.prompt_scores + each.scores for score in row] for each in (result, oracle)
        )
        assert [(each.token_id, each.rank) for each in ours] == [(each.token_id, each.rank) for each in theirs]
        assert [each.logprob for each in ours] == pytest.approx([each.logprob for each in theirs], abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seqs": 8},
        pytest.param({"max_num_seqs": 6, "num_gpu_blocks_override": 12}, marks=pytest.mark.full),
        pytest.param({"max_num_seqs": 8, "async_scheduling": False, "num_scheduler_steps": 1}, marks=pytest.mark.full),
        pytest.param({"max_num_seqs": 8, "logprobs_mode": "processed_logprobs"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_every_kind_of_request_gets_a_cpus_answer_for_one_wait_a_step(hybrid, options):
    config, jobs, steps = grammar_config(hybrid, **SMALL | options), varied_jobs(14), []
    expected = run(Core(config, native()), *jobs)
    with PretendGpu() as gpu:
        core = Core(config, LaunchedKernels(gpu))
        gpu.waits.clear()
        step, core.step = core.step, lambda: step(steps.append)
        assert_same(run(core, *jobs), expected)
        assert_same(again := run(core, jobs[1]), expected[1:2])
    assert again[0].num_cached_tokens == 61 or core.stats().num_preemptions  # copies of a state and of its block
    assert set(gpu.waits) == {"event"}
    assert 13 < gpu.num_replays < len(gpu.waits) <= len(steps)


@pytest.mark.full
@pytest.mark.parametrize("rung", [TorchKernels, OperatorKernels])
def test_the_rungs_of_pytorch_serve_a_hybrid_as_they_do_on_a_cpu(hybrid, rung):
    jobs = [*JOBS, job([7], 2, max_tokens=4)]
    expected = run(new_core(hybrid, rung(), **SMALL), *jobs)
    with PretendGpu() as gpu:
        results = run(new_core(hybrid, rung(DEVICE), **SMALL | {"max_num_seqs": 4}), *jobs)
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    assert (gpu.num_replays > 0) == (rung().needs_host(engine_config(hybrid)) is None)


def test_a_step_is_launched_before_the_last_is_waited_for(tiny_llama, gpu):
    kernels = LaunchedKernels(gpu)
    core = new_core(tiny_llama, kernels, **SMALL)
    kernels.seen = gpu.waits = events = []
    run(core, job([5, 6, 7], max_tokens=3))
    assert events == [*[(3, 16)] * 3, *[(1, 16)] * 3, "event", *[(1, 16)] * 3, "event", "event"]


def test_a_prompt_is_rehearsed_outside_the_graphs_and_leaves_no_trace(tiny_llama, gpu, expected):
    config, kernels = engine_config(tiny_llama, **SMALL), LaunchedKernels(gpu)
    core = Core(config, kernels)
    kernels.seen.clear()
    _rehearse_prompt(core, config)
    assert ({rows for rows, _ in kernels.seen}, core.has_work, core.stats().kv_usage) == ({127}, False, 0)
    assert_same(run(core, *JOBS), expected)


def test_a_decode_step_is_padded_to_the_next_graph_and_padding_touches_only_the_spares(hybrid, gpu):
    jobs = [job([3 + i], i, max_tokens=3, logprobs=1) for i in range(3)]
    kernels, ticks = LaunchedKernels(gpu), progress.count()
    limits = {"max_num_seqs": 4, "max_model_len": 16, "num_gpu_blocks_override": 3, "enable_prefix_caching": False}
    core = new_core(hybrid, kernels, **limits)
    assert ([rows for rows, _ in kernels.seen], progress.count() > ticks) == ([4, 4, 2, 2, 1, 1], True)
    pools = core._worker._runner._pools
    for pool in (*pools._blocks, pools._states):
        assert (pool[:-1].any().item(), pool[-1].any().item()) == (False, True)
        pool.fill_(math.nan)
    kernels.seen.clear()
    assert_same(run(core, *jobs), run(new_core(hybrid), *jobs))
    assert (kernels.seen, gpu.num_replays) == ([(4, 16)] * 3, 3)


def test_the_largest_graph_is_the_largest_batch_and_padding_is_less_than_half_a_step():
    assert sizes_for(1) == [1]
    assert sizes_for(20) == [1, 2, 4, 8, 16, 20]
    assert all(any(rows <= size < 2 * rows for size in sizes_for(4096)) for rows in range(1, 513))


def test_enforce_eager_captures_nothing_and_says_nothing(tiny_llama, expected, gpu, caplog):
    assert_same(run(new_core(tiny_llama, LaunchedKernels(gpu), enforce_eager=True, **SMALL), *JOBS), expected)
    assert (gpu.num_replays, caplog.messages) == (0, [])


def test_a_rung_that_needs_the_host_says_so_once_and_gets_the_blocks_it_asks_for(tiny_llama, expected, gpu, caplog):
    kernels = LaunchedKernels(gpu, needs_host="attention", block_size=256)
    assert_same(run(new_core(tiny_llama, kernels, **SMALL), *JOBS), expected)
    assert (gpu.num_replays, {size for _, size in kernels.seen}) == (0, {256})
    assert caplog.messages == [
        "the launched kernels wait for the GPU in attention, so decoding runs without CUDA graphs, slower"
    ]


def waiting_for_one_row(gpu):
    """Kernels that claim to fit a graph, and do until the last is captured."""
    kernels = LaunchedKernels(gpu)
    embed = kernels.embed
    kernels.embed = lambda token_ids, matrix: (len(token_ids) == 1 and token_ids.item(), embed(token_ids, matrix))[1]
    return kernels


def fail_at_the_end_of_capture(monkeypatch, when=lambda: True):
    end = pretend_gpu.CUDAGraph.capture_end

    def failing(graph):
        end(graph)
        if when():
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture\nSearch for ...")

    monkeypatch.setattr(pretend_gpu.CUDAGraph, "capture_end", failing)


def test_a_failed_capture_falls_back_with_one_line_that_has_the_first_error(
    tiny_llama, expected, gpu, caplog, monkeypatch
):
    fail_at_the_end_of_capture(monkeypatch, when=iter([False, True]).__next__)
    assert_same(run(new_core(tiny_llama, waiting_for_one_row(gpu), **SMALL), *JOBS), expected)
    (line,) = caplog.messages
    assert line.startswith("a CUDA graph cannot be captured, so decoding runs without any, slower: ")
    assert (line.endswith("operation not permitted when stream is capturing"), gpu.num_replays) == (True, 0)


def test_strict_kernels_forbid_that_fallback(tiny_llama, gpu):
    with pytest.raises(InstallationError, match=r"(?s)cannot be captured.*not permitted.*--enforce-eager"):
        new_core(tiny_llama, waiting_for_one_row(gpu), strict_kernels=True, **SMALL)


@pytest.mark.parametrize("lost", ["context", "peer"])
def test_a_capture_after_which_the_process_cannot_go_on_ends_it(tiny_llama, gpu, monkeypatch, caplog, lost):
    def lose_context():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def fail(graph):
        monkeypatch.setattr(torch.privateuseone, "synchronize", lose_context if lost == "context" else lambda: None)
        raise RuntimeError("capture") if lost == "context" else PeerLostError("rank 1")

    monkeypatch.setattr(pretend_gpu.CUDAGraph, "capture_end", fail)
    with pytest.raises((RuntimeError, PeerLostError), match="illegal memory" if lost == "context" else "rank 1"):
        new_core(tiny_llama, LaunchedKernels(gpu), **SMALL)
    assert not caplog.messages


def test_a_pool_that_does_not_fit_the_device_says_what_to_lower(monkeypatch):
    def zeros(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. 1 GiB is free. Of the allocated memory 3 GiB is ...")

    monkeypatch.setattr(torch, "zeros", zeros)
    with pytest.raises(
        ResourceError, match=r"(?s)cache of 2.0 GiB.*1 GiB is free\.\n.*--gpu-memory-utilization"
    ) as raised:
        reserve_on(DEVICE, (2**30,), torch.float16)
    assert raised.value.kind == "cuda-oom"


def serve_on_ranks(config, jobs, new_kernels):
    """The leader's results, and each rank's pretend GPU and kernels."""

    def work(own, group):
        with PretendGpu() as gpu:
            for name in ("add_up", "gather", "pass_on", "take_over", "share"):  # launched, so that graphs hold them
                setattr(group, name, partial(gpu.run, getattr(group, name)))
            kernels, results = new_kernels(gpu, own.place.rank), None
            part = (Core if own.place.is_leader else Follower)(own, kernels, group)
            gpu.waits.clear()
            if own.place.is_leader:
                results = run(part, *jobs)
            with suppress(PeerFailed):
                while results is None:
                    part.follow()
            return results, gpu, kernels

    results, gpus, kernels = zip(*on_every_rank(config, work), strict=True)
    return results[config.place.split.leader], gpus, kernels


@pytest.mark.parametrize("overlap", [None, pytest.param(False, marks=pytest.mark.full)])
def test_followers_replay_and_wait_with_the_leader_and_take_the_largest_block_size(tiny_llama, overlap):
    config = engine_config(
        tiny_llama, tensor_parallel_size=2, pipeline_parallel_size=2, async_scheduling=overlap, **SMALL
    )
    jobs = [JOBS[0], job(range(3, 73), 1, max_tokens=3, logprobs=1, prompt_logprobs=1)]
    results, gpus, kernels = serve_on_ranks(
        config, jobs, lambda gpu, rank: LaunchedKernels(gpu, block_size=32 if rank == 1 else 16)
    )
    assert_same(results, run(new_core(tiny_llama), *jobs))
    assert [(gpu.num_replays, gpu.waits) for gpu in gpus] == [(3, ["event"] * 4)] * 4
    assert {size for each in kernels for _, size in each.seen} == {32}


@pytest.mark.parametrize("obstacle", ["host", "capture"])
def test_no_rank_uses_graphs_unless_all_can(tiny_llama, expected, monkeypatch, caplog, obstacle):
    def new_kernels(gpu, rank):
        gpu.is_faulty = rank == 0
        return LaunchedKernels(gpu, needs_host="experts" if gpu.is_faulty and obstacle == "host" else None)

    fail_at_the_end_of_capture(monkeypatch, when=lambda: pretend_gpu._current().is_faulty)
    results, gpus, _ = serve_on_ranks(engine_config(tiny_llama, pipeline_parallel_size=2, **SMALL), JOBS, new_kernels)
    assert_same(results, expected)
    assert ([gpu.num_replays for gpu in gpus], len(caplog.messages)) == ([0, 0], 1)


@pytest.mark.full
def test_a_stage_with_none_of_a_pools_layers_keeps_step(hybrid):
    config = engine_config(hybrid, pipeline_parallel_size=5, **SMALL)
    assert not config.for_rank(0).memory.pools[0].layers
    assert not config.for_rank(3).memory.states.layers
    jobs = [JOBS[0], job(JOBS[0].prompt, 1, max_tokens=3, logprobs=1)]
    results, gpus, _ = serve_on_ranks(config, jobs, lambda gpu, rank: LaunchedKernels(gpu))
    assert_same(results, run(new_core(hybrid), *jobs))
    assert (results[1].num_cached_tokens, all(gpu.num_replays for gpu in gpus)) == (16, True)
