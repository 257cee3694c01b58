"""How the tokens of one request are chosen, and when it stops."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from firstlight.exceptions import ValidationError
from firstlight.readers import Boolean, Integer, ListOf, Maybe, Number, Reader, Text, read_field

MAX_N = 16384
MAX_BEAM_WIDTH = 256
LENGTH_PENALTY = Number(-10, 10)
_MAX_TOKEN_IDS = 2**20  # more than any vocabulary has
_LOWEST_TEMPERATURE = 0.01  # lower ones could overflow the logits


class RequestOutputKind(Enum):
    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class _Biases(Reader):
    expects = "a mapping from token ids to numbers"

    def read(self, value: object) -> dict[int, float]:
        if not isinstance(value, Mapping) or len(value) > _MAX_TOKEN_IDS:
            raise ValueError
        biases = {}
        for token, bias in value.items():
            token_id = Integer().parse(token) if isinstance(token, str) else Integer().read(token)
            infinite = isinstance(bias, float) and abs(bias) == float("inf")
            biases[token_id] = min(100.0, max(-100.0, bias if infinite else Number().read(bias)))
        return biases


_TOKEN_IDS = Maybe(ListOf(Integer(), _MAX_TOKEN_IDS))
_READERS: dict[str, Reader] = {
    "n": Integer(1, MAX_N),
    "presence_penalty": Number(-2, 2),
    "frequency_penalty": Number(-2, 2),
    "repetition_penalty": Number(0, above=True),
    "temperature": Number(0, 2),
    "top_p": Number(0, 1, above=True),
    "top_k": Integer(-1),
    "min_p": Number(0, 1),
    "seed": Maybe(Integer(-(2**63))),
    "stop": Maybe(ListOf(Text(4096))),
    "stop_token_ids": _TOKEN_IDS,
    "ignore_eos": Boolean(),
    "max_tokens": Maybe(Integer(1)),
    "min_tokens": Integer(),
    "logprobs": Maybe(Integer(-1)),
    "prompt_logprobs": Maybe(Integer(-1)),
    "logprob_token_ids": Maybe(ListOf(Integer(), 128)),
    "detokenize": Boolean(),
    "skip_special_tokens": Boolean(),
    "spaces_between_special_tokens": Boolean(),
    "include_stop_str_in_output": Boolean(),
    "logit_bias": Maybe(_Biases()),
    "allowed_token_ids": _TOKEN_IDS,
    "bad_words": Maybe(ListOf(Text(1024), 4096)),
    "thinking_token_budget": Maybe(Integer(-1)),
}


@dataclass
class StructuredOutputsParams:
    """The form that the output must take. Set exactly one of the first six fields."""

    json: Any = None  # a JSON schema: a dict, its text, or a pydantic class
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        for name in ("regex", "grammar", "structural_tag", "whitespace_pattern"):
            read_field(f"structured_outputs.{name}", Maybe(Text()), getattr(self, name))
        for name in ("json_object", "disable_any_whitespace", "disable_additional_properties"):
            read_field(f"structured_outputs.{name}", Maybe(Boolean()), getattr(self, name))
        self.choice = read_field("structured_outputs.choice", Maybe(ListOf(Text(), 2**16)), self.choice)
        forms = [self.regex, self.choice, self.grammar, self.json_object, self.structural_tag]
        if sum(map(bool, forms)) + (self.json is not None) != 1:
            raise ValidationError(
                "`structured_outputs` needs exactly one of `json`, `regex`, `choice`, `grammar`, `json_object` "
                "and `structural_tag`",
                param="structured_outputs",
            )

    @property
    def is_json(self) -> bool:
        return self.json is not None or bool(self.json_object)


@dataclass
class RepetitionDetectionParams:
    """Ends the output once a run of so many tokens has come `min_count` times in a row."""

    max_pattern_size: int = 0  # 0: off
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        read_field("repetition_detection.max_pattern_size", Integer(0, 1024), self.max_pattern_size)
        read_field("repetition_detection.min_pattern_size", Integer(0, self.max_pattern_size), self.min_pattern_size)
        read_field("repetition_detection.min_count", Integer(2 if self.max_pattern_size else 0), self.min_count)


@dataclass
class SamplingParams:
    """vLLM's sampling parameters, checked at construction. docs/sampling.md describes each."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    extra_args: dict[str, Any] | None = None
    thinking_token_budget: int | None = None
    repetition_detection: RepetitionDetectionParams | None = None

    def __post_init__(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is True:
                setattr(self, name, 1)
        for name, reader in _READERS.items():
            setattr(self, name, read_field(name, reader, getattr(self, name)))
        self.stop = self.stop or []
        self.stop_token_ids = self.stop_token_ids or []
        self.bad_words = self.bad_words or []
        if self.seed == -1:
            self.seed = None
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        if self.temperature > 0:
            self.temperature = max(self.temperature, _LOWEST_TEMPERATURE)
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.n > 1 and self.temperature == 0:
            raise ValidationError(
                f"`n` must be 1 when `temperature` is 0, not {self.n}: every choice would be the same", param="n"
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValidationError(
                f"`min_tokens` ({self.min_tokens}) exceeds `max_tokens` ({self.max_tokens})", param="min_tokens"
            )
        if self.stop and not self.detokenize:
            raise ValidationError("`stop` matches text, so it needs `detokenize=True`", param="stop")
        if self.allowed_token_ids == []:
            raise ValidationError("`allowed_token_ids` is empty", param="allowed_token_ids")
        for name, kind in (
            ("structured_outputs", StructuredOutputsParams),
            ("repetition_detection", RepetitionDetectionParams),
        ):
            if not isinstance(getattr(self, name), kind | None):
                raise ValidationError(f"`{name}` must be a {kind.__name__}", param=name)
        if not isinstance(self.extra_args, dict | None):
            raise ValidationError("`extra_args` must be a dict", param="extra_args")

    def clone(self) -> "SamplingParams":
        """A copy with lists of its own. Fields changed since construction are checked again."""
        return replace(self)


@dataclass
class BeamSearchParams:
    """For `LLM.beam_search`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # it changes nothing, as in vLLM: beams are ranked by the model's own logprobs
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        self.beam_width = read_field("beam_width", Integer(1, MAX_BEAM_WIDTH), self.beam_width)
        self.max_tokens = read_field("max_tokens", Integer(1), self.max_tokens)
        self.length_penalty = read_field("length_penalty", LENGTH_PENALTY, self.length_penalty)
