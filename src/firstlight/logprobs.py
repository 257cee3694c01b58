"""vLLM's path to `Logprob`."""

from firstlight.outputs import Logprob

__all__ = ["Logprob"]
