import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.config.memory_plan import peak_blocks
from firstlight.scheduler.pacing import GPU_PACE
from tests.scheduler.simulation import Simulation

PLAIN = [(size, windows, False) for size in (16, 256) for windows in [(None,), (40,), (None, 19)]]
HYBRID = [(16, (None,), True), (16, (), True), (16, (None, 19), True), (64, (None,), True)]


@pytest.mark.parametrize(
    ("block_size", "windows", "hybrid", "steps"),
    [(*shape, "single") for shape in PLAIN + HYBRID]
    + [
        pytest.param(*shape, "overlapping", marks=() if shape[:2] == (16, (None, 19)) else pytest.mark.full)
        for shape in PLAIN + HYBRID
    ]
    + [(16, (None, 19), True, "bursts")]
    + [pytest.param(*shape, "bursts", marks=pytest.mark.full) for shape in (PLAIN[0], PLAIN[1], HYBRID[0], HYBRID[1])],
)
def test_every_block_and_slot_is_accounted_for_after_every_step(block_size, windows, hybrid, steps):
    totals, overlap, bursts = Counter(), steps == "overlapping", steps == "bursts"

    @settings(max_examples=40)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        longest, step = 4 * block_size + 40, rng.choice([7, 64, 3 * block_size])
        blocks = [peak_blocks(longest, window, block_size, step) + rng.choice([0, 1, 5]) for window in windows]
        limits = {"idle": rng.choice([0, 3, 99]), "seqs": rng.choice([1, 3, 7]), "caching": rng.random() < 0.8}
        limits["saved"] = rng.choice([0, 1, 2, 5, 50]) if hybrid else None
        limits["ahead"] = rng.choice([1, 4, 23]) if bursts else 0
        simulation = Simulation(
            block_size=block_size, blocks=blocks, windows=windows, step=step, overlap=overlap, **limits
        )
        stems, aborted = [[rng.randrange(2) for _ in range(longest)] for _ in range(2)], set()
        for _ in range(60):
            if rng.random() < 0.25:
                length = max(1, rng.randrange(5) * block_size - rng.choice([0, 0, 1, 5, 15]))
                prompt = rng.choice(stems)[:length]
                prompt[rng.randrange(length)] ^= rng.random() < 0.3
                boundaries = ()
                if hybrid and simulation.jobs and rng.random() < 0.5:  # an earlier one again, or going on from it
                    earlier = rng.choice(list(simulation.jobs))
                    output = rng.choice([[], simulation.outputs[earlier]])
                    prompt = [*simulation.jobs[earlier].prompt, *output, *prompt[: rng.choice([0, 3, 20])]]
                    prompt = prompt[: longest - 40]
                if hybrid and rng.random() < 0.5:
                    ends = {9, 16, rng.randint(1, len(prompt)), len(prompt) - rng.randrange(3)}
                    boundaries = tuple(sorted(end for end in ends if 0 < end <= len(prompt)))
                job_id = simulation.add(
                    prompt,
                    boundaries=boundaries,
                    max_tokens=rng.randint(1, 40),
                    stops_after=rng.choice([None, rng.randint(1, 20)]),
                    priority=rng.randrange(3),
                    cache_salt=rng.choice([None, None, "salt"]),
                    prompt_logprobs=rng.choice([None, None, 0]),
                )
                if rng.random() < 0.1:
                    simulation.poisoned.add(job_id)
            if simulation.jobs and rng.random() < 0.08:
                aborted.add(victim := rng.choice(list(simulation.jobs)))
                simulation.abort(victim)
            if simulation.scheduler.has_work:
                totals["copies"] += len(simulation.step().copies)
        simulation.drain()

        assert simulation.cache.usage == 0
        for job_id in simulation.jobs.keys() - aborted - simulation.poisoned:
            each = simulation.jobs[job_id]
            assert len(simulation.outputs[job_id]) == simulation.lengths[job_id]
            assert simulation.finished.count(job_id) == 1
            assert simulation.scored[job_id] == (0 if each.sampling.prompt_logprobs is None else len(each.prompt) - 1)
        totals.update(preemptions=simulation.scheduler.num_preemptions, aborts=len(aborted))
        totals.update(simulation.events, state_copies=simulation.num_state_copies)

    check()
    assert min(totals["aborts"], totals["copies"]) > 0
    assert (totals["preemptions"] > 0, totals["state_copies"] > 0) == (bool(windows), hybrid)
    assert [totals[f"{event} in flight"] > 0 for event in ("aborted", "stopped", "failed")] == [overlap] * 3
    assert (totals["preempted in flight"] > 0) == (overlap and bool(windows))
    events = [totals[f"{event} in a burst"] > 0 for event in ("stopped", "failed", "rolled back")]
    assert events == [bursts, bursts, bursts and hybrid]


def test_a_burst_holds_up_no_prompt_and_no_first_token():
    simulation = Simulation(step=16, ahead=5)
    simulation.add([1], max_tokens=100)
    assert [simulation.step().is_burst for _ in range(2)] == [False, True]
    simulation.add([0] * 40, max_tokens=100)
    assert [simulation.step().is_burst for _ in range(4)] == [False, False, False, True]


