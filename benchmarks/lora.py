"""What LoRA adapters cost: the same batch on an engine without LoRA, and spread over several adapters.

    .venv/bin/python benchmarks/lora.py [--model MODEL] [--rank 16] [--adapters 4] [--sequences 4 16] [--quantization Q]

The adapters are random, and change every projection of every layer. Two engines stand side by side and take turns, and
each figure is the best of the rounds, so a busy machine distorts it little.
"""

import argparse
import json
import random
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from firstlight import LLM, SamplingParams
from firstlight.config.adapters import targets
from firstlight.config.options import EngineOptions
from firstlight.config.resolve import Model
from firstlight.lora.request import LoRARequest

PREFILL_TOKENS = 512


def write_adapter(folder: Path, model: Model, rank: int, seed: int) -> Path:
    rng, tensors = np.random.default_rng(seed), {}
    for target, (outputs, inputs) in targets(model.spec).items():
        layer, name = target.split(".")
        part = "mlp" if name in ("gate_proj", "up_proj", "down_proj") else "self_attn"
        for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            values = (rng.random(shape, np.float32) - 0.5) / 32
            tensors[f"base_model.model.model.layers.{layer}.{part}.{name}.lora_{factor}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def seconds(llm: LLM, adapters: list[LoRARequest], count: int, prompt_tokens: int, output_tokens: int) -> float:
    """Neighbours in the batch have different adapters, and no prompt is cached."""
    prompts = [{"prompt_token_ids": random.choices(range(100, 300), k=prompt_tokens)} for _ in range(count)]
    params = SamplingParams(temperature=0, max_tokens=output_tokens, ignore_eos=True)
    requests = [adapters[index % len(adapters)] for index in range(count)] if adapters else None
    start = time.perf_counter()
    llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--sequences", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--tokens", type=int, default=32, help="that each sequence decodes")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()

    cases = {f"Decode, {count} sequences": (count, 1, given.tokens) for count in given.sequences}
    cases[f"Prefill, {given.adapters} prompts"] = given.adapters, PREFILL_TOKENS // given.adapters, 1
    options = {"max_model_len": 1024, "quantization": given.quantization, "enable_prefix_caching": False}
    lora = {"enable_lora": True, "max_loras": given.adapters, "max_lora_rank": given.rank}
    model, times = Model(EngineOptions(model=given.model)), defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as root,
        LLM(given.model, **options) as plain,
        LLM(given.model, **options, **lora) as tuned,
    ):
        numbers = range(1, given.adapters + 1)
        adapters = [
            LoRARequest(str(n), n, str(write_adapter(Path(root, str(n)), model, given.rank, n))) for n in numbers
        ]
        seconds(tuned, adapters, len(adapters), 1, 1)
        for _ in range(given.rounds):
            for case, sizes in cases.items():
                for column, (llm, used) in enumerate(((plain, []), (tuned, []), (tuned, adapters))):
                    times[case, column].append(seconds(llm, used, *sizes))

    print(f"| Work | Without LoRA, tok/s | Enabled and unused | {given.adapters} adapters of rank {given.rank} |")
    print("|---|---|---|---|")
    for case, (count, prompt_tokens, output_tokens) in cases.items():
        base, *others = (min(times[case, column]) for column in range(3))
        costs = " | ".join(f"{each / base - 1:+.1%} time" for each in others)
        print(f"| {case} | {count * max(prompt_tokens, output_tokens) / base:.0f} | {costs} |")


if __name__ == "__main__":
    main()
