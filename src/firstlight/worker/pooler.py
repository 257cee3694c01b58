"""Stands in for the sampler where a model embeds or classifies: a job's last row is its result."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from firstlight.kernels.transfers import download
from firstlight.plan import Update
from firstlight.worker.sampling_state import SamplingState

_NOT_FINITE = (
    "the model's output is NaN or infinite: its weights are damaged, or values overflow float16 "
    "(try `--dtype bfloat16 --kv-cache-dtype bfloat16`)"
)


class Pooled:
    """Vectors on their way from the device. A row without a state is of a job that has ended."""

    def __init__(self, vectors: Tensor, states: Sequence[SamplingState | None]) -> None:
        self._vectors = download(vectors.clone())  # the runner writes the next rows over these
        self._states = states

    def accept(self) -> list[Update]:
        """Not before the step has been waited for."""
        vectors = self._vectors.numpy()
        return [
            Update(state.job.id, pooled=vector.tobytes(), finish_reason="stop")
            if is_finite
            else Update(state.job.id, error=_NOT_FINITE)
            for state, vector, is_finite in zip(self._states, vectors, np.isfinite(vectors).all(axis=1), strict=True)
            if state is not None and not state.has_ended
        ]
