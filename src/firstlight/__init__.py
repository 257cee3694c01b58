"""An LLM serving engine with vLLM's interfaces. docs/python-api.md lists the public names."""

from importlib import import_module
from typing import TYPE_CHECKING

from firstlight.version import __version__ as __version__

if TYPE_CHECKING:
    from firstlight.config.families.registry import ModelRegistry
    from firstlight.engine.async_llm_engine import AsyncLLMEngine
    from firstlight.inputs import PromptType, TextPrompt, TokensPrompt
    from firstlight.llm import LLM
    from firstlight.offline.arguments import AsyncEngineArgs, EngineArgs
    from firstlight.offline.llm_engine import LLMEngine
    from firstlight.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from firstlight.pooling_params import PoolingParams
    from firstlight.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LLMEngine",
    "Logprob",
    "ModelRegistry",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
]

# Imported on first use, so that `--help` and the engine process pay only for what they need.
_HOMES = {
    "LLM": "llm",
    "AsyncEngineArgs": "offline.arguments",
    "EngineArgs": "offline.arguments",
    "AsyncLLMEngine": "engine.async_llm_engine",
    "LLMEngine": "offline.llm_engine",
    "PromptType": "inputs",
    "CompletionOutput": "outputs",
    "Logprob": "outputs",
    "ModelRegistry": "config.families.registry",
    "RequestOutput": "outputs",
    "ClassificationOutput": "outputs",
    "ClassificationRequestOutput": "outputs",
    "EmbeddingOutput": "outputs",
    "EmbeddingRequestOutput": "outputs",
    "PoolingOutput": "outputs",
    "PoolingRequestOutput": "outputs",
    "ScoringOutput": "outputs",
    "ScoringRequestOutput": "outputs",
    "PoolingParams": "pooling_params",
    "SamplingParams": "sampling_params",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'firstlight' has no attribute {name!r}")
    return getattr(import_module(f"firstlight.{_HOMES[name]}"), name)
