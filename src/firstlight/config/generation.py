"""A model's sampling defaults and end-of-sequence tokens."""

from dataclasses import dataclass
from typing import Any

from firstlight.config.gguf.settings import read_generation_config
from firstlight.config.model_config import TOKEN_IDS, ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.source import Source
from firstlight.config.text_files import read_json, user_path
from firstlight.exceptions import OptionError, ValidationError
from firstlight.log import logger, quote
from firstlight.sampling_params import SamplingParams

_FILE = "generation_config.json"
_KEYS = {"max_new_tokens": "max_tokens"} | {
    key: key
    for key in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
}


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]  # fields of SamplingParams
    max_tokens_cap: int | None  # a limit that the operator set binds every request
    eos_token_ids: frozenset[int]


def read_generation_defaults(source: Source, config: ModelConfig, options: EngineOptions) -> GenerationDefaults:
    own = read_generation_config(source.gguf) if source.gguf else read_json(source.folder / _FILE, optional=True)
    chosen = options.override_generation_config or {}
    for key in chosen.keys() - _KEYS.keys():
        raise OptionError(
            f"`--override-generation-config` cannot set {quote(key)}", note=f"it can set {', '.join(_KEYS)}"
        )
    files = [own]
    if options.generation_config not in ("auto", "vllm"):
        files.append(read_json(user_path(options.generation_config) / _FILE))
        chosen = files[-1] | chosen
    values = (own if options.generation_config == "auto" else {}) | chosen
    sampling = {field: values[key] for key, field in _KEYS.items() if values.get(key) is not None}
    try:
        SamplingParams(**sampling)
    except ValidationError as error:
        raise OptionError(
            f"a sampling default is out of range: {error.message}",
            hint="set it in `--override-generation-config`, or pass `--generation-config vllm`",
        ) from None
    if sampling:
        logger.info("sampling defaults: %s", ", ".join(f"{key}={value}" for key, value in sampling.items()))

    configs = [config, *(ModelConfig(file, _FILE) for file in files)]
    eos = {token for each in configs for token in each.get("eos_token_id", TOKEN_IDS, [])}
    return GenerationDefaults(sampling, chosen.get("max_new_tokens"), frozenset(eos - {-1}))
