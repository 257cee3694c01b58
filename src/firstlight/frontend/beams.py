"""Beam search, as rounds of ordinary jobs.

Each beam is a job that resumes from the beam's tokens and scores the next. The prefix cache spares it all but its last
block, a grammar is rebuilt as for any job that resumes, and the engine needs to know nothing of beams.
"""

import heapq
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec import structs

from firstlight.config.engine_config import EngineConfig
from firstlight.engine.replicas import Replicas
from firstlight.exceptions import FirstlightError, ValidationError
from firstlight.frontend.generation import Generation
from firstlight.plan import FinishReason, Job, Scores, TokenScore, Update
from firstlight.readers import Integer, read_field
from firstlight.sampling_params import MAX_BEAM_WIDTH, SamplingParams

# Beams are ranked by the model's own logprobs, which none of these would change.
_UNUSABLE = (
    *("stop", "min_tokens", "presence_penalty", "frequency_penalty", "logit_bias", "allowed_token_ids", "bad_words"),
    *("logprob_token_ids", "thinking_token_budget", "repetition_detection", "extra_args"),
)
# Each is one more score for every beam to fetch and rank, on the thread that delivers all requests' tokens.
_MAX_STOP_TOKENS = 256


def check_beam_search(params: SamplingParams, config: EngineConfig) -> None:
    read_field("n", Integer(1, MAX_BEAM_WIDTH), params.n)
    unusable = [name for name in _UNUSABLE if getattr(params, name)]
    unusable += ["repetition_penalty"] * (params.repetition_penalty != 1)
    unusable += ["prompt_logprobs"] * (params.prompt_logprobs is not None)
    for name in unusable:
        raise ValidationError(f"`{name}` cannot go with beam search", param=name)
    if (count := len(params.stop_token_ids or ())) > _MAX_STOP_TOKENS:
        message = f"`stop_token_ids` has {count} tokens, and the limit for beam search is {_MAX_STOP_TOKENS}"
        raise ValidationError(message, param="stop_token_ids")
    if config.logprobs_mode != "raw_logprobs":
        raise ValidationError(
            f"beam search ranks by raw logprobs, and `--logprobs-mode` is {config.logprobs_mode}",
            param="use_beam_search",
            hint="start without `--logprobs-mode`",
        )


@dataclass(frozen=True)
class _Beam:
    """Its last token, and the beam that it grew from. The first has neither."""

    parent: "_Beam | None" = None
    scores: Sequence[TokenScore] = ()  # of that token, then of the likeliest in its place
    logprob: float = 0.0
    length: int = 0
    finish_reason: FinishReason = "length"

    def positions(self) -> list[Scores]:
        beam, positions = self, []
        while beam.parent is not None:
            positions.append(list(beam.scores))
            beam = beam.parent
        return positions[::-1]

    def token_ids(self) -> list[int]:
        return [scores[0].token_id for scores in self.positions()]


class BeamSearch:
    def __init__(self, engine: Replicas, job: Job, width: int, length_penalty: float, num_token_ids: int) -> None:
        """`job` is the request as a single sequence."""
        self._engine, self._job = engine, job
        self._width, self._length_penalty, self._num_token_ids = width, length_penalty, num_token_ids
        self._num_candidates = max(2 * width, width + len(job.sampling.stop_token_ids))
        self._finished: list[_Beam] = []  # the best so far, best first
        self._round: dict[int, _Beam] = {}  # by job id
        self._answers: dict[int, Scores] = {}
        self._first: Update | None = None
        self._on_end: Callable[[list[Update]], None] | None = None
        self._lock = threading.Lock()  # a round's jobs may be moved between replicas, which each have a thread

    def start(self, on_end: Callable[[list[Update]], None]) -> int:
        """Returns its replica. `on_end` gets `width` whole outputs, best first; with fewer, the last is repeated."""
        self._on_end = on_end
        return self._submit([_Beam()])

    def cancel(self) -> None:
        with self._lock:
            self._on_end, job_ids = None, list(self._round)
        self._engine.abort(job_ids)

    def _submit(self, beams: list[_Beam]) -> int:
        sampling = self._job.sampling
        logprobs = min(max(self._num_candidates, sampling.logprobs or 0), self._num_token_ids)
        sampling = structs.replace(
            sampling, max_tokens=beams[0].length + 1, temperature=0.0, logprobs=logprobs, custom=None
        )
        self._round, self._answers = {self._engine.new_id(): beam for beam in beams}, {}
        job = partial(structs.replace, self._job, sampling=sampling)
        jobs = [job(id=job_id, output=beam.token_ids()) for job_id, beam in self._round.items()]
        return self._engine.submit([[(each, self._on_update) for each in jobs]])[0]

    def _on_update(self, update: Update) -> None:
        if update.error is not None:
            return self._end([update])
        assert update.scores is not None
        with self._lock:
            self._first = self._first or update
            self._answers[update.job_id] = update.scores[0][1:]
            if self._on_end is None or len(self._answers) < len(self._round):
                return None
        if not (beams := self._grow()):
            return self._end([self._as_update(beam) for beam in self._finished])
        try:
            self._submit(beams)
        except FirstlightError as error:
            self._end([Update(self._job.id, finish_reason="error", error=str(error))])
        return None

    def _grow(self) -> list[_Beam]:
        """The next round's beams. There are none once no beam can end among the best."""
        sampling, growing, ended = self._job.sampling, [], []
        for job_id, beam in self._round.items():
            scores = self._answers[job_id]
            shown = scores[: sampling.logprobs or 0]
            for score in scores[: self._num_candidates]:
                if score.logprob > -math.inf and score.token_id < self._num_token_ids:
                    grown = partial(_Beam, beam, (score, *shown), beam.logprob + score.logprob, beam.length + 1)
                    if score.token_id in sampling.stop_token_ids:
                        ended.append(grown("stop"))
                    else:
                        growing.append(grown())
        growing = heapq.nlargest(self._width, growing, key=self._merit)
        if growing and growing[0].length == sampling.max_tokens:
            ended, growing = ended + growing, []
        self._finished = heapq.nlargest(self._width, self._finished + ended, key=self._merit)
        if growing and len(self._finished) == self._width:
            best = growing[0]  # its logprob can only fall
            hope = max(self._scaled(best.logprob, length) for length in (best.length, sampling.max_tokens))
            if hope <= self._merit(self._finished[-1]):
                return []
        return growing

    def _merit(self, beam: _Beam) -> float:
        return self._scaled(beam.logprob, beam.length - (beam.finish_reason == "stop"))

    def _scaled(self, logprob: float, length: int) -> float:
        """As in vLLM, the length counts the prompt, and not the token that ends the output."""
        return logprob / math.pow(len(self._job.prompt) + length, self._length_penalty)

    def _as_update(self, beam: _Beam) -> Update:
        assert self._first is not None
        scores = None if self._job.sampling.logprobs is None else beam.positions()
        return structs.replace(self._first, token_ids=beam.token_ids(), scores=scores, finish_reason=beam.finish_reason)

    def _end(self, updates: list[Update]) -> None:
        with self._lock:
            on_end, self._on_end = self._on_end, None
        updates = updates or [Update(self._job.id, finish_reason="error", error="no beam has a token to go on with")]
        if on_end is not None:
            on_end(updates + updates[-1:] * (self._width - len(updates)))


class BeamGeneration(Generation):
    """Its choices' own jobs never run. Each gets one of the search's results, in a single update."""

    search: BeamSearch
