"""Every option by name, and the way from a set of values to checked options."""

from collections.abc import Iterable, Mapping
from typing import Any

from firstlight.config import options, server_options, vllm_options
from firstlight.config.declare import Option, Options, suggest
from firstlight.config.options import EngineOptions
from firstlight.config.server_options import ServerOptions
from firstlight.exceptions import OptionError
from firstlight.log import quote

GROUPS: dict[str, type[Options]] = {
    "model": options.ModelOptions,
    "sampling": options.SamplingOptions,
    "pooling": options.PoolingOptions,
    "chat": options.ChatOptions,
    "media": options.MediaOptions,
    "cache": options.CacheOptions,
    "scheduler": options.SchedulerOptions,
    "lora": options.LoraOptions,
    "parallel": options.ParallelOptions,
    "recovery": options.RecoveryOptions,
    "http": server_options.HttpOptions,
    "api": server_options.ApiOptions,
    "tools": server_options.ToolOptions,
    "limits": server_options.LimitOptions,
    "logging": server_options.LoggingOptions,
}
_ENGINE, _SERVER = EngineOptions.declared(), ServerOptions.declared()
KNOWN: dict[str, Option] = (
    _ENGINE
    | _SERVER
    | vllm_options.NO_EFFECT
    | vllm_options.UNSUPPORTED
    | vllm_options.TRANSLATED
    | vllm_options.SYNONYMS
)
# In vLLM these belong to the engine, so scripts pass them to `LLM`.
_HARMLESS_OFFLINE = ("disable_log_stats", "enable_log_requests", "served_model_name", "stream_interval")
FOR_LLM = {name: declared for name, declared in KNOWN.items() if name not in _SERVER or name in _HARMLESS_OFFLINE}


def check_llm_keywords(names: Iterable[str]) -> None:
    for name in names:
        if name not in KNOWN:
            raise OptionError(f"{quote(name)} is not an option", hint=suggest(name, KNOWN))
        if name not in FOR_LLM:
            raise OptionError(f"`{name}` is an option of `firstlight serve`, not of `LLM`")


def for_llm(keywords: Mapping[str, Any]) -> EngineOptions:
    check_llm_keywords(keywords)
    given = {name: value for name, value in keywords.items() if value is not None or name == "model"}
    values = vllm_options.settle(given, _ENGINE, [name for name in given if name in _SERVER])
    return EngineOptions(**values)


def for_server(given: Mapping[str, Any]) -> tuple[EngineOptions, ServerOptions]:
    values = vllm_options.settle(
        {name: value for name, value in given.items() if value is not None}, _ENGINE | _SERVER, []
    )
    return (
        EngineOptions(**{name: values[name] for name in values.keys() & _ENGINE}),
        ServerOptions(**{name: values[name] for name in values.keys() & _SERVER}),
    )


def secrets_among(values: Mapping[str, Any]) -> list[str]:
    """The keys and tokens in options that have not been checked."""
    given = (value for name, value in values.items() if name in KNOWN and KNOWN[name].secret)
    listed = (each for value in given for each in (value if isinstance(value, list) else [value]))
    return [each for each in listed if isinstance(each, str)]
