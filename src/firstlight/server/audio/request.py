"""The fields of a request to transcribe or translate."""

from collections.abc import Mapping
from typing import Any

from firstlight.exceptions import ValidationError
from firstlight.frontend.transcription import Order, Task, Transcription
from firstlight.log import quote
from firstlight.readers import Integer, Maybe, OneOf, read_field
from firstlight.sampling_params import SamplingParams
from firstlight.server.requests import Request
from firstlight.server.wire import Json

PLAIN_FORMATS = ("json", "text")
FORMATS = (*PLAIN_FORMATS, "verbose_json", "diarized_json", "srt", "vtt")
_LISTS = ("timestamp_granularities", "include", "known_speaker_names", "known_speaker_references", "languages")
_SAMPLING = ("top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty")


def gather_fields(form: Mapping[str, list[str]]) -> Json:
    """A list is spelled `name[]` once for each item, and an object `name[key]`. An empty value counts as absent."""
    fields: Json = {}
    for spelled, values in form.items():
        name, given = spelled.partition("[")[0], [value for value in values if value]
        if given:
            fields[name] = fields.get(name, []) + given if name in _LISTS else given[-1]
    return fields


class AudioRequest(Request, kw_only=True):
    language: str | None = None
    prompt: str = ""
    response_format: str = "json"
    timestamp_granularities: list[str] = []  # noqa: RUF012
    stream: bool = False
    stream_include_usage: bool = False
    stream_continuous_usage_stats: bool = False

    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    max_completion_tokens: int | None = None  # for each window

    # Known so that they can be refused, unless they ask for what is done anyway.
    n: int = 1
    to_language: str = "en"
    chunking_strategy: str = "auto"
    use_beam_search: bool = False
    include: Any = None
    hotwords: Any = None
    keywords: Any = None
    languages: Any = None
    known_speaker_names: Any = None
    known_speaker_references: Any = None
    vllm_xargs: Any = None

    def order(self, task: Task, model: type[Transcription], defaults: Json) -> Order:
        """Whatever the server's defaults for sampling, the protocol's temperature is 0."""
        self._check(model)
        given = {name: getattr(self, name) for name in _SAMPLING}
        given["max_tokens"] = read_field("max_completion_tokens", Maybe(Integer(1)), self.max_completion_tokens)
        sampling: Json = {"max_tokens": None, **defaults, "temperature": self.temperature}
        sampling |= {name: value for name, value in given.items() if value is not None}
        return Order(
            task,
            SamplingParams(**sampling),
            self.language and self.language.lower(),
            self.prompt,
            is_timed=self.response_format not in PLAIN_FORMATS,
            is_scored=self.response_format == "verbose_json",
        )

    def _check(self, model: type[Transcription]) -> None:
        self.refuse("use_beam_search", "include", "hotwords", "keywords", "languages", "vllm_xargs")
        self.refuse("known_speaker_names", "known_speaker_references")
        read_field("response_format", OneOf(*FORMATS), self.response_format)
        for name, only in (("n", 1), ("to_language", "en"), ("chunking_strategy", "auto")):
            if (value := getattr(self, name)) != only:
                raise ValidationError(f"`{name}` is {quote(value)}, and only {quote(only)} is supported", param=name)
        for granularity in set(self.timestamp_granularities) - {"segment"}:
            raise ValidationError(
                f"`timestamp_granularities` has {quote(granularity)}, and only 'segment' is supported",
                param="timestamp_granularities",
            )
        if self.timestamp_granularities and self.response_format in PLAIN_FORMATS:
            raise ValidationError(
                f"`timestamp_granularities` is set, and `{self.response_format}` has no place for times",
                param="timestamp_granularities",
                hint="set `response_format` to `verbose_json`",
            )
        if self.response_format == "diarized_json" and not model.tells_speakers_apart:
            raise ValidationError(
                "`response_format` is `diarized_json`, and this model does not tell speakers apart",
                param="response_format",
                hint="ask for `verbose_json`",
            )
        if self.stream and self.response_format not in PLAIN_FORMATS:
            raise ValidationError(
                f"`{self.response_format}` cannot be streamed", param="stream", hint="ask for `json` or `text`"
            )
        if self.stream_include_usage and not self.stream:
            raise ValidationError("`stream_include_usage` needs `stream` to be true", param="stream_include_usage")
