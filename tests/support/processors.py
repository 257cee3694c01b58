"""Logits processors, written as they are for vLLM."""

import torch

from firstlight.config import VllmConfig
from firstlight.v1.sample.logits_processor import AdapterLogitsProcessor, LogitsProcessor
from firstlight.v1.sample.logits_processor.builtin import process_dict_updates


class Counting(AdapterLogitsProcessor):
    """Forces `start`, `start + 1` and so on. It counts its own calls, so it shows if it is made again."""

    @classmethod
    def validate_params(cls, params):
        if not isinstance((params.extra_args or {}).get("start", 0), int):
            raise ValueError("`start` must be an integer")

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        if (start := (params.extra_args or {}).get("start")) is None:
            return None
        tokens = iter(range(start, 10**6))

        def force(output, logits):
            logits[next(tokens)] = torch.inf
            return logits

        return force


class Echoing(LogitsProcessor):
    """Forces the prompt's own tokens on a request with `echo`, and raises when it has none left."""

    def __init__(self, vllm_config: VllmConfig, device, is_pin_memory):
        self.width, self.requests = vllm_config.model_config.get_vocab_size(), {}

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        def entry(params, prompt, output):
            return (prompt, output) if (params.extra_args or {}).get("echo") else None

        process_dict_updates(self.requests, batch_update, entry)
        self.size = batch_update.batch_size if batch_update else self.size

    def apply(self, logits):
        assert logits.shape == (self.size, self.width)
        for row, (prompt, output) in self.requests.items():
            logits[row] = -torch.inf
            logits[row, prompt[len(output)]] = 0
        return logits


class HalfOfTheBest(AdapterLogitsProcessor):
    """A `min_p` of 0.5."""

    def is_argmax_invariant(self):
        return True

    def new_req_logits_processor(self, params):
        return lambda prompt, output, logits: logits.masked_fill((logits - logits.max()).exp() < 0.5, -torch.inf)
