"""The requests of a benchmark: made up, or read from a file."""

import itertools
import math
from collections.abc import Iterator
from random import Random
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from firstlight.bench.options import DatasetOptions
from firstlight.bench.wording import Prompt, Wording
from firstlight.config.text_files import read_text, user_path
from firstlight.exceptions import ModelError, OptionError
from firstlight.log import logger

# The bounds on ShareGPT's conversations that vLLM keeps, so that figures can be compared.
_LEAST_TOKENS, _MOST_PROMPT_TOKENS, _MOST_TOKENS = 4, 1024, 2048
_MAX_FILE_BYTES = 2**32  # the usual file of ShareGPT is over the limit for other text
_Record = TypeVar("_Record")


class Sample(NamedTuple):
    prompt: Prompt
    num_prompt_tokens: int  # by our count, which stands if the server gives none
    num_output_tokens: int


class _Turn(msgspec.Struct):
    value: str


class _Conversation(msgspec.Struct):
    conversations: list[_Turn] = []


class _Line(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(min_length=1)]
    output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Dataset:
    """It reads its file at once, so that a mistake there is found before a model is loaded."""

    def __init__(self, options: DatasetOptions) -> None:
        self._options = options
        self._rng = Random(options.seed)
        name, path = options.dataset_name, options.dataset_path
        self.is_made_up = name in ("random", "prefix_repetition")
        if self.is_made_up and path:
            raise OptionError(f"the {name} dataset reads no file", hint="pass `--dataset-name sharegpt` or `custom`")
        if not self.is_made_up and not path:
            raise OptionError(f"the {name} dataset needs `--dataset-path`")
        if options.input_len and name != "random":
            raise OptionError(f"`--input-len` is for the random dataset, not for {name}")
        if options.random_range_ratio == 1:  # which meant exact lengths in older recipes
            raise OptionError("`--random-range-ratio` must be below 1", hint="for exact lengths, leave it out")
        if options.custom_output_len == 0:
            raise OptionError("`--custom-output-len` must be positive, or -1 for each line's `output_tokens`")
        self._conversations = _read_records(path, _Conversation) if path and name == "sharegpt" else []
        self._lines = _read_records(path, _Line) if path and name == "custom" else []
        if not options.output_len and options.custom_output_len < 0:
            for number, line in enumerate(self._lines, 1):
                if line.output_tokens is None:
                    hint = "add it, or pass `--custom-output-len` a length"
                    raise OptionError(f"prompt {number} of {path} has no `output_tokens`", hint=hint)

    def samples(self, wording: Wording, *, for_chat: bool = False) -> list[Sample]:
        """A chat's server applies the template itself."""
        options = self._options
        endless = {
            "random": self._random(wording),
            "prefix_repetition": self._with_repeated_prefixes(wording),
            "sharegpt": self._first_turns(wording),
            "custom": self._custom(wording, templated=not (for_chat or options.skip_chat_template)),
        }
        samples = list(itertools.islice(endless[options.dataset_name], options.num_prompts))
        if not samples:
            bounds = f"{_LEAST_TOKENS} to {_MOST_PROMPT_TOKENS} tokens"
            note = f"a conversation needs a question of {bounds}, and an answer" if self._conversations else None
            raise OptionError(f"{options.dataset_path} has no prompt to use", note=note)
        if len(samples) < options.num_prompts and not options.no_oversample:
            line = "%s has only %d prompts, so they are repeated, and a prefix cache will know them"
            logger.warning(line, options.dataset_path, len(samples))
            samples = list(itertools.islice(itertools.cycle(samples), options.num_prompts))
        return samples

    def warm_ups(self, wording: Wording, like: Sample, count: int) -> list[Sample]:
        """They share no text with the samples, which a prefix cache would otherwise have seen."""
        rng, length = Random(f"warm-up {self._options.seed}"), max(1, like.num_prompt_tokens - wording.num_added)
        return [like._replace(prompt=wording.spell(wording.draw(rng, length))) for _ in range(count)]

    def _random(self, wording: Wording) -> Iterator[Sample]:
        options, rng = self._options, self._rng

        def vary(length: int) -> int:
            spread = length * options.random_range_ratio
            return rng.randint(max(1, math.floor(length - spread)), math.ceil(length + spread))

        prefix = wording.draw(rng, options.random_prefix_len)
        while True:
            length = max(1, vary(options.input_len or options.random_input_len) - wording.num_added)
            yield _made_up(
                wording, prefix + wording.draw(rng, length), vary(options.output_len or options.random_output_len)
            )

    def _with_repeated_prefixes(self, wording: Wording) -> Iterator[Sample]:
        options, rng = self._options, self._rng
        count = min(options.prefix_repetition_num_prefixes, options.num_prompts)
        prefixes = [wording.draw(rng, options.prefix_repetition_prefix_len) for _ in range(count)]
        for prefix in self._in_order([prefixes[i * count // options.num_prompts] for i in range(options.num_prompts)]):
            suffix = wording.draw(rng, max(1, options.prefix_repetition_suffix_len - wording.num_added))
            yield _made_up(wording, prefix + suffix, options.output_len or options.prefix_repetition_output_len)

    def _first_turns(self, wording: Wording) -> Iterator[Sample]:
        asked = self._options.output_len or self._options.sharegpt_output_len
        for turns in (each.conversations for each in self._in_order(self._conversations)):
            if len(turns) < 2:
                continue
            num_in, num_out = wording.count(turns[0].value) + wording.num_added, asked or wording.count(turns[1].value)
            fits = _LEAST_TOKENS <= num_in <= _MOST_PROMPT_TOKENS and num_in + num_out <= _MOST_TOKENS
            if fits and (asked or num_out >= _LEAST_TOKENS):
                yield Sample(turns[0].value, num_in, num_out)

    def _custom(self, wording: Wording, *, templated: bool) -> Iterator[Sample]:
        asked = self._options.output_len or max(0, self._options.custom_output_len)
        for line in self._in_order(self._lines):
            text = wording.as_question(line.prompt) if templated else line.prompt
            yield Sample(text, wording.count(text) + wording.num_added, asked or line.output_tokens or 1)

    def _in_order(self, records: list[_Record]) -> list[_Record]:
        return records if self._options.disable_shuffle else self._rng.sample(records, len(records))


def _made_up(wording: Wording, units: list[int], num_output_tokens: int) -> Sample:
    return Sample(wording.spell(units), len(units) + wording.num_added, num_output_tokens)


def _read_records(path: str, shape: type[_Record]) -> list[_Record]:
    """From one JSON list, or from JSON Lines."""
    try:
        text = read_text(user_path(path), _MAX_FILE_BYTES)
    except ModelError as error:
        raise OptionError(error.message, note=error.note, hint=error.hint) from None
    records: list[_Record] = []
    where = path
    try:
        if text.lstrip().startswith("["):
            return msgspec.json.decode(text, type=list[shape], strict=False)  # type: ignore[valid-type]
        for number, line in enumerate(text.split("\n"), 1):
            where = f"line {number} of {path}"
            if line := line.removeprefix("\ufeff").strip():
                records.append(msgspec.json.decode(line, type=shape, strict=False))
    except (msgspec.DecodeError, RecursionError) as error:
        example = '{"prompt": "..."}' if shape is _Line else '{"conversations": [{"value": "..."}, {"value": "..."}]}'
        raise OptionError(f"cannot read {where}", note=str(error), hint=f"a record looks like {example}") from None
    return records
