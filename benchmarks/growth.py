#!/usr/bin/env python3
"""Measure work at its usual size and at about ten times that, to show what grows faster than the work.

    growth.py context gap streams --servers 'ours=firstlight serve MODEL --served-model-name m --port {port}' ...
    growth.py streams queue vocabulary
    growth.py large --options '{"quantization": "int4"}'

context     Prefill and decode at 800 and 8,000 tokens
gap         The longest silence in four streams while such a prompt is computed
streams     24 and 256 streams at once. Pass the server `--max-num-seqs 256`
queue       1,000 and 10,000 prompts in one call of `LLM.generate`
vocabulary  49,152 and 248,320 tokens: greedy, with top-p, and with a JSON schema
large       Shapes of 0.7B and 7B parameters, with random weights

The first three run against any servers, given as for race.py. Without `--servers`, and for `queue` and `vocabulary`,
the model is a hollow one, so the figures are the costs of all but the model.
"""

import argparse
import itertools
import json
import random
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import psutil
from race import complete, ids, launched, memory_mib
from shapes import write_shape

from firstlight import LLM, SamplingParams
from firstlight.sampling_params import StructuredOutputsParams

Figures = dict[str, float]
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 60}, "age": {"type": "integer", "maximum": 99}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}


@contextmanager
def cpu_time(pid: int, figures: Figures, unit: str, count: int) -> Iterator[None]:
    """Adds the microseconds that the process, and those under it, spend for each of `count` units."""

    def read() -> tuple[float, float]:
        front = psutil.Process(pid)
        return sum(front.cpu_times()[:2]), sum(sum(each.cpu_times()[:2]) for each in front.children(recursive=True))

    before = read()
    yield
    for name, start, end in zip(("front", "engine"), before, read(), strict=True):
        figures[f"{name}_cpu_us_per_{unit}"] = 1e6 * (end - start) / count


def context(pid: int, port: int, rng: random.Random, size: int) -> Figures:
    first, end = complete(port, ids(rng, size), 65)
    return {"prefill_tokens_per_s": size / first, "decode_tokens_per_s": 64 / (end - first)}


def gap(pid: int, port: int, rng: random.Random, size: int) -> Figures:
    started, is_over = threading.Barrier(5, timeout=600), threading.Event()

    def listen(prompt: list[int]) -> float:
        body = {"model": "m", "prompt": prompt, "max_tokens": 4000, "ignore_eos": True, "stream": True}
        url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
        times: list[float] = []
        while not is_over.is_set():
            with urlopen(Request(url, json.dumps(body).encode(), headers)) as reply:
                for _ in (line for line in reply if line.startswith(b"data: {")):
                    times.append(time.perf_counter())
                    if len(times) == 1:
                        started.wait()
                    if is_over.is_set():
                        break
        return max((later - earlier for earlier, later in itertools.pairwise(times[1:])), default=0.0)

    with ThreadPoolExecutor(4) as pool:
        gaps = [pool.submit(listen, ids(rng, 32)) for _ in range(4)]
        try:
            started.wait()
            time.sleep(0.2)
            seconds = complete(port, ids(rng, size), 1)[1]
        finally:
            is_over.set()
    return {"longest_gap_s": max(each.result() for each in gaps), "prefill_tokens_per_s": size / seconds}


def streams(pid: int, port: int, rng: random.Random, size: int) -> Figures:
    prompts, figures = [ids(rng, 8) for _ in range(size)], {}
    with ThreadPoolExecutor(size) as pool, cpu_time(pid, figures, "token", size * 48):
        start = time.perf_counter()
        list(pool.map(lambda prompt: complete(port, prompt, 48), prompts))
        figures["output_tokens_per_s"] = size * 48 / (time.perf_counter() - start)
    return figures


