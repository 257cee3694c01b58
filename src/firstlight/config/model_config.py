"""Typed access to config.json."""

import json
from collections.abc import Mapping
from dataclasses import MISSING
from typing import Any

from firstlight.exceptions import ModelError
from firstlight.log import quote
from firstlight.readers import Boolean, Integer, JsonObject, ListOf, Number, Reader, Text

COUNT = Integer(1, 2**30)
EVEN = Integer(2, 2**30, step=2)
POSITIVE = Number(0, above=True)
TOKEN_IDS = ListOf(Integer(-1))


class ModelConfig:
    def __init__(self, values: Mapping[str, Any], origin: str = "config.json") -> None:
        self.values = values
        self.origin = origin

    @property
    def dtype(self) -> object:
        return self.values.get("dtype") or self.values.get("torch_dtype")

    @property
    def architectures(self) -> list[str]:
        """`model_type` is only a fallback, since unrelated models share its values."""
        stem = self.get("model_type", Text(), "").title().replace("_", "").replace("-", "").replace("Xlm", "XLM")
        return self.get("architectures", ListOf(Text()), None) or [f"{stem}ForCausalLM"]

    def get(self, key: str, reader: Reader, default: Any = MISSING) -> Any:
        """The value of `key`. Null counts as absent, and with no default it must be present."""
        value = self.values.get(key)
        if value is None and default is not MISSING:
            return default
        if value is None:
            raise ModelError(f"{self.origin} has no `{key}`", hint="add it, or pass it in `--hf-overrides`")
        try:
            return reader.read(value)
        except ValueError:
            raise ModelError(
                f"`{key}` is {quote(value)} in {self.origin}, and firstlight needs it to be {reader.expects}"
            ) from None

    def require(self, **expected: object) -> None:
        """For settings of which one value is implemented. Each may be absent."""
        for key, value in expected.items():
            if self.values.get(key) not in (None, value):
                raise ModelError(
                    f"`{key}` is {quote(self.values[key])} in {self.origin}, "
                    f"and firstlight needs it to be {json.dumps(value)}"
                )

    def with_defaults(self, **defaults: object) -> "ModelConfig":
        """For keys that are absent. A null stays, since some mean "none" rather than "the usual"."""
        return ModelConfig({**defaults, **self.values}, self.origin)


def read_model_config(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> ModelConfig:
    """config.json and `--hf-overrides`, as one flat set of settings for the language model."""
    values = _flatten(ModelConfig(stored))
    if isinstance(rope := values.get("rope_parameters"), Mapping):
        # At the top level these can be overridden there, and outlive an override of the block that omits them.
        lifted = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if rope.get(key) is not None}
        values |= lifted | {"rope_parameters": {key: rope[key] for key in rope.keys() - lifted.keys()}}
    text = _text_key(stored)
    values |= {key: value for key, value in overrides.items() if key != text}
    return ModelConfig(values | ModelConfig(overrides, "`--hf-overrides`").get(text, JsonObject(), {}))


def _text_key(stored: Mapping[str, Any]) -> str:
    """The section for the language model. VibeVoice has a name of its own for it."""
    return "decoder_config" if "decoder_config" in stored and "acoustic_tokenizer_config" in stored else "text_config"


def _flatten(outer: ModelConfig) -> dict[str, Any]:
    """A model with several towers keeps the language model's settings in a section. Mostly, those win."""
    text = ModelConfig(outer.get(_text_key(outer.values), JsonObject(), {}))
    if not text.values:
        return dict(outer.values)
    values = {**text.values, **outer.values} | {key: value for key, value in text.values.items() if value is not None}
    levels = (outer, text)
    return values | {
        "architectures": outer.values.get("architectures"),
        "model_type": outer.values.get("model_type"),
        "dtype": text.dtype or outer.dtype,
        "eos_token_id": [token for level in levels for token in level.get("eos_token_id", TOKEN_IDS, [])],
        # Safe to assume where the two disagree, since an `lm_head` of its own is used whatever the config says.
        "tie_word_embeddings": any(level.get("tie_word_embeddings", Boolean(), False) for level in levels),
    }
