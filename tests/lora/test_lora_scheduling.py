"""Every sequence computes with its own adapter in its slot, none waits for ever, and weights cross once."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from firstlight.engine.adapters import ReceivedAdapters, SentAdapters
from firstlight.plan import Adapter, Factors, Job
from tests.scheduler.simulation import Simulation
from tests.support.engine import job

ADAPTERS = [Adapter(bytes([i]), {"0.q_proj": Factors(1, 1.0, "float32", bytes([i]), b"")}) for i in range(4)]
A, B, *_ = ADAPTERS


@pytest.mark.parametrize(("saved", "overlap"), [(None, False), (3, True)])
def test_every_step_has_the_right_adapters_and_shares_no_cache_between_them(saved, overlap):
    """The simulation checks both, at each step."""
    totals = Counter()

    @settings(max_examples=15)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        limits = {"adapter_slots": rng.choice([1, 2, 3]), "seqs": rng.choice([2, 6]), "blocks": [rng.choice([5, 30])]}
        simulation = Simulation(saved=saved, overlap=overlap, **limits)
        for _ in range(40):
            if rng.random() < 0.4:
                traits = {"adapter": rng.choice([*ADAPTERS, None]), "priority": rng.choice([0, 0, 1])}
                simulation.add([1] * rng.choice([3, 30, 45]), max_tokens=rng.randrange(1, 9), **traits)
            if simulation.jobs and rng.random() < 0.1:
                simulation.abort(rng.choice(list(simulation.jobs)))
            if simulation.scheduler.has_work:
                simulation.step()
        simulation.drain()
        slots = simulation.scheduler.adapter_slots
        assert (slots.running, slots.waiting) == ((), ())
        totals.update(loads=simulation.events["adapter loads"], preemptions=simulation.scheduler.num_preemptions)

    check()
    assert min(totals["loads"], totals["preemptions"]) > 0


def test_a_busy_adapter_cannot_keep_the_slot_from_another():
    simulation = Simulation(adapter_slots=1)
    simulation.add([1], adapter=A, max_tokens=5)
    simulation.step()
    waiting, plain = simulation.add([1], adapter=B), simulation.add([1])
    simulation.step()
    slots = simulation.scheduler.adapter_slots
    assert (simulation.finished, slots.running, slots.waiting) == ([plain], (A.key,), (B.key,))
    for _ in range(5):
        simulation.add([1], adapter=A, max_tokens=5)
        simulation.step()
    assert waiting in simulation.finished


def test_a_queue_of_alternating_adapters_runs_in_full_batches():
    simulation = Simulation(adapter_slots=1)
    for index in range(12):
        simulation.add([index], adapter=ADAPTERS[index % 2], max_tokens=4)
    simulation.drain()
    assert (simulation.num_steps, simulation.events["adapter loads"]) == (8, 2)


@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_an_engine_is_sent_only_the_adapters_that_it_lacks(seed):
    rng = random.Random(seed)
    num_kept = rng.randrange(1, 4)
    sent, received, unfinished, has = SentAdapters(num_kept), ReceivedAdapters(), [], set()
    for _ in range(12):
        jobs = [job([1], adapter=rng.choice([*ADAPTERS, None])) for _ in range(rng.randrange(1, 4))]
        unfinished = [each for each in unfinished if rng.random() < 0.5] + jobs
        shortened, forgotten = sent.shorten(jobs, unfinished)
        assert received.restore(msgpack.decode(msgpack.encode(shortened), type=list[Job]), forgotten) == jobs
        carried = sorted(each.adapter.key for each in shortened if each.adapter and each.adapter.factors)
        assert carried == sorted({each.adapter.key for each in jobs if each.adapter} - has)
        has, in_use = (has | set(carried)) - set(forgotten), {each.adapter.key for each in unfinished if each.adapter}
        assert in_use <= has
        assert not carried or len(has) <= max(num_kept, len(in_use))
