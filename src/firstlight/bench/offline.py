"""firstlight bench latency and firstlight bench throughput: the engine with no server before it."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from tqdm import tqdm

from firstlight.bench.datasets import Dataset, Sample
from firstlight.bench.options import GeneratingOptions, LatencyOptions, ThroughputOptions
from firstlight.bench.output import ResultFile, print_table, usual_percentiles
from firstlight.bench.wording import Ids, TokenizedWords, Wording
from firstlight.exceptions import OptionError
from firstlight.llm import LLM
from firstlight.outputs import RequestOutput
from firstlight.sampling_params import SamplingParams

_bar = partial(tqdm, disable=None)  # only on a terminal


class _Engine(LLM):
    def ids(self) -> Wording:
        return Ids(self._frontend.config.vocabulary.size)

    def wording(self) -> Wording:
        return TokenizedWords(tokenizer) if (tokenizer := self._frontend.tokenizer) else self.ids()

    def time(
        self, samples: Sequence[Sample], options: GeneratingOptions, *, show: bool = False
    ) -> tuple[float, list[RequestOutput]]:
        """Every sample is generated to its full length, by sampling at temperature 1."""
        context = self._frontend.config.memory.max_model_len
        if (longest := max(each.num_prompt_tokens + each.num_output_tokens for each in samples)) > context:
            raise OptionError(
                f"a request has {longest} tokens with its output, and the context holds {context}",
                hint="ask for shorter prompts or outputs, or raise `--max-model-len`",
            )
        common: dict[str, Any] = {"n": options.n, "ignore_eos": True, "detokenize": not options.disable_detokenize}
        params = [SamplingParams(max_tokens=each.num_output_tokens, **common) for each in samples]
        prompts: list[Any] = [each.prompt for each in samples]
        start = time.perf_counter()
        outputs = self.generate(prompts, params, use_tqdm=show and _bar)
        return time.perf_counter() - start, outputs


def latency(options: LatencyOptions, engine_options: Mapping[str, Any]) -> None:
    """Each batch has new prompts, so a prefix cache is of no help."""
    file, rng, seconds = ResultFile(options.output_json), Random(engine_options.get("seed", 0)), []
    with _Engine(**engine_options) as engine:
        ids = engine.ids()
        for _ in _bar(range(options.num_iters_warmup + options.num_iters), desc="Batches"):
            prompts = (ids.draw(rng, options.input_len) for _ in range(options.batch_size))
            seconds.append(engine.time([Sample(each, len(each), options.output_len) for each in prompts], options)[0])
    del seconds[: options.num_iters_warmup]
    mean, percentiles = statistics.fmean(seconds), usual_percentiles(seconds)
    rows = [("Avg latency (s)", mean), *((f"P{rank} latency (s)", each) for rank, each in percentiles.items())]
    print_table("Latency Benchmark Result", rows, decimals=4)
    file.save(
        {"model_id": engine_options["model"], "avg_latency": mean, "latencies": seconds, "percentiles": percentiles}
    )


def throughput(options: ThroughputOptions, engine_options: Mapping[str, Any]) -> None:
    if options.prefix_len is not None:
        options = replace(options, random_prefix_len=options.prefix_len)
    file, dataset = ResultFile(options.output_json), Dataset(options)
    with _Engine(**{"seed": options.seed, **engine_options}) as engine:
        samples = dataset.samples(wording := engine.wording())
        if warm_ups := dataset.warm_ups(wording, samples[0], options.num_warmups):
            engine.time(warm_ups, options)
        seconds, outputs = engine.time(samples, options, show=True)
    num_in = sum(len(each.prompt_token_ids or ()) for each in outputs)
    num_out = sum(len(choice.token_ids) for each in outputs for choice in each.outputs)
    rows = [
        ("Successful requests", len(outputs)),
        ("Benchmark duration (s)", seconds),
        ("Total input tokens", num_in),
        ("Cached input tokens", sum(each.num_cached_tokens or 0 for each in outputs)),
        ("Total generated tokens", num_out),
        ("Request throughput (req/s)", len(outputs) / seconds),
        ("Output token throughput (tok/s)", num_out / seconds),
        ("Total token throughput (tok/s)", (num_in + num_out) / seconds),
    ]
    print_table("Throughput Benchmark Result", rows)
    file.save(
        {
            "model_id": engine_options["model"],
            "elapsed_time": seconds,
            "num_requests": len(outputs),
            "total_num_tokens": num_in + num_out,
            "total_output_tokens": num_out,
            "requests_per_second": len(outputs) / seconds,
            "tokens_per_second": (num_in + num_out) / seconds,
        }
    )
