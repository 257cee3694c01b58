"""Masks, bias and penalties, in vLLM's order. Each is a few operations, for any number of rows."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from firstlight.kernels.transfers import upload
from firstlight.worker.processors import Processor
from firstlight.worker.sampling_state import SamplingState, TokenIds
from firstlight.worker.timestamps import mask_for_timestamps

_LIMIT = torch.finfo(torch.float32).max / 128  # any penalty is allowed, and temperature must not overflow it
States = Mapping[int, SamplingState]  # by row


class _Entries:
    """Some tokens in each of some rows of the logits."""

    def __init__(self, logits: Tensor, token_ids: Mapping[int, TokenIds]) -> None:
        self._logits = logits
        self._counts = [len(each) for each in token_ids.values()]
        index = [np.repeat(list(token_ids), self._counts), np.concatenate(list(token_ids.values()))]
        self._index = upload(index, logits.device, np.int64).unbind()

    def get(self) -> Tensor:
        return self._logits[self._index]

    def set(self, values: Tensor) -> None:
        self._logits.index_put_(self._index, values)

    def for_each(self, by_row: ArrayLike, dtype: DTypeLike) -> Tensor:
        """A number of each row's, repeated for each of its entries."""
        return upload(np.repeat(by_row, self._counts), self._logits.device, dtype)


def edit_logits(logits: Tensor, states: States, processors: Sequence[Processor] = ()) -> None:
    edited = {row: state for row, state in states.items() if state.edits_logits}
    for edit in (_allow, _ban, _bias) if edited else ():
        edit(logits, edited)
    for processor in processors:
        if not processor.is_argmax_invariant:
            processor.apply(logits, states)
    for edit in (_penalise_repetition, _penalise_frequency, _keep_time) if edited else ():
        edit(logits, edited)
    for processor in processors:
        if processor.is_argmax_invariant:
            processor.apply(logits, states)


def _allow(logits: Tensor, states: States) -> None:
    if allowed := {row: state.allowed for row, state in states.items() if state.sampling.allowed_token_ids}:
        entries = _Entries(logits, allowed)
        kept = entries.get()
        logits.index_fill_(0, upload(list(allowed), logits.device, np.int64), -math.inf)
        entries.set(kept)


def _ban(logits: Tensor, states: States) -> None:
    if banned := {row: token_ids for row, state in states.items() if len(token_ids := state.banned())}:
        _Entries(logits, banned).set(logits.new_full((), -math.inf))


def _bias(logits: Tensor, states: States) -> None:
    if biased := {row: state.bias for row, state in states.items() if state.sampling.logit_bias}:
        entries = _Entries(logits, {row: token_ids for row, (token_ids, _) in biased.items()})
        entries.set(entries.get() + upload(np.concatenate([biases for _, biases in biased.values()]), logits.device))


def _penalise_repetition(logits: Tensor, states: States) -> None:
    if states := {row: state for row, state in states.items() if state.sampling.repetition_penalty != 1}:
        entries = _Entries(logits, {row: state.seen() for row, state in states.items()})
        penalty = entries.for_each([state.sampling.repetition_penalty for state in states.values()], np.float64)
        old = entries.get()
        new = torch.where(old > 0, old / penalty, old * penalty)
        entries.set(torch.where(old.isfinite(), new.clamp(-_LIMIT, _LIMIT).float(), old))


def _penalise_frequency(logits: Tensor, states: States) -> None:
    if states := {row: state for row, state in states.items() if state.output and state.penalises_frequency}:
        entries = _Entries(logits, {row: state.produced() for row, state in states.items()})
        penalties = np.concatenate([state.frequency_penalties() for state in states.values()])
        entries.set(entries.get() - upload(penalties, logits.device))


def _keep_time(logits: Tensor, states: States) -> None:
    for row, state in states.items():
        if state.sampling.speech is not None:
            mask_for_timestamps(logits[row], state.sampling.speech, state.output)
