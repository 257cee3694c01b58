"""vLLM's path to `process_dict_updates`."""

from firstlight.logits_processors import process_dict_updates

__all__ = ["process_dict_updates"]
