"""Run under an emulator: multiplies and scores on the best rung there. It does without torch and numpy, for speed."""

import json
import sys
import time
from ctypes import addressof, c_float, c_int32, c_uint8

from firstlight.kernels.cpu import library as c

weights, x = json.load(sys.stdin)
rows, outputs, inputs = len(x), len(weights), len(x[0])
library = c.load_library()
rungs = [rung for rung in library.rungs if library.runs_here(rung)]
context = library.c.fl_open(library.rungs.index(rungs[0]), 2, 0)


def floats(table):
    return (c_float * (len(table) * len(table[0])))(*(value for row in table for value in row))


def run(operation, count):
    time.sleep(0.05)  # the second thread falls asleep, and has to be woken
    assert library.c.fl_run(context, c.as_calls([operation]), 1, count) == 0


weights, x, packed = floats(weights), floats(x), (c_uint8 * (4 * outputs * inputs + 64))()
logits, log_totals, ids, ranks = (c_float * (rows * outputs))(), (c_float * rows)(), *((c_int32 * rows)() for _ in "ab")
matrix = c.Matrix(data=-(-addressof(packed) // 64) * 64, outputs=outputs, inputs=inputs)
run(c.Pack(matrix, addressof(weights)), outputs)
run(c.Linear(matrix, c.Rows(addressof(x), inputs), None, c.Rows(addressof(logits), outputs)), rows)
run(c.Score(*map(addressof, (logits, ids, log_totals, ranks)), vocab=outputs), rows)
library.c.fl_close(context)
print(json.dumps({"rungs": rungs, "logits": logits[:], "log_totals": log_totals[:]}))
