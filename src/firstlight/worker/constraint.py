"""Which tokens a grammar and a thinking budget allow next."""

import functools
import math
from contextlib import suppress

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from torch import Tensor

from firstlight.config.engine_config import EngineConfig
from firstlight.config.guidance import load_grammar_tokenizer, new_matcher
from firstlight.exceptions import ValidationError
from firstlight.kernels.transfers import upload
from firstlight.plan import Job
from firstlight.thinking import ThinkingTracker

Bits = NDArray[np.uint8]  # one for each token, the lowest first
# For each byte of those, the most that its eight logits may be.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)
# llguidance holds the GIL while it builds its tokenizer, which stops every stream: for 2 s with 248,320 tokens on a
# Zen 5. That time and its 190 MiB are little beside a checkpoint of this size, which therefore pays them at the start.
_LARGE_CHECKPOINT_BYTES = 8 * 2**30


def _allow(allowed: Bits, token_id: int) -> None:
    allowed[token_id // 8] |= 1 << token_id % 8


def _keep_only(logits: Tensor, allowed: Bits) -> None:
    if logits.device.type == "cpu":  # where `masked_fill_` branches on each token, and takes five to ten times as long
        row = logits.numpy()
        np.fmin(row, _CEILINGS.take(allowed, axis=0).ravel()[: len(row)], out=row)
    else:
        banned = np.unpackbits(~allowed, count=len(logits), bitorder="little").view(np.bool_)
        logits.masked_fill_(upload(banned, logits.device), -math.inf)


class Constraint:
    def __init__(self, job: Job, tokenizer: LLTokenizer, matcher: LLMatcher | None) -> None:
        self._tokenizer = tokenizer
        self._matcher = matcher
        self._thinking = job.sampling.thinking
        self._tracker = ThinkingTracker(self._thinking) if self._thinking else None
        self._forced: list[int] = []
        self._look_ahead()
        for token_id in job.output:
            self.append(token_id)

    @property
    def error(self) -> str | None:
        if self._matcher is None or not self._matcher.is_error():
            return None
        return f"the grammar cannot be followed further: {self._matcher.get_error().splitlines()[0]}"

    def mask(self, logits: Tensor) -> None:
        if self._forced:
            allowed = np.zeros(-(-len(logits) // 8), np.uint8)
            _allow(allowed, self._forced[0])
        elif self._matcher is None:
            return
        elif self._state == "open":  # anything but an end without an answer
            logits.index_fill_(0, upload(self._tokenizer.eos_tokens, logits.device, np.int64), -math.inf)
            return
        else:
            allowed = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.uint8)
            if self._thinking and self._state == "undecided":
                _allow(allowed, self._tokens(self._thinking.start)[0])
        _keep_only(logits, allowed)

    def append(self, token_id: int) -> None:
        if self._forced:
            del self._forced[0]
        elif self._matcher is not None and self._state != "open":
            opening = self._tokens(self._thinking.start) if self._thinking and self._state == "undecided" else []
            if opening[:1] == [token_id] and not self._matcher.validate_tokens([token_id]):
                self._forced = opening[1:]
            else:
                self._matcher.consume_token(token_id)
                self._tracker = None  # the answer has begun
        if self._tracker is not None:
            self._tracker.push(self._tokenizer.decode_bytes([token_id]))
            self._look_ahead()

    @property
    def _state(self) -> str:
        return self._tracker.state if self._tracker else "closed"

    def _look_ahead(self) -> None:
        thinking, tracker = self._thinking, self._tracker
        if thinking is None or tracker is None or tracker.state != "open" or self._forced:
            return
        if self._matcher is not None and tracker.tail.endswith(thinking.end[:-1].encode()):
            self._forced = self._tokens(thinking.end[-1])  # a longer token would slip text past the grammar
        elif thinking.budget is not None and tracker.num_tokens >= thinking.budget:
            self._forced = self._tokens(thinking.end)

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.tokenize_str(text, parse_special=True)


class ConstraintCompiler:
    """Slow, so it is called off the engine's step. Requests that share a grammar compile it once."""

    def __init__(self, config: EngineConfig) -> None:
        self._matcher = functools.lru_cache(maxsize=16)(self._compile)
        self._load_tokenizer = functools.cache(functools.partial(load_grammar_tokenizer, config))
        if config.weights.stored_bytes >= _LARGE_CHECKPOINT_BYTES and config.spec.pooling is None:
            with suppress(ValidationError):  # the request that needs it will be told
                self._load_tokenizer()

    def build(self, job: Job) -> Constraint:
        grammar = job.sampling.grammar
        constraint = Constraint(job, self._load_tokenizer(), self._matcher(grammar).deep_copy() if grammar else None)
        if constraint.error is not None:
            raise ValidationError(constraint.error)
        return constraint

    def _compile(self, grammar: str) -> LLMatcher:
        return new_matcher(self._load_tokenizer(), grammar)
