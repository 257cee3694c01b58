"""A fault that must end a run under ThreadSanitizer. It runs first, in the process that runs the rest."""

import torch

from firstlight.kernels.cpu import library as c
from tests.sanitizers.planting import last_words


def test_threads_that_write_the_same_row_end_the_process(open_rung, capfd):
    def fault():
        kernels, x = open_rung.__wrapped__(2), torch.zeros(64)
        for _ in range(1000):  # until the second thread gets a share
            kernels._call(c.Gelu(c.Rows(x.data_ptr(), 0), 64, True), 1000)

    assert "ThreadSanitizer: data race" in last_words(fault, capfd)
