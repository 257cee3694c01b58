"""Products of integers, and the rounding of their weights and inputs."""

import math

import pytest
import torch
from torch.testing import assert_close

from firstlight.kernels.cpu.library import load_library
from firstlight.kernels.cpu.native import NativeKernels
from firstlight.kernels.interface import Quantized
from firstlight.kernels.rounding import round_inputs
from tests.kernels.common import ROUNDING, TWIN, RandomWeights, replayed
from tests.kernels.rungs import HERE, SAME_BITS_AS


def integers(kind, group_size, scale_dtype=torch.float16, **shift):
    return Quantized(kind, group_size, scale_dtype=scale_dtype, integer=True, **shift)


LAYOUTS = [
    integers("int8", 64),
    integers("int8", 5000, torch.float32, zero_points=True),
    integers("int6", 16),
    integers("int5", 32, offsets=True),
    integers("int4", 32),
    integers("int4", 96, torch.float32, offsets=True),
    integers("int4", 256, torch.bfloat16, zero_points=True),
]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{layout.kind}-{layout.group_size}")
each_made = pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[4]], ids=lambda layout: layout.kind)


def rounded(x, weights):
    order = torch.arange(x.shape[1]) if weights.order is None else weights.order
    return round_inputs(x[:, order], weights.layout.kind)[:, order.argsort()]


@pytest.mark.parametrize(("kind", "run", "levels"), [("int8", 256, 32767), ("int6", 16, 127), ("int4", 32, 127)])
def test_an_input_moves_by_half_a_step_of_its_own_run_at_most(kind, run, levels):
    x = torch.randn(50, 256) * torch.logspace(-2, 0, 8).repeat_interleave(32)
    step = x.view(50, -1, run).abs().amax(2, keepdim=True) / levels
    # A run's step is a whole multiple of the row's, so up to 1.5 parts in 32,767 of the row's peak too long.
    assert ((round_inputs(x, kind) - x).view(50, -1, run).abs() <= 0.51 * step).all()


@each_layout
def test_a_row_is_the_product_of_its_rounded_inputs_and_has_the_same_bits_in_any_batch(kernels, layout):
    for outputs, inputs, gated, ordered in ((1, 1, 0, 0), (17, 33, 1, 1), (48, 256, 0, 1), (113, 601, 1, 0)):
        weights = RandomWeights(outputs, inputs, layout, gated=bool(gated), ordered=ordered)
        matrix, x = weights.on(kernels), torch.randn(110, inputs)
        whole, expected = kernels.linear(x, matrix), weights.times(rounded(x, weights))
        assert_close(whole, expected, **ROUNDING)
        assert_close(TWIN.linear(x, weights.on(TWIN)), expected, **ROUNDING)
        for size in (1, 2, 3, 4, 5, 13):
            assert torch.equal(torch.cat([kernels.linear(part, matrix) for part in x[:14].split(size)]), whole[:14])


@each_layout
@pytest.mark.parametrize("sign", [1, -1])
def test_the_most_extreme_codes_and_inputs_overflow_nothing(kernels, layout, sign):
    codes = torch.tensor([[0], [2**layout.bits - 1]], dtype=torch.uint8).expand(2, 256)
    scales = torch.ones(2, layout.groups(256))
    zeros = scales if layout.offsets else scales.byte() if layout.zero_points else None
    matrix, x = kernels.new_matrix(2, 256, layout), torch.full((1, 256), float(sign))
    kernels.write_codes(matrix, 0, codes, scales, zeros)
    assert_close(kernels.linear(x, matrix), x @ layout.dequantize(codes, scales, zeros).T, atol=0.01, rtol=1e-6)


@each_layout
@pytest.mark.parametrize("rung", [rung for rung in HERE if rung in SAME_BITS_AS])
def test_faster_integer_instructions_change_no_bit(rung, layout):
    weights, x = RandomWeights(50, 300, layout), torch.randn(13, 300)
    faster, plain = (NativeKernels(load_library(), name, 1) for name in (rung, SAME_BITS_AS[rung]))
    assert torch.equal(faster.linear(x, weights.on(faster)), plain.linear(x, weights.on(plain)))


@each_layout
def test_threads_and_replay_change_no_bit(open_rung, layout):
    weights, x = RandomWeights(150, 131, layout, ordered=True), torch.randn(200, 131)
    alone, crowd = open_rung(1), open_rung(5)
    expected, matrix = alone.linear(x, weights.on(alone)), weights.on(crowd)
    replay = replayed(crowd, lambda x: crowd.linear(x, matrix))
    for rows in (1, 200, 7, 97):
        assert torch.equal(replay(x[:rows]), expected[:rows])


@each_layout
def test_a_row_of_any_size_or_not_finite_touches_no_other(kernels, layout):
    matrix, x = RandomWeights(20, 70, layout).on(kernels), torch.randn(70).repeat(6, 1)
    x[:4] *= torch.tensor([[1], [2.0**-40], [2.0**40], [0]])
    x[4, 69], x[5, 3] = math.nan, -math.inf
    y = kernels.linear(x, matrix)
    assert torch.equal(y[1:4], torch.stack([y[0] * 2.0**-40, y[0] * 2.0**40, y[0] * 0]))
    assert not y[4:].isfinite().any()


@each_layout
def test_an_embedding_gives_the_weights_that_its_codes_stand_for(kernels, layout):
    for ordered in (False, True):
        weights, token_ids = RandomWeights(40, 150, layout, ordered=ordered), torch.tensor([39, 0, 17, 8]).int()
        for each in (kernels, TWIN):
            assert_close(each.embed(token_ids, weights.on(each)), weights.dense[token_ids], atol=1e-6, rtol=1e-6)


@each_made
def test_weights_are_rounded_as_well_as_by_the_twin_and_better_than_by_their_peak(kernels, layout):
    values = (torch.randn(64, 200) * 0.02).bfloat16().float()
    ours, twins = (layout.dequantize(*each.round_weights(values, layout), None) for each in (kernels, TWIN))
    assert (ours == twins).float().mean() > 0.99  # two scales may fit equally well, up to rounding
    groups = values[:, :192].reshape(-1, layout.group_size)
    steps = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -layout.middle
    by_peak = (groups / steps).round().clamp(max=layout.middle - 1) * steps
    importance = groups.square() + groups.square().mean(1, keepdim=True) / 4
    ours, by_peak = (
        ((each - groups).square() * importance).sum() for each in (ours[:, :192].reshape_as(groups), by_peak)
    )
    assert ours < 0.95 * by_peak


@each_made
def test_zeros_round_to_zeros_and_damage_stays_visible(kernels, layout):
    values = torch.zeros(4, 64)
    values[1, 5], values[2, 5], values[3, 5] = 1e-12, math.nan, math.inf
    for each in (kernels, TWIN):
        got = layout.dequantize(*each.round_weights(values, layout), None)
        assert torch.equal(got[:2], torch.zeros(2, 64))
        assert got[2:, 5].isnan().all()
