"""One sequence's sampling: what is done to its logits, and its random draws.

All of it follows from the job and the tokens so far, so a resumed job goes on as it would have.
"""

import hashlib
import struct
from array import array
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from firstlight.kernels.interface import Draw
from firstlight.plan import Job, Scores
from firstlight.worker.constraint import Constraint

TokenIds = NDArray[np.int64]


class SamplingState:
    def __init__(self, job: Job, constraint: Constraint | None) -> None:
        self.job = job
        self.constraint = constraint
        self.sampling = job.sampling
        self.output: list[int] = []
        self.prompt_scores: list[Scores] = []
        self.has_ended = False
        self.failure: str | None = None  # of an encoding that it was given, or of a logits processor
        self.is_refused = False  # the failure is its own doing
        # The different tokens of the output and their counts, as arrays that a step can copy whole.
        self._produced, self._counts = array("q"), array("f")
        self._index_of: dict[int, int] = {}
        for token_id in job.output:
            self._count(token_id)

    def append(self, token_id: int) -> None:
        self._count(token_id)
        if self.constraint is not None:
            self.constraint.append(token_id)

    def draw(self, ahead: int = 0) -> Draw:
        """For its next token, or one so many later. The random number depends on the seed and the position alone."""
        sampling = self.sampling
        if sampling.temperature == 0:
            return Draw(0.0)
        key = struct.pack("<Qq", sampling.seed, len(self.job.prompt) + len(self.output) + ahead)
        bits = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")
        return Draw(sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p, (bits >> 11) / 2**53)

    @cached_property
    def edits_logits(self) -> bool:
        s = self.sampling
        penalised = s.repetition_penalty != 1 or self.penalises_frequency
        return bool(penalised or s.allowed_token_ids or s.bad_sequences or s.min_tokens or s.logit_bias or s.speech)

    @cached_property
    def is_plain(self) -> bool:
        """Its token is drawn from the logits as they are, and nothing else is wanted of them."""
        is_edited = self.edits_logits or self.constraint is not None or self.sampling.custom is not None
        return not is_edited and self.sampling.logprobs is None

    @cached_property
    def penalises_frequency(self) -> bool:
        return bool(self.sampling.frequency_penalty or self.sampling.presence_penalty)

    @cached_property
    def allowed(self) -> TokenIds:
        return np.array(self.sampling.allowed_token_ids, np.int64)

    @cached_property
    def bias(self) -> tuple[TokenIds, NDArray[np.float32]]:
        bias = self.sampling.logit_bias or {}
        return np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)

    def banned(self) -> TokenIds:
        banned = [
            tokens[-1]
            for tokens in self.sampling.bad_sequences or ()
            if len(tokens) == 1 or self.output[1 - len(tokens) :] == tokens[:-1]
        ]
        if len(self.output) < self.sampling.min_tokens:
            banned += self.sampling.stop_token_ids
        if speech := self.sampling.speech:
            banned += speech.suppressed if self.output else speech.suppressed + speech.suppressed_first
        return np.array(banned, np.int64)

    def seen(self) -> TokenIds:
        """Those of the prompt and those of the output. One in both comes twice."""
        return np.concatenate([self._prompt_tokens, self.produced()])

    def produced(self) -> TokenIds:
        return np.array(self._produced)

    def frequency_penalties(self) -> NDArray[np.float32]:
        """For each of `produced`, with the penalty for presence."""
        penalties = np.array(self._counts, np.float32)
        penalties *= self.sampling.frequency_penalty
        penalties += self.sampling.presence_penalty
        return penalties

    def _count(self, token_id: int) -> None:
        self.output.append(token_id)
        if (index := self._index_of.setdefault(token_id, len(self._produced))) == len(self._produced):
            self._produced.append(token_id)
            self._counts.append(0)
        self._counts[index] += 1

    @cached_property
    def _prompt_tokens(self) -> TokenIds:
        return np.array(list(set(self.job.prompt)), np.int64)
