#!/usr/bin/env python3
"""The workloads of race.py through transformers' `generate`, in float32, with no server.

    race_transformers.py HuggingFaceTB/SmolLM2-135M-Instruct

Users who come at once are one batch. In `agents`, the system prompt is computed once and each turn keeps its cache.
"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM


def ids(rows: int, count: int) -> torch.Tensor:
    return torch.randint(1000, 30000, (rows, count))


@torch.inference_mode()
def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)

    def seconds(prompts: torch.Tensor, tokens: int, **more: object) -> float:
        start, lengths = time.perf_counter(), {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths, **more)
        return time.perf_counter() - start

    def agents() -> float:
        start, system = time.perf_counter(), ids(1, 768)
        cache, prompts = model(system, logits_to_keep=1).past_key_values, system.repeat(8, 1)
        cache.batch_repeat_interleave(8)
        for _ in range(3):
            prompts = torch.cat([prompts, ids(8, 32)], dim=1)
            seconds(prompts, 16, past_key_values=cache)
            cache.crop(-15)
        return 24 * 60 / (time.perf_counter() - start)

    seconds(ids(1, 32), 8)
    figures = {
        "decode": 127 / (seconds(ids(1, 32), 128) - seconds(ids(1, 32), 1)),
        "prefill": 1024 / seconds(ids(1, 1024), 1),
        "batch": 16 * 64 / seconds(ids(16, 64), 64),
        "agents": agents(),
    }
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