def queue(folder: Path, options: dict[str, Any]) -> Iterator[tuple[int, Figures]]:
    rng, me = random.Random(0), psutil.Process()
    with LLM(str(write_shape(folder, "hollow")), **options) as llm:
        for size in (1000, 10000):
            system, figures = ids(rng, 48), {}
            prompts = [system + ids(rng, rng.randrange(1, 32)) for _ in range(size)]
            params = [SamplingParams(temperature=0, max_tokens=rng.randrange(1, 4)) for _ in prompts]
            with cpu_time(me.pid, figures, "prompt", size):
                start = time.perf_counter()
                llm.generate(prompts, params, use_tqdm=False)
                figures["prompts_per_s"] = size / (time.perf_counter() - start)
            yield size, figures | {"front_mib": me.memory_info().rss / 2**20}


def vocabulary(folder: Path, options: dict[str, Any]) -> Iterator[tuple[int, Figures]]:
    """Random weights make every token about as likely, which is the hardest case for top-p."""
    ways: dict[str, dict[str, Any]] = {
        "greedy": {"temperature": 0, "ignore_eos": True},
        "top_p": {"top_p": 0.9, "ignore_eos": True},
        "schema": {"structured_outputs": StructuredOutputsParams(json=SCHEMA)},
    }
    for size in (49152, 248320):
        figures = {}
        with LLM(str(write_shape(folder, "hollow", size)), **options) as llm:
            for name, way in ways.items():
                start, used = time.perf_counter(), {}
                llm.generate([1000], SamplingParams(max_tokens=1, **way), use_tqdm=False)
                if name == "schema":
                    figures["first_schema_s"] = time.perf_counter() - start
                with cpu_time(psutil.Process().pid, used, "token", 8 * 64):
                    llm.generate([[1000]] * 8, SamplingParams(max_tokens=64, **way), use_tqdm=False)
                figures[f"{name}_cpu_us_per_token"] = sum(used.values())
        yield size, figures


def large(folder: Path, options: dict[str, Any]) -> Iterator[tuple[str, Figures]]:
    rng = random.Random(0)
    for shape in ("0.7b", "7b"):
        with launched(our_server(write_shape(folder, shape), options)) as (pid, port, start_s):
            first, end = complete(port, ids(rng, 128), 17)
            rates = {"prefill_tokens_per_s": 128 / first, "decode_tokens_per_s": 16 / (end - first)}
            yield shape, {"start_s": start_s, **rates, "memory_mib": memory_mib(pid)}


def our_server(model: Path, options: dict[str, Any]) -> str:
    flags = [f"--{name}={each if isinstance(each, str) else json.dumps(each)}" for name, each in options.items()]
    command = [sys.executable, "-m", "firstlight", "serve", str(model), "--served-model-name=m", "--host=127.0.0.1"]
    return shlex.join([*command, *flags]) + " --port {port}"


ON_SERVERS: dict[str, tuple[Callable[[int, int, random.Random, int], Figures], tuple[int, int]]] = {
    "context": (context, (800, 8000)),
    "gap": (gap, (800, 8000)),
    "streams": (streams, (24, 256)),
}
ON_SHAPES = {"queue": queue, "vocabulary": vocabulary, "large": large}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=[*ON_SERVERS, *ON_SHAPES])
    parser.add_argument("--servers", nargs="+", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="keywords of `LLM`, for shapes")
    args = parser.parse_args()
    options = {"load_format": "dummy", "max_num_seqs": 256} | args.options

    def report(server: str, workload: str, size: object, figures: Figures) -> None:
        rounded = {key: round(value, 2) for key, value in figures.items()}
        print(json.dumps({"server": server, "workload": workload, "size": size} | rounded), flush=True)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if served := [each for each in args.workloads if each in ON_SERVERS]:
            commands = dict(server.split("=", 1) for server in args.servers)
            for server, command in (commands or {"ours": our_server(write_shape(folder, "hollow"), options)}).items():
                with launched(f"exec env {command}") as (pid, port, _):  # so that `pid` is no shell's
                    rng = random.Random(0)
                    complete(port, ids(rng, 32), 8)
                    for workload in served:
                        measure, sizes = ON_SERVERS[workload]
                        for size in sizes:
                            report(server, workload, size, measure(pid, port, rng, size))
        for workload in (each for each in args.workloads if each in ON_SHAPES):
            for label, figures in ON_SHAPES[workload](folder, options):
                report("ours", workload, label, figures)


if __name__ == "__main__":
    main()
