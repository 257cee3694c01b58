"""Finishes the engine's raw vectors. Each is worked on alone, so its bits do not depend on its neighbours."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]


def embedding(raw: bytes, *, activation: str, dimensions: int | None) -> Vector:
    return _ACTIVATIONS[activation](np.frombuffer(raw, np.float32)[:dimensions])


def probabilities(raw: bytes, *, activation: str, mean: float, sigma: float) -> Vector:
    return _ACTIVATIONS[activation]((np.frombuffer(raw, np.float32) - np.float32(mean)) / np.float32(sigma))


def cosine(finish: Callable[[bytes], Vector], a: bytes, b: bytes) -> Vector:
    return np.asarray((_normalize(finish(a)) * _normalize(finish(b))).sum(keepdims=True), np.float32)


def _normalize(x: Vector) -> Vector:
    wide = x.astype(np.float64)  # whose squares cannot overflow
    return np.asarray(wide / max(np.sqrt(np.square(wide).sum()), 1e-12), np.float32)


def _softmax(x: Vector) -> Vector:
    weights = np.exp(x - x.max())
    return np.asarray(weights / weights.sum(), np.float32)


def _sigmoid(x: Vector) -> Vector:
    return np.asarray(np.exp(-np.logaddexp(0, -x.astype(np.float64))), np.float32)


_ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "normalize": _normalize,
    "softmax": _softmax,
    "sigmoid": _sigmoid,
    "identity": lambda x: x,
}
