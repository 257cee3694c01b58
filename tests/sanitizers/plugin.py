"""Makes a run of pytest use a sanitized library, and gives its memory bounds that the sanitizer knows of."""

import math
import os
from unittest import mock

import torch

from firstlight.kernels import memory
from firstlight.kernels.cpu import library

SANITIZER, RUNGS = os.environ["SANITIZER"], os.environ["SANITIZED_RUNGS"].split()
_LARGEST_WATCHED_BYTES = 2**26  # a pool that is sized by the free memory stays a mapping


class SanitizedLibrary(library.Library):
    def __init__(self, _path):
        super().__init__(os.environ["SANITIZED_LIBRARY"])
        if SANITIZER == "address":
            # Only the last thread's share of scratch ends where the allocation does. So the tests' usual two threads
            # become one. Those that ask for more get them.
            fl_open = self.c.fl_open
            self.c.fl_open = lambda rung, threads, *rest: fl_open(rung, 1 if threads == 2 else threads, *rest)

    def runs_here(self, rung):
        return rung in RUNGS


def _reserve_on_the_heap(shape, dtype, mapped=memory.reserve):
    is_small = math.prod(shape) * dtype.itemsize <= _LARGEST_WATCHED_BYTES
    return torch.zeros(shape, dtype=dtype) if is_small else mapped(shape, dtype)


del os.environ["LD_PRELOAD"]  # programs that tests start do without
with mock.patch.object(library, "Library", SanitizedLibrary):
    library.load_library()  # which keeps it
mock.patch("tests.kernels.rungs.STAND_INS", []).start()  # they are built without the sanitizer
if SANITIZER == "address":
    mock.patch.object(memory, "reserve", _reserve_on_the_heap).start()
    mock.patch.object(memory, "_REGION_BYTES", 0).start()  # each matrix is an allocation of its own
