"""vLLM's path to `AsyncLLM`, under its older name."""

from firstlight.offline.async_llm import AsyncLLM

AsyncLLMEngine = AsyncLLM
