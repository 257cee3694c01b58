"""Matrices and the operations on single rows, against their plain PyTorch twins, at sizes that fit no tile."""

import math

import pytest
import torch
from torch.testing import assert_close

from tests.kernels.common import DTYPES, ROUNDING, TWIN, new_matrix
from tests.kernels.rungs import ROUNDS_INPUTS_TO_BFLOAT16


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (15, 7), (17, 33), (48, 64), (113, 259), (600, 1001)])
def test_linear_matches_its_twin(kernels, dtype, gated, outputs, inputs):
    weights = torch.randn(outputs * (1 + gated), inputs) / math.sqrt(inputs)
    ours, twin = (new_matrix(each, weights, dtype, gated) for each in (kernels, TWIN))
    rounds_inputs = kernels.name in ROUNDS_INPUTS_TO_BFLOAT16 and dtype == torch.bfloat16
    for rows in (1, 2, 3, 4, 5, 6, 7, 13, 97, 205):
        x, bias = torch.randn(rows, inputs), torch.randn(len(weights)) if rows % 2 else None
        expected = TWIN.linear(x.bfloat16().float() if rounds_inputs else x, twin, bias)
        assert_close(kernels.linear(x, ours, bias), expected, **ROUNDING)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_linear_has_the_same_bits_in_any_batch_on_any_threads(open_rung, dtype):
    weights, x = torch.randn(2 * 150, 531), torch.randn(200, 531)
    whole = open_rung(2).linear(x, new_matrix(open_rung(2), weights, dtype, gated=True))
    for threads in (1, 5):
        kernels = open_rung(threads)
        matrix = new_matrix(kernels, weights, dtype, gated=True)
        for size in (1, 2, 3, 4, 5, 7, 101):
            assert torch.equal(torch.cat([kernels.linear(part, matrix) for part in x.split(size)]), whole)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "gated"),
    [
        (96, 113, 8, False),
        (97, 130, 264, False),
        (203, 70, 520, True),
        pytest.param(400, 150, 5400, False, marks=pytest.mark.full),  # more than is copied at once
    ],
)
def test_a_tall_product_has_the_bits_of_its_rows_alone(open_rung, dtype, rows, outputs, inputs, gated):
    weights, x = torch.randn(outputs * (1 + gated), inputs), torch.randn(rows, inputs + 3)[:, 3:]
    bias = torch.randn(len(weights)) if rows % 2 else None
    matrix = new_matrix(open_rung(2), weights, dtype, gated)
    expected = torch.cat([open_rung(2).linear(part, matrix, bias) for part in x.split(23)])
    for threads in (1, 5):
        assert torch.equal(open_rung(threads).linear(x, matrix, bias), expected)


def test_the_activation_survives_extreme_gates(kernels):
    gates = torch.tensor([-1e30, -200, -88.5, -64.1, -20, -1e-8, 0, 1e-8, 20, 64.1, 88.5, 200, 1e30, math.nan])
    weights, x = torch.cat([gates, torch.ones_like(gates)])[:, None], torch.ones(1, 1)
    ours, twin = (each.linear(x, new_matrix(each, weights, torch.float32, gated=True)) for each in (kernels, TWIN))
    assert_close(ours, twin, atol=1e-12, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_embedding_returns_every_16_bit_value_exactly(kernels, dtype):
    values = torch.arange(-(2**15), 2**15 + 19 * 3450 - 2**16).to(torch.int16).view(dtype).view(3450, 19)
    ids = torch.randperm(3450).int()
    assert_close(
        kernels.embed(ids, new_matrix(kernels, values, dtype)), values[ids].float(), atol=0, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("width", [1, 7, 16, 577])
@pytest.mark.parametrize("rows", [1, 27])
def test_norm_matches_its_twin_and_updates_the_residual(kernels, width, rows):
    x, residual, weight = torch.randn(rows, width + 3)[:, 3:], torch.randn(rows, width), torch.randn(width)
    assert_close(kernels.rms_norm(x, None, weight, 1e-5), TWIN.rms_norm(x, None, weight, 1e-5), **ROUNDING)
    ours = residual.clone()
    assert_close(kernels.rms_norm(x, ours, weight, 1e-5), TWIN.rms_norm(x, residual, weight, 1e-5), **ROUNDING)
    assert torch.equal(ours, residual)


def test_rotation_matches_its_twin_at_far_positions(kernels):
    positions, frequencies = torch.tensor([0, 1, 8191, 1_000_003], dtype=torch.int32), torch.rand(13)
    assert_close(kernels.rotation(positions, frequencies, 1.3), TWIN.rotation(positions, frequencies, 1.3), **ROUNDING)


def test_silu_multiply_matches_its_twin(kernels):
    gate, up = (5 * torch.randn(11, 2 * 37)).chunk(2, dim=1)
    assert_close(kernels.silu_multiply(gate, up), TWIN.silu_multiply(gate, up), **ROUNDING)
