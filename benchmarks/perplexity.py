#!/usr/bin/env python3
"""What options cost in quality: perplexity, and KL divergence from the model run without them.

    perplexity.py MODEL TEXT_FILE '{"quantization": "int8"}' '{"kv_cache_dtype": "int8"}' '{"model": "other.gguf"}'

The text is cut into windows that do not overlap, and the second half of each is scored, as `llama-perplexity` does with
`-c 512 --chunks 8`. No chat template and no special token is added. Whole rows of logits are too many for the `LLM`
API, so this calls the worker's runner.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer

from firstlight.config.options import EngineOptions
from firstlight.config.resolve import Model
from firstlight.kernels.cpu.library import load_library
from firstlight.kernels.cpu.native import NativeKernels
from firstlight.kernels.ladder import usable_rungs
from firstlight.parallel.group import Group
from firstlight.plan import Advance, Plan
from firstlight.worker.runner import Runner


def logprobs(windows: torch.Tensor, options: dict) -> Iterator[torch.Tensor]:
    """[scored tokens, vocabulary] for each window."""
    size = windows.shape[1]
    config = Model(EngineOptions(max_model_len=size, max_num_batched_tokens=size, **options)).engine_config(None, ())
    runner = Runner(config, NativeKernels(load_library(), usable_rungs()[0], config.num_threads), Group())
    tables = [list(range(-(-size // config.memory.block_size)))] * len(config.memory.pools)
    for window in windows:
        runner.run(Plan([], [Advance(0, 0, window[:-1].tolist(), tables, size - 1 - size // 2, False, state_slot=0)]))
        yield torch.cat([logits.log_softmax(1) for _, logits in runner.logits()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("variants", nargs="*", type=json.loads, help="options of `LLM`, as JSON")
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--windows", type=int, default=8)
    args = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = Tokenizer.from_file(str(Model(EngineOptions(model=args.model)).source.folder / "tokenizer.json"))
    token_ids = tokenizer.encode(args.text.read_text(encoding="utf-8-sig"), add_special_tokens=False).ids
    if len(token_ids) < args.window * args.windows:
        parser.error(f"the text has only {len(token_ids)} tokens")
    windows = torch.tensor(token_ids[: args.window * args.windows]).view(args.windows, -1)
    plain = list(logprobs(windows, {"model": args.model}))

    print("| Options | Perplexity | KL divergence | Same top token |\n|---|---|---|---|")
    for variant in [{}, *args.variants]:
        rows = []
        changed = logprobs(windows, {"model": args.model} | variant) if variant else plain
        for window, want, got in zip(windows, plain, changed, strict=True):
            surprise = -got.gather(1, window[-len(got) :, None])[:, 0]
            rows.append(torch.stack([surprise, (want.exp() * (want - got)).sum(1), want.argmax(1) == got.argmax(1)]))
        surprise, divergence, agreement = torch.cat(rows, dim=1).mean(1)
        print(f"| {json.dumps(variant)} | {surprise.exp():.3f} | {divergence:.5f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