@pytest.mark.parametrize("saved", [None, 8])
def test_overlap_costs_no_step_and_no_seat_and_one_token_after_a_stop(saved):
    def serve(overlap, **settings):
        simulation = Simulation(seqs=2, saved=saved, overlap=overlap)
        for i in range(5):
            simulation.add([i] * (20 + 30 * i), max_tokens=10 + i, **settings)
        simulation.drain()
        return simulation.computed, simulation.num_steps

    assert serve(True) == serve(False)
    assert serve(True, stops_after=4)[0] == serve(False, stops_after=4)[0] + 5


@pytest.mark.parametrize("windows", [(None,), (None, 100)])
def test_a_prefix_shared_by_simultaneous_requests_is_computed_once(windows):
    simulation = Simulation(blocks=[1000] * len(windows), windows=windows)
    for user in range(8):
        simulation.add([*range(768), *[user] * 32])
    simulation.drain()
    assert simulation.computed == 768 + 8 * 32


def test_those_waiting_for_a_shared_prefix_are_not_looked_up_at_every_step(monkeypatch):
    simulation, lookups = Simulation(), []
    find_cached = simulation.cache.find_cached
    monkeypatch.setattr(simulation.cache, "find_cached", lambda each: lookups.append(each) or find_cached(each))
    for user in range(10):
        simulation.add([*range(4000), user])
    simulation.drain()
    assert len(lookups) < 4 * 10


def test_a_prompt_that_is_wholly_cached_computes_one_token():
    simulation = Simulation(block_size=256)
    for _ in range(3):
        simulation.add(range(512))
    simulation.drain()
    assert simulation.computed == 512 + 2


def test_salts_share_nothing():
    simulation = Simulation()
    for salt in (None, "a", "b", "a"):
        simulation.add(range(65), cache_salt=salt)
    simulation.drain()
    assert simulation.computed == 3 * 65 + 1


def test_the_blocks_of_a_failed_request_are_not_reused():
    simulation = Simulation()
    simulation.poisoned.add(simulation.add(range(200)))
    simulation.add(range(200))
    simulation.drain()
    simulation.poisoned.add(simulation.add(range(1, 201)))
    simulation.drain()
    before = simulation.computed
    simulation.add(range(1, 201))
    simulation.drain()
    assert simulation.computed - before == 200


def test_lower_priorities_run_first_and_higher_ones_are_preempted_first():
    simulation = Simulation(seqs=1)
    ids = [simulation.add([i], priority=priority, max_tokens=3) for i, priority in enumerate([5, -1, 5, 0])]
    simulation.drain()
    assert simulation.finished == [ids[1], ids[3], ids[0], ids[2]]

    simulation = Simulation(blocks=[3])
    early = simulation.add([1] * 10, priority=1, max_tokens=30)
    simulation.step()
    urgent = simulation.add([2] * 10, max_tokens=30)
    simulation.drain()
    assert (simulation.finished, simulation.scheduler.num_preemptions) == ([urgent, early], 1)


def test_a_short_request_is_answered_during_a_long_prefill():
    simulation = Simulation()
    for book, length in enumerate([8000, 3000, 3000]):
        simulation.add([book] * length)
        simulation.step()
    question = simulation.add([7] * 40, max_tokens=5)
    for _ in range(6):
        assert sum(len(advance.token_ids) for advance in simulation.step().advances) == 64
    assert simulation.finished == [question]


@pytest.mark.parametrize(("tokens_per_s", "expected"), [(400, 200), (3, 17)])
def test_steps_take_half_a_second_while_others_decode(tokens_per_s, expected):
    simulation = Simulation(step=2048)
    simulation.tokens_per_s = tokens_per_s
    simulation.add([1] * 30, max_tokens=100)
    simulation.step()
    simulation.add([2] * 5000)
    sizes = [sum(len(advance.token_ids) for advance in simulation.step().advances) for _ in range(5)]
    assert sizes == pytest.approx([expected] * 5, abs=2)


def test_a_gpus_pace_starts_large_and_is_not_misled_by_short_prompts():
    simulation = Simulation(step=8192, pace=GPU_PACE)
    simulation.tokens_per_s = 8000
    simulation.add([1] * 600, max_tokens=100)
    assert len(simulation.step().advances[0].token_ids) == 512
    simulation.step()
    simulation.tokens_per_s = 500  # what launching a step costs, spread over a few tokens
    simulation.add([2] * 20)
    simulation.step()
    simulation.add([3] * 5000)
    assert sum(len(advance.token_ids) for advance in simulation.step().advances) == pytest.approx(2000, abs=2)


def test_idle_blocks_stay_within_their_budget_and_the_oldest_go_first():
    simulation = Simulation(idle=10)
    for i in range(100):
        simulation.add([i] * 33)
        simulation.drain()
    assert simulation.cache.pools[0].num_touched <= 10 + 3
    before = simulation.computed
    simulation.add([98] * 33)
    simulation.add([0] * 33)
    simulation.drain()
    assert simulation.computed - before == 1 + 33


def test_a_windowed_sequence_holds_only_its_window():
    simulation = Simulation(windows=[40], idle=0)
    simulation.add(range(3000), max_tokens=100)
    simulation.drain()
    assert simulation.cache.pools[0].num_touched <= peak_blocks(3100, 40, 16, 64) == 8
