"""Lookups, the draft model's lanes, and the ledger on a pretend clock."""

import random
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.config.memory_plan import MemoryPlan, StatePoolSpec
from firstlight.worker.speculation.lanes import Lanes
from firstlight.worker.speculation.ledger import Ledger, Odds, Offer
from firstlight.worker.speculation.ngram import find_source
from tests.support.engine import job


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([0, 1, 256, 257, 2**16]), min_size=1, max_size=30), st.integers(1, 3), st.integers(0, 30)
)
def test_a_lookup_finds_the_longest_suffix_at_whole_tokens(token_ids, least, near):
    """The bytes of these ids also match across tokens."""
    expected, count = None, len(token_ids)
    for size in range(least, 5):
        if ends := [end for end in range(size, count) if token_ids[end - size : end] == token_ids[-size:]]:
            expected = next((end for end in ends if 0 < near <= end), ends[-1])
    assert find_source(array("i", token_ids), least, 4, near) == expected


@pytest.mark.parametrize("states", [None, StatePoolSpec((0,), 1)], ids=["attention", "hybrid"])
def test_lanes_share_no_block_and_resume_only_from_what_they_have_read_under_that_salt(states):
    rng, lanes, read, resumed = random.Random(0), Lanes(MemoryPlan(96, 16, (), 0, 0, 4, states)), {}, 0
    texts = {}
    for _ in range(400):
        taken = []
        for job_id in rng.sample(range(7), rng.randint(1, 4)):
            each = job([0], job_id, cache_salt="salt" if job_id % 3 == 0 else None)
            text = texts.setdefault(job_id, array("i", [7] * rng.randint(1, 20)))
            text.extend(rng.choices([7, 8], k=rng.randint(1, 3)))
            lane, num_read = lanes.find(each, text, taken)
            if lanes.take(lane, each, num_read, len(text), taken):
                salt, before = read.get(lane, (None, array("i")))
                assert num_read == 0 or (salt, before[:num_read]) == (each.cache_salt, text[:num_read])
                assert num_read < len(text) <= 16 * len(lane.blocks)
                assert states is None or num_read in (0, len(before))
                lane.token_ids = text[:] + array("i", [] if states else [7])  # and a guess
                read[lane], resumed = (each.cache_salt, lane.token_ids[:]), resumed + (num_read > 0)
                taken.append(lane)
            if rng.random() < 0.1 or len(text) > 90:
                lanes.release(job_id)
                del texts[job_id]
        assert sorted([*lanes._free, *(block for lane in lanes._lanes for block in lane.blocks)]) == list(range(6))
    assert resumed > 100


def speed_up(phases, *, size=1, row_s, depth_s=0.0, is_fooled=False):
    """Of the last phase. Each has a chance that guesses hold, and a count of passes. A plain pass takes 1."""
    rng, ledger, odds = random.Random(0), Ledger(2), [Odds(0.4, weight=1, memory=10) for _ in range(size)]
    for chance, passes in phases:
        tokens = seconds = 0
        for _ in range(passes):
            offers = [Offer(0.9 if is_fooled else each.chance, 8) for each in odds]
            counts = ledger.choose(offers, 64, depth_s).counts if ledger.allows_drafts(0) else [0] * size
            accepted = 0
            for each, count in zip(odds, counts, strict=True):
                holds = [rng.random() < chance for _ in range(count + 1)]
                each.learn([True] * len(holds), holds)
                accepted += [*holds[:count], False].index(False)
            spent = (1 + row_s * sum(counts)) * rng.uniform(0.95, 1.05)
            if any(counts):
                ledger.note_drafted(
                    size, spent, depth_s * max(counts), drafted=sum(counts), accepted=accepted, rolled_back=0
                )
            else:
                ledger.note_plain(0, size, spent, 0, passes=1)
            tokens, seconds = tokens + size + accepted, seconds + spent + depth_s * max(counts)
    return tokens / size / seconds


@pytest.mark.parametrize(
    ("chance", "costs"),
    [
        (0.0, {"row_s": 0.15}),
        (0.1, {"row_s": 0.15}),
        (0.0, {"row_s": 0.15, "depth_s": 0.4, "is_fooled": True}),
        (0.7, {"row_s": 1.0}),
        (0.7, {"row_s": 1 / 16, "size": 16}),
    ],
    ids=["misses", "rare hits", "wrong odds", "dear rows", "a full batch"],
)
def test_drafts_that_cannot_pay_cost_under_three_percent(chance, costs):
    assert speed_up([(chance, 600)], **costs) > 0.97


def test_drafts_that_hold_pay_also_after_a_long_run_of_misses():
    assert speed_up([(0.0, 500), (0.95, 100)], row_s=0.15) > 2.7  # the best fixed length gives 3.4
