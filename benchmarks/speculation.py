#!/usr/bin/env python3
"""Decode the same prompts with and without speculation, in turns, and check that the tokens are the same.

    speculation.py HuggingFaceTB/SmolLM2-360M-Instruct
    speculation.py HuggingFaceTB/SmolLM2-360M-Instruct --config '{"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}'

edit    Rename a variable in a file: the output mostly copies the prompt.
story   Sampled prose, in which guesses miss.
batch   16 such stories at once.

Both engines stay loaded. Each figure is the median of tokens a second, with the prompt already cached.
"""

import argparse
import json
import statistics
import time

from firstlight import LLM, SamplingParams

_FILE = '''def summarize(items):
    """Return the count, total, mean and extremes of the prices."""
    if not items:
        raise ValueError("there is nothing to summarize")
    prices = [item["price"] * item.get("quantity", 1) for item in items]
    total = sum(prices)
    return {
        "count": len(prices),
        "total": round(total, 2),
        "mean": round(total / len(prices), 2),
        "cheapest": min(prices),
        "dearest": max(prices),
    }


def print_report(items, title="Report"):
    print(title)
    print("-" * len(title))
    for name, value in summarize(items).items():
        print(f"{name:>10}: {value}")
'''
_EDIT = f'```python\n{_FILE}```\n\nRewrite this code, replacing the variable name "items" with "orders" everywhere.'
_STORY = "Write a story about a lighthouse keeper."
WORKLOADS = {
    "edit": (_EDIT, {"temperature": 0, "max_tokens": 200}),
    "story": (_STORY, {"temperature": 1, "max_tokens": 128, "ignore_eos": True}),
    "batch": (_STORY, {"temperature": 1, "max_tokens": 48, "ignore_eos": True, "n": 16}),
}


def decode(llm: LLM, prompt: str, params: SamplingParams) -> tuple[float, list[list[int]], str]:
    """Tokens a second, the tokens, and the first text."""
    chat = [{"role": "user", "content": prompt}]
    llm.chat(chat, SamplingParams(max_tokens=1), use_tqdm=False)
    start = time.perf_counter()
    outputs = llm.chat(chat, params, use_tqdm=False)[0].outputs
    seconds, token_ids = time.perf_counter() - start, [list(output.token_ids) for output in outputs]
    return sum(map(len, token_ids)) / seconds, token_ids, outputs[0].text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--config", type=json.loads, default={"method": "ngram"}, help="as --speculative-config")
    parser.add_argument("--quantization")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--show", action="store_true", help="print what the model wrote")
    args = parser.parse_args()
    options = {"quantization": args.quantization, "max_model_len": 2048}
    with LLM(args.model, **options) as plain, LLM(args.model, speculative_config=args.config, **options) as drafting:
        for name in args.workloads:
            (prompt, settings), rates = WORKLOADS[name], []
            for pair in range(args.pairs):
                params, order = SamplingParams(seed=100 * pair, **settings), -1 if pair % 2 else 1
                without, with_ = [decode(llm, prompt, params) for llm in (plain, drafting)[::order]][::order]
                if without[1] != with_[1]:
                    raise SystemExit(f"{name}: speculation changed the output")
                rates.append((without[0], with_[0], with_[0] / without[0]))
            medians = map(statistics.median, zip(*rates, strict=True))
            print("{}: plain {:.1f}, speculative {:.1f} tokens/s, {:.3f}x".format(name, *medians), flush=True)
            if args.show:
                print(without[2])


if __name__ == "__main__":
    main()
