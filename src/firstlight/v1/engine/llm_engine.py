"""vLLM's path to `LLMEngine`."""

from firstlight.offline.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
