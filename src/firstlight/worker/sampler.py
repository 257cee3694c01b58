"""From rows of logits to tokens and logprobs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from firstlight.config.engine_config import EngineConfig
from firstlight.kernels.interface import ALL_MASKED, NOT_FINITE, Draw, Kernels
from firstlight.kernels.transfers import Fence, download, upload
from firstlight.plan import Scores, Update
from firstlight.worker.edits import edit_logits
from firstlight.worker.processors import Processor
from firstlight.worker.sampling_state import SamplingState
from firstlight.worker.scores import PendingScores

_FAILURES = {
    NOT_FINITE: "the model's logits are NaN or infinite: its weights are damaged, or values overflow "
    "float16 (try `--dtype bfloat16 --kv-cache-dtype bfloat16`)",
    ALL_MASKED: "no token is left to choose: between them, `allowed_token_ids`, `bad_words`, `min_tokens` "
    "and any structured output rule out all",
}
_NOT_FINITE_WITH_MEDIA = f"the encoder failed on this request's media, or {_FAILURES[NOT_FINITE]}"


class _Wanted(NamedTuple):
    """Logprobs beside that of the token drawn."""

    top: int
    also: tuple[int, ...]


class Drawn:
    """Tokens on their way from the device."""

    def __init__(
        self, states: Mapping[int, SamplingState], token_ids: Tensor, scores: list[tuple[list[int], PendingScores]]
    ) -> None:
        """The states are by row, and each of the scores comes with its rows."""
        self.on_device = token_ids
        self._on_host = download(token_ids)
        self._states = states
        self._scores = scores

    def accept(self) -> list[Update]:
        """Gives each state its token. Not before the step has been waited for."""
        token_ids = self._on_host.tolist()
        scores = {row: each for rows, pending in self._scores for row, each in zip(rows, pending.read(), strict=True)}
        states = self._states.items()
        return [accept_token(state, token_ids[row], scores.get(row)) for row, state in states if not state.has_ended]


def accept_token(state: SamplingState, token_id: int, scores: Scores | None) -> Update:
    if state.failure or (token_id == NOT_FINITE and state.job.media):
        return Update(state.job.id, error=state.failure or _NOT_FINITE_WITH_MEDIA, refused=state.is_refused)
    if error := (state.constraint and state.constraint.error) or _FAILURES.get(token_id):
        return Update(state.job.id, error=error, refused=token_id != NOT_FINITE)
    update = Update(state.job.id, [token_id], None if scores is None else [scores])
    if state.sampling.prompt_logprobs is not None and not state.output:
        update.prompt_scores, state.prompt_scores = state.prompt_scores, []
    state.append(token_id)
    return update


class Sampler:
    """It waits for the device only if the rung does."""

    def __init__(self, config: EngineConfig, kernels: Kernels) -> None:
        self._kernels = kernels
        self._num_token_ids = config.vocabulary.size
        self._has_padding = config.vocabulary.size < config.spec.vocab_size
        self._is_on_host = kernels.device.type == "cpu"
        self._processors = [Processor(name, config, kernels.device) for name in config.logits_processors]
        self._scores_raw = config.logprobs_mode.startswith("raw_")
        self._normalises = config.logprobs_mode.endswith("_logprobs")

    def sample(self, logits: Tensor, states: Sequence[SamplingState | None]) -> Drawn:
        """Draws one token for each row; one without a state is of a job that has ended. Overwrites `logits`."""
        by_row = {row: state for row, state in enumerate(states) if state is not None}
        wanted: defaultdict[_Wanted, list[int]] = defaultdict(list)
        for row, state in by_row.items():
            if state.constraint is not None:
                state.constraint.mask(logits[row])
            if (top := state.sampling.logprobs) is not None:
                wanted[_Wanted(top, tuple(state.sampling.logprob_token_ids or ()))].append(row)
        indices = {key: upload(rows, logits.device, np.int64) for key, rows in wanted.items()}
        raw = {key: logits.index_select(0, index) for key, index in indices.items() if self._scores_raw}

        self._mask_padding(logits)
        edit_logits(logits, by_row, self._processors)
        token_ids = self._kernels.draw(logits, [state.draw() if state else Draw(0.0) for state in states])

        scores = []
        for key, index in indices.items():
            scored = raw[key] if self._scores_raw else logits.index_select(0, index)
            chosen = token_ids.index_select(0, index).clamp_(min=0)  # the scores of a failed draw are not used
            scores.append((wanted[key], self._score(scored, chosen, key)))
        return Drawn(by_row, token_ids, scores)

    def sample_now(self, logits: Tensor, states: Sequence[SamplingState | None]) -> list[Update]:
        """As `sample`, but it waits, and gives each state its token."""
        plain = [state for state in states if state is not None and state.is_plain]
        if len(plain) < len(states) or not self._is_on_host:
            drawn = self.sample(logits, states)
            Fence(logits.device).wait()
            return drawn.accept()
        self._mask_padding(logits)
        token_ids = self._kernels.sample(logits, [state.draw() for state in plain])
        return [accept_token(state, token_id, None) for state, token_id in zip(plain, token_ids, strict=True)]

    def score_prompt(self, logits: Tensor, state: SamplingState, positions: range) -> PendingScores:
        token_ids = upload(list(state.job.prompt[positions.start : positions.stop]), logits.device, np.int32)
        return self._score(logits, token_ids, _Wanted(state.sampling.prompt_logprobs or 0, ()))

    def _mask_padding(self, logits: Tensor) -> None:
        if self._has_padding:
            logits[:, self._num_token_ids :].fill_(-math.inf)

    def _score(self, logits: Tensor, token_ids: Tensor, wanted: _Wanted) -> PendingScores:
        return PendingScores(self._kernels, logits, token_ids, *wanted, normalised=self._normalises)
