"""Runs the logits processors that `--logits-processors` names. One that raises fails only the requests at fault."""

from collections.abc import Mapping
from pkgutil import resolve_name

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor

from firstlight import progress
from firstlight.config.engine_config import EngineConfig
from firstlight.config.vllm_config import VllmConfig
from firstlight.exceptions import OptionError
from firstlight.kernels.transfers import upload
from firstlight.log import quote
from firstlight.logits_processors import BatchUpdate, LogitsProcessor, MoveDirectionality
from firstlight.sampling_params import SamplingParams
from firstlight.worker.sampling_state import SamplingState

_HIGHEST = 1e30  # infinity is a common way to force a token, and the draw takes it for a fault


class Processor:
    """It sees the requests that draw in a step, in rows of its own that change as little as they can."""

    def __init__(self, name: str, config: EngineConfig, device: torch.device) -> None:
        self._name = name
        self._num_token_ids = config.vocabulary.size
        self._rows: list[SamplingState] = []
        self._arguments = VllmConfig.of(config), device, False
        try:
            with progress.by_cpu_time():
                self._class: type[LogitsProcessor] = resolve_name(name)
                if not (isinstance(self._class, type) and issubclass(self._class, LogitsProcessor)):
                    raise TypeError("it does not extend firstlight's LogitsProcessor")
                self._processor = self._class(*self._arguments)
                self.is_argmax_invariant = self._processor.is_argmax_invariant()
        except Exception as error:
            raise OptionError(
                f"the logits processor {quote(name)} cannot be loaded",
                note=repr(error),
                hint="name it as `module:Class`, in a module that is installed or on PYTHONPATH",
            ) from error

    def apply(self, logits: Tensor, states: Mapping[int, SamplingState]) -> None:
        for state in states.values():
            if state.sampling.custom and not (state.output or state.failure):
                self._validate(state)
        row_of = {state: row for row, state in states.items() if state.sampling.custom and not state.failure}
        if not row_of:
            return
        try:
            self._apply(logits, row_of)
        except Exception as error:
            # What it holds is now in doubt, so a new one takes its place, and meets half the requests at a time.
            self._processor, self._rows = self._class(*self._arguments), []
            suspects = list(row_of.items())
            if len(suspects) == 1:
                self._blame(suspects[0][0], error)
                return
            for half in (suspects[::2], suspects[1::2]):
                self.apply(logits, {row: state for state, row in half})

    def _validate(self, state: SamplingState) -> None:
        try:
            self._class.validate_params(_params_of(state))
        except ValueError as error:
            state.failure, state.is_refused = str(error) or f"{self._name} refuses the request", True
        except Exception as error:
            self._blame(state, error)

    def _apply(self, logits: Tensor, row_of: Mapping[SamplingState, int]) -> None:
        self._processor.update_state(self._seat(row_of))
        index = upload([row_of[state] for state in self._rows], logits.device, np.int64)
        given = logits.index_select(0, index)
        temperatures = [(self.is_argmax_invariant and state.sampling.temperature) or 1.0 for state in self._rows]
        scale = upload(temperatures, logits.device, np.float32)[:, None]
        result = self._processor.apply(given.div_(scale))
        if not isinstance(result, Tensor) or result.shape != given.shape:
            raise TypeError(f"`apply` must return a tensor of shape {list(given.shape)}")
        result = result.to(logits).clamp(max=_HIGHEST).mul_(scale)
        result[:, self._num_token_ids :].fill_(-torch.inf)
        logits.index_copy_(0, index, result)

    def _seat(self, states: Mapping[SamplingState, int]) -> BatchUpdate | None:
        """Newcomers take the rows of those that left, and the last rows then move into any gaps."""
        rows, seated = self._rows, set(self._rows)
        gaps = [row for row, state in enumerate(rows) if state not in states]
        added, moved = [], []
        for state in states:
            if state not in seated:
                row = gaps.pop(0) if gaps else len(rows)
                rows[row : row + 1] = [state]
                added.append((row, _params_of(state), list(state.job.prompt), state.output))
        movers = [row for row in range(len(states), len(rows)) if rows[row] in states]
        for source, target in zip(movers, gaps, strict=False):
            rows[target] = rows[source]
            moved.append((source, target, MoveDirectionality.UNIDIRECTIONAL))
        del rows[len(states) :]
        return BatchUpdate(len(rows), gaps, added, moved) if added or gaps else None

    def _blame(self, state: SamplingState, error: Exception) -> None:
        state.failure = f"the logits processor {self._name} failed on this request: {error!r}"


def _params_of(state: SamplingState) -> SamplingParams:
    assert state.sampling.custom is not None
    return msgpack.decode(state.sampling.custom, type=SamplingParams)
