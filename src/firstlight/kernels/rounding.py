"""From floats to integers, in plain PyTorch: weights as they load, and the inputs of integer products."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from firstlight.config.quantization.scheme import Kind, run_size

_CANDIDATES = 16
_MAX_SHORT, _MAX_BYTE = 32767.0, 127.0


def round_weights(values: Tensor, group_size: int, middle: int) -> tuple[Tensor, Tensor]:
    """Codes and scales. A group's largest weight goes to about the lowest code, whose side has one more.

    Several such scales are tried, and each is fitted to the codes that it gives. The error that decides counts large
    weights more.
    """
    inputs, x = values.shape[1], _in_parts(values.float(), group_size)
    counts = _in_parts(x.new_ones(1, inputs), group_size).sum(2, keepdim=True)
    peaks, energy = x.gather(2, x.abs().argmax(2, keepdim=True)), x.square().sum(2, keepdim=True)
    importance = x.square() + energy / (4 * counts)  # on SmolLM2, 9% less KL divergence than with none

    def nearest(scaled: Tensor) -> Tensor:
        return scaled.nan_to_num(-middle).clamp_(-middle, middle - 1).round_()

    best, least = energy * 0, torch.full_like(energy, torch.inf)  # NaN, where any weight is not finite
    for tried in range(_CANDIDATES):
        factors = torch.tensor(middle - 1 + tried / 8) / -peaks
        levels = nearest(scaled := x * factors)
        misses = scaled - levels
        pairs = (misses, misses), (misses, levels), (levels, levels)
        errors, matches, squares = ((importance * a * b).sum(2, keepdim=True) for a, b in pairs)
        stretch = matches / squares
        errors = (errors - stretch * matches) / factors.square()
        best, least = ((1 + stretch) / factors).where(errors < least, best), errors.where(errors < least, least)
    scales = best.half()
    codes = nearest(x * scales.float().reciprocal()) + middle
    return codes.flatten(1)[:, :inputs].to(torch.uint8), scales[..., 0]


def round_inputs(x: Tensor, kind: Kind) -> Tensor:
    """What the inputs of an integer product stand for once they are rounded. A row that is not finite becomes NaN.

    For int8 weights they have 16 bits, in one unit for the row. For narrower ones they have 8, and each run has
    its own whole multiple of the row's unit.
    """
    peaks = x.abs().amax(1, keepdim=True)
    per_peak = torch.tensor(_MAX_SHORT) / peaks.clamp(min=2.0**-100)
    if kind == "int8":
        return (x * per_peak).round() * (peaks / _MAX_SHORT)
    runs, peaks, per_peak = _in_parts(x, run_size(kind)), peaks[..., None], per_peak[..., None]
    multiples = ((runs.abs().amax(2, keepdim=True) * per_peak).round() + 1).clamp(max=_MAX_SHORT)
    whole = (runs * (per_peak * _MAX_BYTE / multiples)).round() * multiples
    return (whole * (peaks / (_MAX_SHORT * _MAX_BYTE))).flatten(1)[:, : x.shape[1]]


def _in_parts(x: Tensor, size: int) -> Tensor:
    return pad(x, (0, -x.shape[1] % size)).reshape(len(x), -(-x.shape[1] // size), size)
