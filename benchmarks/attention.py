"""One layer's paged attention on all cores, in decoding and in prefill.

    .venv/bin/python benchmarks/attention.py [--heads 9] [--kv-heads 3] [--head-dim 64] [--kv-cache-dtype float16]

Each figure is the median of recorded passes over 30 layers, or of as many as fit 512 MiB. The passes take turns on that
much cache, so it comes from memory, as it does in a model. Compare with `limits.c`.
"""

import argparse
import statistics
import time

import torch

from firstlight.config.host import count_threads
from firstlight.config.spec import KvSpec, elements_per_token
from firstlight.kernels.cpu.library import load_library
from firstlight.kernels.cpu.native import NativeKernels
from firstlight.kernels.interface import KvCache
from firstlight.kernels.ladder import usable_rungs
from firstlight.kernels.memory import reserve

BLOCK, LAYERS, POOL_BYTES, SECONDS = 16, 30, 512 * 2**20, 0.2
# Sequences, the context of each, and how many of its tokens are new.
STEPS = [(1, 160, 1), (16, 160, 1), (1, 8000, 1), (16, 8000, 1), (1, 1024, 1024), (1, 8000, 256)]


def seconds_per_layer(kernels: NativeKernels, spec: KvSpec, heads: int, pool: torch.Tensor, step: tuple) -> float:
    sequences, context, new = step
    rows, blocks = sequences * new, -(-context // BLOCK)
    block_size = BLOCK * elements_per_token(spec, str(pool.dtype).removeprefix("torch."))
    depth = min(LAYERS, len(pool) // (sequences * blocks * block_size))
    data = pool[: len(pool) // (depth * block_size) * depth * block_size].view(-1, depth, block_size)
    table = torch.arange(sequences * blocks).int()
    positions = torch.arange(context - new, context).repeat(sequences).int()
    starts = (blocks * torch.arange(sequences)).repeat_interleave(new).int()
    qkv = torch.randn(rows, (heads + 2 * spec.heads) * spec.head_dim)
    rotation = kernels.rotation(positions, torch.rand(spec.head_dim // 2), 1.0)
    layers = range(depth if new == 1 else 1)

    def forward(count: int) -> torch.Tensor:
        for layer in layers:
            cache = KvCache(spec, data[:, layer], positions[:count], starts[:count], table)
            out = kernels.attention(qkv[:count], rotation[:count], cache, None)
        return out

    replay, times = kernels.record(forward, rows), []
    while sum(times) < SECONDS:
        table.add_(len(table)).remainder_(len(data))
        start = time.perf_counter()
        replay(rows)
        times.append(time.perf_counter() - start)
    return statistics.median(times) / len(layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in (("--heads", 9), ("--kv-heads", 3), ("--head-dim", 64)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--kv-cache-dtype", default="float16", choices=["float16", "bfloat16", "int8"])
    args = parser.parse_args()

    torch.set_num_threads(1)
    kernels = NativeKernels(load_library(), usable_rungs()[0], count_threads())
    spec, dtype = KvSpec(args.kv_heads, args.head_dim), getattr(torch, args.kv_cache_dtype)
    token_bytes = elements_per_token(spec, args.kv_cache_dtype) * dtype.itemsize
    pool_bytes = max(POOL_BYTES, *(sequences * (context + BLOCK) * token_bytes for sequences, context, _ in STEPS))
    pool = reserve((pool_bytes,), torch.uint8).fill_(0x3C).view(dtype)  # normal numbers in every type

    print("| Sequences | Context | New tokens | Time, µs | GB/s | GFLOP/s |\n|---|---|---|---|---|---|")
    for sequences, context, new in STEPS:
        seconds = seconds_per_layer(kernels, spec, args.heads, pool, (sequences, context, new))
        operations = 4 * args.heads * args.head_dim * sequences * new * (context - (new - 1) / 2)
        rates = f"{sequences * context * token_bytes / seconds / 1e9:.1f} | {operations / seconds / 1e9:.0f}"
        print(f"| {sequences} | {context:,} | {new:,} | {seconds * 1e6:,.0f} | {rates} |")


if __name__ == "__main__":
    main()
