"""Products with quantized weights, against the float32 weights that they stand for."""

import pytest
import torch
from torch.testing import assert_close

from firstlight.kernels.cpu.library import load_library
from firstlight.kernels.cpu.native import NativeKernels
from firstlight.kernels.interface import Quantized
from tests.kernels.common import ROUNDING, TWIN, RandomWeights, replayed
from tests.kernels.rungs import HAS_TWO_DECODERS, HERE

LAYOUTS = [
    Quantized("fp8", 128, scale_dtype=torch.bfloat16),
    Quantized("fp8", 20),
    Quantized("int8", 5000),
    Quantized("int8", 200, zero_points=True, scale_dtype=torch.float16),
    Quantized("int4", 32, scale_dtype=torch.bfloat16),
    Quantized("int4", 3, zero_points=True),
    Quantized("int4", 256, zero_points=True, scale_dtype=torch.float16),
]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{layout.kind}-{layout.group_size}")
each_with_two_decoders = pytest.mark.parametrize("rung", [rung for rung in HERE if rung in HAS_TWO_DECODERS])


def check_products(kernels, layout):
    for outputs, inputs, gated, ordered in ((1, 1, 0, 0), (17, 33, 1, 1), (48, 256, 0, 1), (113, 601, 1, 0)):
        weights = RandomWeights(outputs, inputs, layout, gated=bool(gated), ordered=ordered)
        matrix, x = weights.on(kernels), torch.randn(110, inputs)
        whole = kernels.linear(x, matrix)
        assert_close(whole, weights.times(x), **ROUNDING)
        for size in (1, 2, 3, 4, 5, 13) if kernels is not TWIN else ():
            assert torch.equal(torch.cat([kernels.linear(part, matrix) for part in x[:14].split(size)]), whole[:14])


@each_layout
def test_the_twin_multiplies_by_the_dequantized_weights(layout):
    check_products(TWIN, layout)


@each_layout
def test_a_row_is_right_and_has_the_same_bits_in_any_batch(kernels, layout):
    check_products(kernels, layout)


@each_with_two_decoders
@each_layout
def test_the_decoders_that_this_cpu_does_not_prefer_are_right_too(rung, layout):
    library = load_library()
    check_products(NativeKernels(library, rung, 2, not library.c.fl_subnormals_are_fast()), layout)


@each_with_two_decoders
@each_layout
def test_a_thread_that_flushes_subnormals_gets_the_same_bits(rung, layout):
    kernels = NativeKernels(load_library(), rung, 1, fast_subnormals=True)
    matrix, x = RandomWeights(40, 300, layout).on(kernels), torch.randn(7, 300)
    expected = kernels.linear(x, matrix)
    torch.set_flush_denormal(True)
    try:
        assert torch.equal(kernels.linear(x, matrix), expected)
    finally:
        torch.set_flush_denormal(False)


@each_layout
def test_threads_and_replay_change_no_bit(open_rung, layout):
    weights, x = RandomWeights(150, 131, layout, ordered=True), torch.randn(200, 131)
    alone, crowd = open_rung(1), open_rung(5)
    expected, matrix = alone.linear(x, weights.on(alone)), weights.on(crowd)
    replay = replayed(crowd, lambda x: crowd.linear(x, matrix))
    for rows in (1, 200, 7):
        assert torch.equal(replay(x[:rows]), expected[:rows])


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_fp8_code_has_its_exact_value_and_nan_stays_nan(kernels, rows, scale_dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    for column in range(5):
        matrix = kernels.new_matrix(256, 5, Quantized("fp8", 128, scale_dtype=scale_dtype))
        kernels.write_codes(matrix, 0, codes[:, None] * (torch.arange(5) == column), torch.ones(256, 1))
        expected = codes.view(torch.float8_e4m3fn).float().expand(rows, -1)
        assert_close(kernels.linear(torch.ones(rows, 5), matrix), expected, atol=0, rtol=0, equal_nan=True)


@each_layout
@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_tiny_and_huge_inputs_lose_nothing(kernels, layout, size):
    matrix, x = RandomWeights(20, 70, layout).on(kernels), torch.randn(3, 70)
    assert torch.equal(kernels.linear(x * size, matrix), kernels.linear(x, matrix) * size)


def test_matrices_of_different_layouts_fill_their_own_columns(kernels):
    parts = [RandomWeights(n, 70, layout) for n, layout in ((19, LAYOUTS[0]), (3, torch.float16), (40, LAYOUTS[4]))]
    x, bias = torch.randn(8, 100)[:, 9:79], torch.randn(40)
    expected = torch.cat([parts[0].times(x), parts[1].times(x), parts[2].times(x) + bias], dim=1)
    for each in (kernels, TWIN):
        assert_close(each.linears(x, [part.on(each) for part in parts], [None, None, bias]), expected, **ROUNDING)
