"""What a custom logits processor is written against: vLLM's interface. Importing it imports no torch."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from firstlight.sampling_params import SamplingParams

if TYPE_CHECKING:
    import torch

    from firstlight.config.vllm_config import VllmConfig

# Takes the output's token ids and a row of logits, or the prompt's ids before those. Returns the row.
RequestLogitsProcessor = Callable[..., Any]
Entry = TypeVar("Entry")


class MoveDirectionality(Enum):
    UNIDIRECTIONAL = auto()
    SWAP = auto()


@dataclass(frozen=True)
class BatchUpdate:
    """How the rows differ from those of the last call. Apply `removed`, then `added`, then `moved`."""

    batch_size: int
    removed: Sequence[int]
    added: Sequence[tuple[int, SamplingParams, list[int], list[int]]]  # row, parameters, prompt, the growing output
    moved: Sequence[tuple[int, int, MoveDirectionality]]  # from, to


class LogitsProcessor(ABC):
    """One object serves all requests. It lives in the engine's process, and is made again when that is."""

    @classmethod  # noqa: B027 (optional)
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        """Raises a `ValueError` to refuse a request."""

    @abstractmethod
    def __init__(self, vllm_config: "VllmConfig", device: "torch.device", is_pin_memory: bool) -> None: ...

    @abstractmethod
    def is_argmax_invariant(self) -> bool:
        """If so, it acts after penalties and temperature. If not, before them."""

    @abstractmethod
    def update_state(self, batch_update: BatchUpdate | None) -> None:
        """Called before each `apply`; with None if the rows are the same."""

    @abstractmethod
    def apply(self, logits: "torch.Tensor") -> "torch.Tensor":
        """Takes and returns [rows, vocabulary], which it may change in place."""


def process_dict_updates(
    req_entries: dict[int, Entry],
    batch_update: BatchUpdate | None,
    new_state: Callable[[SamplingParams, list[int], list[int]], Entry | None],
) -> bool:
    """Keeps a dict by row in step with the batch. `new_state` gives a request's entry, if any. True if it changed."""
    if batch_update is None:
        return False
    before = req_entries.copy()

    def put(row: int, entry: Entry | None) -> None:
        if entry is None:
            req_entries.pop(row, None)
        else:
            req_entries[row] = entry

    for row in batch_update.removed:
        put(row, None)
    for row, params, prompt, output in batch_update.added:
        put(row, new_state(params, prompt, output))
    for source, target, direction in batch_update.moved:
        displaced = req_entries.get(target) if direction is MoveDirectionality.SWAP else None
        put(target, req_entries.get(source))
        put(source, displaced)
    return before.keys() != req_entries.keys() or any(req_entries[row] is not before[row] for row in before)


class AdapterLogitsProcessor(LogitsProcessor):
    """For a processor that looks at one request at a time."""

    def __init__(self, vllm_config: "VllmConfig", device: "torch.device", is_pin_memory: bool) -> None:
        self.req_info: dict[int, Callable[[torch.Tensor], torch.Tensor]] = {}

    @abstractmethod
    def new_req_logits_processor(self, params: SamplingParams) -> RequestLogitsProcessor | None:
        """None leaves the request alone."""

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self.req_info, batch_update, self._bind)

    def apply(self, logits: "torch.Tensor") -> "torch.Tensor":
        for row, process in self.req_info.items():
            logits[row] = process(logits[row])
        return logits

    def _bind(self, params: SamplingParams, prompt: list[int], output: list[int]) -> RequestLogitsProcessor | None:
        if (process := self.new_req_logits_processor(params)) is None:
            return None
        takes_prompt = len(inspect.signature(process).parameters) == 3
        return partial(process, prompt, output) if takes_prompt else partial(process, output)
