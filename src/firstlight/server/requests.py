"""What completion and chat requests have in common."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from firstlight.exceptions import ValidationError
from firstlight.frontend.prompts import Tokenization
from firstlight.log import quote
from firstlight.sampling_params import RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
from firstlight.server.wire import Json

_GUIDED = ("json", "regex", "choice", "grammar")
_STRUCTURED_KEYS = [field.name for field in dataclasses.fields(StructuredOutputsParams)]


class Request(msgspec.Struct, kw_only=True):
    model: str | None = None

    def refuse(self, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise ValidationError(f"`{name}` is not supported yet", param=name)


class QueuedRequest(Request, kw_only=True):
    """One that gives the engine work."""

    request_id: str | None = None
    priority: int | None = None
    cache_salt: str | None = None
    user: Any = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None

    def take_headers(self, headers: Mapping[str, str]) -> None:
        self.request_id = headers.get("x-request-id") or self.request_id
        if text := headers.get("x-vllm-priority"):
            try:
                self.priority = int(text)
            except ValueError:
                raise ValidationError(
                    f"X-Vllm-Priority must be an integer, not {quote(text)}", param="priority"
                ) from None

    def check(self) -> None:
        """Refuses what can be refused from the fields alone."""


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(msgspec.Struct):
    schema: Json | bool | None = None
    name: str | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    structures: list[Json] | None = None
    triggers: list[str] | None = None

    def structured(self) -> Json | None:
        if self.type == "json_schema":
            if self.json_schema is None or self.json_schema.schema is None:
                raise ValidationError("`response_format.json_schema.schema` is missing", param="response_format")
            return {"json": self.json_schema.schema}
        if self.type == "structural_tag":
            return {"structural_tag": json.dumps({"structures": self.structures, "triggers": self.triggers})}
        return {"json_object": True} if self.type == "json_object" else None


class SamplingFields(QueuedRequest, kw_only=True):
    """The fields that `SamplingParams` takes under the same name. Null means not given."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    thinking_token_budget: int | None = None
    repetition_detection: RepetitionDetectionParams | None = None


class GenerationRequest(SamplingFields, kw_only=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stream_interval: int | None = None
    echo: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    vllm_xargs: Json | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: Json | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    # Known only so that they can be refused: ignoring one would give a wrong answer.
    best_of: int | None = None
    logits_processors: Any = None
    kv_transfer_params: Any = None

    def check(self) -> None:
        self.refuse("logits_processors", "kv_transfer_params")
        if self.best_of and self.best_of > (self.n or 1):
            raise ValidationError("`best_of` above `n` is not supported", param="best_of")
        if self.stream_options is not None and not self.stream:
            raise ValidationError("`stream_options` needs `stream` to be true", param="stream_options")
        if self.stream and self.prompt_logprobs:
            raise ValidationError("`prompt_logprobs` cannot be streamed", param="prompt_logprobs")

    def sampling_params(self, defaults: Json, **derived: Any) -> SamplingParams:
        """`derived` are fields that the protocol spells its own way."""
        names = SamplingFields.__struct_fields__[len(QueuedRequest.__struct_fields__) :]
        fields = {name: getattr(self, name) for name in names} | derived
        fields["extra_args"] = self.vllm_xargs
        if self.use_beam_search:  # nothing is drawn, so no setting of the draw counts
            defaults, fields["temperature"] = {"max_tokens": defaults.get("max_tokens")}, None
        return SamplingParams(**defaults | {name: value for name, value in fields.items() if value is not None})

    def tokenization(self, params: SamplingParams, *, add_special_tokens: bool) -> Tokenization:
        add = add_special_tokens if self.add_special_tokens is None else self.add_special_tokens
        return Tokenization(add, self.truncate_prompt_tokens, self.truncation_side, params.max_tokens)

    def structured(self) -> tuple[StructuredOutputsParams, str] | None:
        """The structured output asked for, however it is spelt, and the field that asks."""
        given = {key: value for key, value in (self.structured_outputs or {}).items() if value is not None}
        for key in given.keys() - _STRUCTURED_KEYS:
            raise ValidationError(f"`structured_outputs` has no field {quote(key)}", param="structured_outputs")
        spellings = {
            f"guided_{key}": {key: value} for key in _GUIDED if (value := getattr(self, f"guided_{key}")) is not None
        }
        if self.response_format and (form := self.response_format.structured()):
            spellings["response_format"] = form
        if self.structured_outputs is None and not spellings:
            return None
        param = next(iter(spellings), "structured_outputs")
        for form in spellings.values():
            if len(spellings) > 1 or form.keys() & given:
                raise ValidationError(f"`{param}` and another field both ask for structured output", param=param)
            given |= form
        given.setdefault("whitespace_pattern", self.guided_whitespace_pattern)
        try:
            return StructuredOutputsParams(**given), param
        except ValidationError as error:
            error.param = param
            raise
