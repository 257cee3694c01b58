"""Faults that must end a run under AddressSanitizer and UBSan. They run first, in the process that runs the rest."""

import pytest
import torch

from firstlight.config.spec import KvSpec
from firstlight.kernels.cpu import library as c
from firstlight.kernels.cpu import native
from firstlight.kernels.interface import KvCache, Quantized
from firstlight.kernels.memory import reserve_on
from tests.sanitizers.planting import last_words

OVERRUN = "AddressSanitizer: heap-buffer-overflow"
JUST_PAST = "is located 0 bytes"


def gelu_at(kernels, address):
    kernels._call(c.Gelu(c.Rows(address, 64), 64, True), 1)


def a_vector_ends_one_float_past_a_tensor(kernels):
    x = torch.zeros(64)
    gelu_at(kernels, x.data_ptr() + 4)


def a_tensor_is_freed_too_soon(kernels):
    gelu_at(kernels, torch.zeros(64).data_ptr())


def a_tensor_is_misaligned(kernels):
    x = torch.zeros(65)
    gelu_at(kernels, x.data_ptr() + 1)


def packed_weights_are_one_byte_short(kernels):
    enough = native.packed_bytes
    native.packed_bytes = lambda *arguments: enough(*arguments) - 1
    kernels.linear(torch.zeros(1, 32), kernels.new_matrix(16, 32, Quantized("int8", 32)))


def a_block_is_past_the_pool(kernels):
    pool, zero = reserve_on(torch.device("cpu"), (3, 2 * 16 * 16), torch.float32), torch.zeros(1, dtype=torch.int32)
    kernels.attention(torch.zeros(1, 48), None, KvCache(KvSpec(1, 16), pool, zero, zero, zero + 3), None)


def scratch_is_too_small_after_a_larger_use(kernels):
    logits, ids, weights = torch.zeros(16), torch.zeros(1, dtype=torch.int32), torch.zeros(1)
    for groups in (0, -16):  # routing asks for a float for each group, so the second time for too few
        outputs = ids.data_ptr(), weights.data_ptr()
        kernels._call(c.Route(c.Rows(logits.data_ptr(), 16), None, *outputs, 16, 1, groups, 0, False, 1.0), 1)


def a_position_overflows(kernels):
    pool, zero = torch.zeros(1, 2 * 16 * 16), torch.zeros(1, dtype=torch.int32)
    kernels.attention(torch.zeros(1, 48), None, KvCache(KvSpec(1, 16), pool, zero + (2**31 - 1), zero, zero), None)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (a_vector_ends_one_float_past_a_tensor, JUST_PAST),
        (a_tensor_is_freed_too_soon, "AddressSanitizer: heap-use-after-free"),
        (packed_weights_are_one_byte_short, JUST_PAST),
        (a_block_is_past_the_pool, OVERRUN),
        (scratch_is_too_small_after_a_larger_use, OVERRUN),
        (a_tensor_is_misaligned, "runtime error: load of misaligned address"),
        (a_position_overflows, "runtime error: signed integer overflow"),
    ],
)
def test_a_fault_ends_the_process(open_rung, capfd, fault, report):
    assert report in last_words(lambda: fault(open_rung.__wrapped__(2)), capfd)


def test_memory_that_was_never_written_is_nan():
    assert torch.empty(100_000).isnan().all()
