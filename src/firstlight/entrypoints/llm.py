"""vLLM's path to `LLM`."""

from firstlight.llm import LLM

__all__ = ["LLM"]
