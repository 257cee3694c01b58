"""From GGUF's quantized blocks to plain codes, scales and offsets.

numpy is slow along a short axis, and a block's fields are short. So each is first copied out whole, as an opaque item,
and its bits are then moved in long runs, eight bytes at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from firstlight.loader.files import Array

_EACH_BYTE = 0x0101010101010101


class Decoded(NamedTuple):
    """Flat, in the order of the weights. The scales and offsets are exact: float16, or float32 for products."""

    codes: Array  # uint8
    scales: Tensor
    offsets: Tensor | None = None


def decode(format: str, blocks: Array) -> Decoded:
    """`blocks` is [count, bytes], uint8."""
    codes, scales, offsets = _DECODERS[format](blocks)
    return Decoded(codes.view(np.uint8), scales, offsets)


def _field(blocks: Array, start: int, size: int) -> Array:
    """A flat copy of these bytes of every block."""
    return blocks[:, start : start + size].view(f"V{size}").copy().view(np.uint8).reshape(-1)


def _halves(blocks: Array, start: int) -> Tensor:
    return torch.from_numpy(blocks[:, start : start + 2].view(np.int16).copy()).view(torch.float16).view(-1)


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Each `run` bytes hold a run of codes in their lowest bits, the next run in the bits above, and so on."""
    words, mask = packed.view(np.uint64), np.uint64(_EACH_BYTE * (2**bits - 1))
    runs, codes = np.empty((len(packed) // run, 8 // bits), f"V{run}"), np.empty_like(words)
    for index in range(8 // bits):
        np.right_shift(words, np.uint64(index * bits), out=codes)
        codes &= mask
        runs[:, index] = codes.view(runs.dtype)
    return runs.reshape(-1).view(np.uint64)


def _topped(low: Array, high: Array) -> Array:
    """Puts more bits above the four of each code. Both are overwritten."""
    high <<= np.uint64(4)
    low |= high
    return low


def _four_bits(blocks: Array, start: int) -> Array:
    return _spread(_field(blocks, start, 16), 4, 16)


def _five_bits(blocks: Array, start: int) -> Array:
    fifth = np.unpackbits(_field(blocks, start, 4), bitorder="little")
    return _topped(_four_bits(blocks, start + 4), fifth.view(np.uint64))


def _times(factors: Tensor, multiples: Array) -> Tensor:
    """A K-quant's block has one float16 factor, and a small integer for each of its groups."""
    return (factors.float()[:, None] * torch.from_numpy(multiples).view(len(factors), -1)).view(-1)


def _k_scales(blocks: Array) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minima of six bits. The last four of each have their top bits in the first four."""
    scales, minima, rest = _field(blocks, 4, 12).view(np.uint32).reshape(-1, 3).T

    def eight(first: Array, low: Array) -> Array:
        last = low & np.uint32(0x0F0F0F0F) | (first >> 2) & np.uint32(0x30303030)
        return np.stack([first & np.uint32(0x3F3F3F3F), last], axis=1).view(np.uint8)

    return _times(_halves(blocks, 0), eight(scales, rest)), _times(-_halves(blocks, 2), eight(minima, rest >> 4))


def _q8_0(blocks: Array) -> Decoded:
    codes = _field(blocks, 2, 32)
    codes ^= np.uint8(128)  # from signed
    return Decoded(codes, _halves(blocks, 0))


def _q4_k(blocks: Array) -> Decoded:
    return Decoded(_spread(_field(blocks, 16, 128), 4, 32), *_k_scales(blocks))


def _q5_k(blocks: Array) -> Decoded:
    codes = _topped(_spread(_field(blocks, 48, 128), 4, 32), _spread(_field(blocks, 16, 32), 1, 32))
    return Decoded(codes, *_k_scales(blocks))


def _q6_k(blocks: Array) -> Decoded:
    codes = _topped(_spread(_field(blocks, 0, 128), 4, 64), _spread(_field(blocks, 128, 64), 2, 32))
    return Decoded(codes, _times(_halves(blocks, 208), _field(blocks, 192, 16).view(np.int8)))


_DECODERS: dict[str, Callable[[Array], Decoded]] = {
    "Q8_0": _q8_0,
    "Q4_0": lambda blocks: Decoded(_four_bits(blocks, 2), _halves(blocks, 0)),
    "Q4_1": lambda blocks: Decoded(_four_bits(blocks, 4), _halves(blocks, 0), _halves(blocks, 2)),
    "Q5_0": lambda blocks: Decoded(_five_bits(blocks, 2), _halves(blocks, 0)),
    "Q5_1": lambda blocks: Decoded(_five_bits(blocks, 4), _halves(blocks, 0), _halves(blocks, 2)),
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
