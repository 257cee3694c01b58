import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from firstlight.kernels.interface import ALL_MASKED, NOT_FINITE, Draw
from firstlight.kernels.reference import TorchKernels

TWIN = TorchKernels()
DRAWS = st.builds(
    Draw,
    temperature=st.sampled_from([0, 0.01, 0.7, 1, 2]),
    min_p=st.sampled_from([0, 0.013, 1]),
    top_k=st.sampled_from([0, 1, 2, 50, 700, 10**9]),
    top_p=st.sampled_from([1e-9, 0.317, 0.951, 1]),
    uniform=st.sampled_from([0.0123, 0.4771, 0.9913]),
)


def random_logits(rows, vocab, seed, ties=False):
    logits = 3 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(seed))
    logits[:, 1::7] = -math.inf
    return logits.round() if ties else logits


@settings(max_examples=150)
@given(
    st.lists(DRAWS, min_size=1, max_size=4), st.sampled_from([1, 3, 255, 257, 5003]), st.integers(0, 99), st.booleans()
)
def test_sampling_keeps_and_picks_the_tokens_that_its_twin_does(kernels, draws, vocab, seed, ties):
    ours = random_logits(len(draws), vocab, seed, ties)
    twin = ours.clone()
    assert kernels.sample(ours, draws) == TWIN.sample(twin, draws)
    assert_close(ours, twin)


def test_the_twin_truncates_as_transformers_does():
    expected = random_logits(1, 2000, 0)
    ours = expected.clone()
    TWIN.sample(ours, [Draw(1.7, min_p=0.001, top_k=300, top_p=0.8)])
    for warper in (TemperatureLogitsWarper(1.7), MinPLogitsWarper(0.001), TopKLogitsWarper(300), TopPLogitsWarper(0.8)):
        expected = warper(None, expected)
    assert 10 < ours.isfinite().sum() < 300
    assert_close(ours, expected)


def test_evenly_spread_draws_give_each_token_its_probability(kernels):
    count, logits = 4000, random_logits(1, 600, 1)
    picked = kernels.sample(logits.repeat(count, 1), [Draw(1.0, uniform=(i + 0.5) / count) for i in range(count)])
    assert_close(torch.tensor(picked).bincount(minlength=600) / count, logits[0].softmax(0), atol=1 / count, rtol=0)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_the_ends_of_the_range_never_pick_a_masked_token(kernels, uniform):
    logits = torch.full((1, 1000), -math.inf)
    logits[0, [300, 600]] = 0
    assert kernels.sample(logits, [Draw(1.0, uniform=uniform)]) == [600 if uniform else 300]


@pytest.mark.parametrize("draw", [Draw(0), Draw(1, top_k=3, top_p=0.5)])
def test_rows_that_cannot_be_sampled_say_why(kernels, draw):
    logits = torch.zeros(4, 37)
    logits[0, 36], logits[1, 0], logits[2], logits[3, 9] = math.nan, math.inf, -math.inf, 50
    for each in (kernels, TWIN):
        assert each.sample(logits.clone(), [draw] * 4) == [NOT_FINITE, NOT_FINITE, ALL_MASKED, 9]


@pytest.mark.parametrize(("vocab", "top"), [(1, 1), (37, 0), (37, 37), (5003, 20)])
@pytest.mark.parametrize("ties", [False, True])
def test_ranking_matches_its_twin(kernels, vocab, top, ties):
    logits, token_ids = random_logits(3, vocab, 2, ties), [0, 1 % vocab, vocab - 1]
    assert_close(tuple(kernels.rank(logits, token_ids, top)), tuple(TWIN.rank(logits, token_ids, top)))


@pytest.mark.parametrize("spread", [0, 1e-4, 0.1, 30])
def test_the_nucleus_is_found_however_flat_or_steep_the_logits(kernels, spread):
    draws = [Draw(1.0, top_p=top_p, uniform=0.4771) for top_p in (0.01003, 0.90007, 0.99993)]
    ours = spread * torch.randn(len(draws), 20011, generator=torch.Generator().manual_seed(0))
    twin = ours.clone()
    assert kernels.sample(ours, draws) == TWIN.sample(twin, draws)
    assert torch.equal(ours, twin)
