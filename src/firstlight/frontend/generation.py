"""A request in the front: its choices, and their text as it grows."""

from collections.abc import Collection
from dataclasses import dataclass, field

from firstlight.exceptions import EngineError, FirstlightError, ValidationError
from firstlight.frontend.detokenizer import Detokenizer, StopFilter
from firstlight.frontend.prompts import Prompt
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.lora.request import LoRARequest
from firstlight.plan import Adapter, Job, Scores, SpeechRules, Update
from firstlight.sampling_params import RepetitionDetectionParams, SamplingParams
from firstlight.thinking import ThinkingTracker


@dataclass(frozen=True)
class Handling:
    """What a way in adds to a request, beyond its prompt and sampling parameters."""

    priority: int = 0
    grammar: str | None = None  # in place of the parameters' own structured output
    markers: Collection[str] = ()  # special tokens that a parser needs to see
    speech: SpeechRules | None = None
    adapter: Adapter | None = None


@dataclass
class Output:
    """All that a choice has produced, or what one step added to it."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    error: FirstlightError | None = None
    pooled: bytes = b""  # as in `Update`
    pieces: list["Output"] = field(default_factory=list, compare=False)  # what a step added, token by token

    def extend(self, delta: "Output") -> None:
        self.text += delta.text
        self.token_ids += delta.token_ids
        self.scores += delta.scores
        self.pooled += delta.pooled
        self.finish_reason, self.stop_reason, self.error = delta.finish_reason, delta.stop_reason, delta.error


class Generation:
    """One prompt and its `n` choices. Each choice is a job of its own in the engine."""

    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams,
        jobs: list[Job],
        tokenizer: Tokenizer | None,
        markers: Collection[str],
    ) -> None:
        self.prompt = prompt
        self.params = params
        self.prompt_scores: list[Scores] | None = None
        self.lora_request: LoRARequest | None = None  # by which a Python caller named its adapter
        self.num_cached_tokens = 0
        self.replica = 0  # the one that it was submitted to
        self.choices = [Choice(self, index, job, tokenizer, markers) for index, job in enumerate(jobs)]


class Choice:
    def __init__(
        self, generation: Generation, index: int, job: Job, tokenizer: Tokenizer | None, markers: Collection[str]
    ) -> None:
        params, prompt = generation.params, generation.prompt
        self.generation = generation
        self.index = index
        self.job = job
        self.output = Output()
        self.num_cached_tokens = 0
        self.started_at: float | None = None  # when the engine first worked on it, by time.monotonic
        self.thinking = ThinkingTracker(prompt.thinking) if prompt.thinking else None
        self._tokenizer = tokenizer
        self._eos_token_id = tokenizer.eos_token_id if tokenizer and not params.ignore_eos else None
        self._stops = StopFilter(params.stop or (), include=params.include_stop_str_in_output)
        self._detokenizer = None
        if tokenizer and params.detokenize:
            self._detokenizer = Detokenizer(
                tokenizer,
                prompt.token_ids if prompt.continued else (),
                skip_special=params.skip_special_tokens,
                space_special=params.spaces_between_special_tokens,
                keep=markers,
            )

    def apply(self, update: Update) -> Output:
        """Takes in the engine's update, and returns what it adds."""
        if not self.output.token_ids:
            self.num_cached_tokens, self.started_at = update.num_cached_tokens, update.started_at
            if self.index == 0:
                self.generation.prompt_scores = update.prompt_scores
                self.generation.num_cached_tokens = update.num_cached_tokens
        delta = Output()
        if update.pooled:
            self.output.extend(delta := Output(finish_reason=update.finish_reason, pooled=update.pooled))
        if update.error is not None:
            delta.finish_reason = "error"
            delta.error = ValidationError(update.error) if update.refused else EngineError(update.error)
            self.output.extend(delta)
        for count, token_id in enumerate(update.token_ids, 1):
            step = self._add_token(token_id, update.finish_reason if count == len(update.token_ids) else None)
            step.scores = (update.scores or [])[count - 1 : count]
            self.output.extend(step)
            delta.extend(step)
            delta.pieces.append(step)
            if step.finish_reason:
                break
        return delta

    def _add_token(self, token_id: int, finish_reason: str | None) -> Output:
        params, step = self.generation.params, Output(token_ids=[token_id], finish_reason=finish_reason)
        if finish_reason == "stop" and token_id != self._eos_token_id:
            step.stop_reason = token_id
        may_stop = len(self.output.token_ids) >= params.min_tokens
        if may_stop and not finish_reason and _is_looping(self.output.token_ids, token_id, params.repetition_detection):
            step.finish_reason = "repetition"
        if self.thinking and self._tokenizer:
            self.thinking.push(self._tokenizer.token_bytes(token_id))
        if self._detokenizer is None:
            return step
        text = self._detokenizer.push(token_id) if params.include_stop_str_in_output or finish_reason != "stop" else ""
        step.text = self._stops.push(
            text + (self._detokenizer.flush() if step.finish_reason else ""), may_stop=may_stop
        )
        if self._stops.matched is not None:
            step.finish_reason, step.stop_reason = "stop", self._stops.matched
        if step.finish_reason:
            step.text += self._stops.flush()
        return step


def _is_looping(earlier: list[int], latest: int, limits: RepetitionDetectionParams | None) -> bool:
    if limits is None:
        return False
    for size in range(max(1, limits.min_pattern_size), limits.max_pattern_size + 1):
        length = size * limits.min_count
        if length > len(earlier) + 1:
            break
        if earlier[-size] == latest and (tail := [*earlier[1 - length :], latest])[size:] == tail[:-size]:
            return True
    return False
