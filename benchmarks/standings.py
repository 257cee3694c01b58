#!/usr/bin/env python3
"""Race llama.cpp on both SmolLM2 models at three widths, and set each figure beside this machine's ceiling.

    cc -O3 -march=native -fopenmp benchmarks/limits.c -o limits
    standings.py results.json --llama-server PATH --ggufs FOLDER --limits ./limits
    standings.py results.json --chart docs/race.svg

The folder has 135M-f16.gguf, 135M-bf16.gguf, 135M-Q8_0.gguf, 135M-Q4_0.gguf and the same for 360M. At 16 bits, each of
llama.cpp's figures is that of its better type. Each round of each pair is added to the results as it ends, so a run can
be stopped and continued. The chart needs matplotlib.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from race import WORKLOADS, run

# Layers, width of attention, weights in the layers, weights in the head.
MODELS = {"135M": (30, 576, 106_168_320, 28_311_552), "360M": (32, 960, 314_572_800, 47_185_920)}
# Our flags, llama.cpp's types, the ceiling of the products, and bytes per weight in the layers and in the head.
WIDTHS = {
    "16 bits": ("", ["f16", "bf16"], "bfloat16", 2, 2),
    "int8": ("--quantization int8", ["Q8_0"], "int16", 66 / 64, 66 / 64),
    "int4": ("--quantization int4", ["Q4_0"], "int8", 18 / 32, 66 / 64),
}
ADDRESS = "--host 127.0.0.1 --port {port}"


def read_limits(program: str) -> dict[str, float]:
    lines = subprocess.run([program], capture_output=True, text=True, check=True).stdout.splitlines()
    return {line.split()[0]: float(line.split()[1]) * 1e9 for line in lines}


def ceilings(model: str, width: str, limits: dict[str, float]) -> dict[str, float]:
    """Attention is in float32 at every width, and a quantized head has 8-bit weights and 16-bit inputs."""
    layers, attention, in_layers, in_head = MODELS[model]
    *_, products, layer_bytes, head_bytes = WIDTHS[width]
    limits = {"bfloat16": limits["float32"]} | limits

    def seconds(start: int, end: int, sampled: int) -> float:
        contexts = sum(range(start + 1, end + 1))
        head = sampled * 2 * in_head / limits["bfloat16" if products == "bfloat16" else "int16"]
        body = (end - start) * 2 * in_layers / limits[products]
        return body + head + 4 * layers * attention * contexts / limits["float32"]

    turns = sum(seconds(start, start + 32 + 15, 16) for start in (768, 800, 832))
    return {
        "decode": limits["read"] / (in_layers * layer_bytes + in_head * head_bytes),
        "prefill": 1024 / seconds(0, 1024, 1),
        "batch": 64 / seconds(0, 127, 64),
        "agents": 24 * 60 / (seconds(0, 768, 0) + 8 * turns),
    }


def race_pair(model: str, width: str, seed: int, args: argparse.Namespace) -> dict:
    def race(command: str) -> dict[str, float]:
        return run(f"{command} {ADDRESS}", list(WORKLOADS), args.repeats, seed)

    flags, types, *_ = WIDTHS[width]
    ours = f"{sys.executable} -m firstlight serve HuggingFaceTB/SmolLM2-{model}-Instruct --served-model-name m {flags}"
    llama = f"{args.llama_server} -t {len(os.sched_getaffinity(0))} -c 16384 -np 16 -kvu -fa on -m {args.ggufs}/{model}"
    result = {"model": model, "width": width, "round": seed, "limits": read_limits(args.limits), "ours": race(ours)}
    return result | {"llama": {each: race(f"{llama}-{each}.gguf") for each in types}}


def median_of(rows: list[dict[str, float]]) -> dict[str, float]:
    return {key: median(row[key] for row in rows) for key in rows[0]}


def best_of(rows: list[dict[str, float]]) -> dict[str, float]:
    return {key: (max if key in WORKLOADS else min)(row[key] for row in rows) for key in rows[0]}


def medians(results: list[dict]) -> dict[tuple[str, str], dict[str, dict[str, float]]]:
    """The ceilings are from the median rates of the whole run."""
    rates = median_of([each["limits"] for each in results])
    rounds = defaultdict(list)
    for each in results:
        rounds[each["model"], each["width"]].append(each)
    return {
        pair: {
            "ours": median_of([row["ours"] for row in rows]),
            "llama": best_of([median_of([row["llama"][each] for row in rows]) for each in rows[0]["llama"]]),
            "ceiling": ceilings(*pair, rates),
        }
        for pair, rows in rounds.items()
    }


def print_table(standings: dict) -> None:
    print("| |", " | ".join(f"`{name}`" for name in WORKLOADS), "| Memory, MiB |\n|---|---|---|---|---|---|")
    for (model, width), sides in standings.items():
        ours, llama, ceiling = sides.values()
        figures = [(ours[name], llama[name], ceiling[name]) for name in WORKLOADS]
        cells = [f"**{own / peer:.2f}x** {own:.0f} / {peer:.1f}, {own / most:.0%}" for own, peer, most in figures]
        print(f"| {model}, {width} | {' | '.join(cells)} | {ours['memory_mib']:.0f} / {llama['memory_mib']:.0f} |")


def draw(standings: dict, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "race", "font.size": 9}
    figure, panels = plt.subplots(1, len(WORKLOADS), figsize=(11, 3.4), sharey=True, layout="constrained")
    rows = range(len(standings))
    for panel, name in zip(panels, WORKLOADS, strict=True):
        ours, llama = ([sides[side][name] for sides in standings.values()] for side in ("ours", "llama"))
        bars = panel.barh([row - 0.2 for row in rows], ours, 0.4, color="#e07b00", label="firstlight")
        panel.barh([row + 0.2 for row in rows], llama, 0.4, color="#7a8794", label="llama.cpp")
        panel.bar_label(bars, [f"{a / b:.1f}x" for a, b in zip(ours, llama, strict=True)], padding=2)
        panel.set(title=name, xlabel="turns/min" if name == "agents" else "tokens/s", xlim=(0, 1.2 * max(ours + llama)))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(rows, [", ".join(pair) for pair in standings])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--llama-server")
    parser.add_argument("--ggufs")
    parser.add_argument("--limits", default="./limits")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else []
    done = {(each["model"], each["width"], each["round"]) for each in results}
    for pair in ((model, width, seed) for seed in range(args.rounds) for model in MODELS for width in WIDTHS):
        if args.llama_server and pair not in done:
            results.append(race_pair(*pair, args))
            args.results.write_text(json.dumps(results))
            print(results[-1], file=sys.stderr, flush=True)
    print_table(medians(results))
    if args.chart:
        draw(medians(results), args.chart)


if __name__ == "__main__":
    main()
