"""One thread's rate of matrix products in each weight layout.

    .venv/bin/python benchmarks/products.py [RUNG]

Layouts take turns, and each figure is the best of many short runs in CPU time, so a busy machine distorts it little.
"""

import sys
import time
from collections import defaultdict

import torch

from firstlight.kernels.cpu.library import load_library
from firstlight.kernels.cpu.native import NativeKernels
from firstlight.kernels.interface import Layout, Matrix, Quantized
from firstlight.kernels.ladder import usable_rungs

INPUTS = 4096
OUTPUTS = {1: 32768, 16: 1024, 96: 256}  # by rows; one row's matrix is far larger than the caches
ROUNDS = 20
LAYOUTS: dict[str, Layout] = {
    "bfloat16": torch.bfloat16,
    "FP8, groups of 128": Quantized("fp8", 128, scale_dtype=torch.bfloat16),
    "int8, groups of 128": Quantized("int8", 128, scale_dtype=torch.bfloat16),
    "int4, groups of 128, zero points": Quantized("int4", 128, True, torch.bfloat16),
    "int4, groups of 32": Quantized("int4", 32, scale_dtype=torch.bfloat16),
    "As integers: int8, groups of 64": Quantized("int8", 64, scale_dtype=torch.float16, integer=True),
    "As integers: int6, groups of 16": Quantized("int6", 16, scale_dtype=torch.float16, integer=True),
    "As integers: int4, groups of 32": Quantized("int4", 32, scale_dtype=torch.float16, integer=True),
}


def random_matrix(kernels: NativeKernels, outputs: int, layout: Layout) -> Matrix:
    matrix, values = kernels.new_matrix(outputs, INPUTS, layout), torch.randn(256, INPUTS)
    if not isinstance(layout, Quantized):
        for first in range(0, outputs, len(values)):
            kernels.write_rows(matrix, first, values)
        return matrix
    codes = (64 * values).to(torch.float8_e4m3fn).view(torch.uint8) & (2**layout.bits - 1)
    scales = torch.rand(len(values), layout.groups(INPUTS))
    for first in range(0, outputs, len(values)):
        kernels.write_codes(matrix, first, codes, scales, (16 * scales).byte() if layout.zero_points else None)
    return matrix


def main() -> None:
    torch.set_num_threads(1)
    kernels = NativeKernels(load_library(), sys.argv[1] if sys.argv[1:] else usable_rungs()[0], 1)
    matrices = {
        (name, rows): random_matrix(kernels, OUTPUTS[rows], LAYOUTS[name]) for name in LAYOUTS for rows in OUTPUTS
    }
    x, times = torch.randn(max(OUTPUTS), INPUTS), defaultdict(list)
    for _ in range(ROUNDS):
        for (name, rows), matrix in matrices.items():
            start = time.thread_time()
            kernels.linear(x[:rows], matrix)
            times[name, rows].append(time.thread_time() - start)

    print("| Layout | 1 row, GB/s | 1 row, GFLOP/s | 16 rows, GFLOP/s | 96 rows, GFLOP/s |\n|---|---|---|---|---|")
    for name in LAYOUTS:
        rates = [matrices[name, 1].data.nbytes / min(times[name, 1])]
        rates += [2 * rows * outputs * INPUTS / min(times[name, rows]) for rows, outputs in OUTPUTS.items()]
        print(f"| {name} | {' | '.join(f'{rate / 1e9:.1f}' for rate in rates)} |")


if __name__ == "__main__":
    main()
