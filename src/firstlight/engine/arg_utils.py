"""vLLM's path to `EngineArgs`."""

from firstlight.offline.arguments import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
