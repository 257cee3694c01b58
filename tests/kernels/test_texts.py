"""Attention and pooling over a step of whole texts."""

import math

import pytest
import torch
from torch.testing import assert_close

from firstlight.kernels.interface import Texts
from tests.kernels.common import ROUNDING, TWIN

LENGTHS = [5, 1, 1, 270, 17, 97]


def texts_of(lengths):
    return Texts(torch.cat([torch.arange(length, dtype=torch.int32) for length in lengths]))


@pytest.mark.parametrize("head_dim", [7, 32])
def test_a_text_attends_to_itself_alone_with_the_same_bits_in_any_company(kernels, head_dim):
    qkv = torch.randn(sum(LENGTHS), 3 * 3 * head_dim + 5)[:, 5:]
    got = kernels.attend_within_texts(qkv, texts_of(LENGTHS), 3)
    assert_close(got, TWIN.attend_within_texts(qkv, texts_of(LENGTHS), 3), **ROUNDING)
    for text, together in zip(qkv.split(LENGTHS), got.split(LENGTHS), strict=True):
        assert torch.equal(kernels.attend_within_texts(text, texts_of([len(text)]), 3), together)


def test_a_nan_stays_in_its_text(kernels):
    qkv = torch.randn(sum(LENGTHS), 3 * 20)
    qkv[7:277] = math.nan
    for rung in (kernels, TWIN):
        got = rung.attend_within_texts(qkv, texts_of(LENGTHS), 1).split(LENGTHS)
        assert [bool(text.isnan().any()) for text in got] == [length == 270 for length in LENGTHS]


@pytest.mark.parametrize("mode", ["first", "mean", "max"])
def test_pooling_matches_its_twin_and_keeps_a_nan(kernels, mode):
    x = torch.randn(sum(LENGTHS), 37)
    x[0, 3] = x[2, 4] = x[4, 5] = math.nan
    want = x.clone()
    kernels.pool_texts(x, texts_of(LENGTHS), mode)
    TWIN.pool_texts(want, texts_of(LENGTHS), mode)
    assert_close(x, want, equal_nan=True, **ROUNDING)
