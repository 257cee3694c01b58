"""Each row gets its own adapter's product, whatever the other rows have."""

import random

import pytest
import torch

from firstlight.kernels.adapters import NO_ADAPTER, BankShape, LowRank
from firstlight.kernels.reference import TorchKernels

INPUTS, WIDTHS = 77, (70, 3, 129)
RANKS = [(1, 16, 5), (70, None, 17), (None, None, None), (8, 8, 64)]  # by slot and part


def random_parts(ranks, dtype):
    def part(rank, width):
        down, up = torch.randn(rank, INPUTS) / INPUTS**0.5, torch.randn(width, rank) / rank**0.5
        return LowRank(down.to(dtype), up.to(dtype), random.uniform(0.5, 2))

    return [rank and part(rank, width) for rank, width in zip(ranks, WIDTHS, strict=True)]


def filled_bank(kernels, dtype):
    """Each slot has held a larger adapter before."""
    torch.manual_seed(0), random.seed(0)
    bank = kernels.new_adapter_bank(BankShape(INPUTS, WIDTHS, len(RANKS), 70, dtype))
    adapters = [random_parts(ranks, dtype) for ranks in RANKS]
    for slot, parts in enumerate(adapters):
        bank.write(slot, random_parts((70, 70, 70), dtype))
        bank.write(slot, parts)
    return bank, adapters


def random_step():
    slots = [0] * 13 + [NO_ADAPTER] * 2 + [random.randrange(NO_ADAPTER, len(RANKS)) for _ in range(40)]
    x, y = torch.randn(len(slots), INPUTS + 3)[:, 3:], torch.randn(len(slots), sum(WIDTHS) + 2)
    return x, torch.tensor(slots, dtype=torch.int32), y


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_rungs_and_twin_add_each_rows_own_product(kernels, dtype):
    for each in (kernels, TorchKernels()):
        bank, adapters = filled_bank(each, dtype)
        x, slots, y = random_step()
        expected = y.double()
        for row, slot in enumerate(slots.tolist()):
            for columns, part in zip(expected[row, 1:-1].split(WIDTHS), adapters[slot], strict=True):
                if part and slot != NO_ADAPTER:
                    columns += part.scale * part.up.double() @ part.down.double() @ x[row].double()
        bank.add(x, slots, y[:, 1:-1])
        torch.testing.assert_close(y.double(), expected, rtol=0, atol=2e-5)  # float32 sums of 77 terms, of up to 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_has_the_same_bits_alone(kernels, dtype):
    bank, _ = filled_bank(kernels, dtype)
    x, slots, y = random_step()
    together, alone = y[:, 2:].clone(), y[:, 2:].clone()
    bank.add(x, slots, together)
    for row in range(len(x)):
        bank.add(x[row : row + 1], slots[row : row + 1], alone[row : row + 1])
    assert torch.equal(together, alone)


def test_an_adapter_that_overflows_spoils_only_its_own_rows(kernels):
    for each in (kernels, TorchKernels()):
        bank, _ = filled_bank(each, torch.float16)
        bank.write(0, [LowRank(part.down * 1e9, part.up * 1e9, 1.0) for part in random_parts((4, 4, 4), torch.float32)])
        x, slots, y = random_step()
        bank.add(x, slots, y[:, 2:])
        assert torch.equal(y.isfinite().all(1), slots != 0)
