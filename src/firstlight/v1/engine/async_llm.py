"""vLLM's path to `AsyncLLM`."""

from firstlight.offline.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
