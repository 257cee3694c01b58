"""From the timings of requests to the figures of `bench serve`, under vLLM's keys and labels."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from firstlight.bench.options import METRICS, ResultOptions, ServeOptions
from firstlight.bench.output import Figures, Row, percentile
from firstlight.bench.streaming import Timing

_HEADINGS = {
    "ttft": "Time to First Token",
    "tpot": "Time per Output Token (excl. 1st token)",
    "itl": "Inter-token Latency",
    "e2el": "End-to-end Latency",
}


def summarise(timings: Sequence[Timing], duration_s: float, options: ResultOptions) -> Figures:
    """Failed requests count in `failed` and in the duration, and nowhere else."""
    done = [each for each in timings if each.error is None]
    num_in, num_out = sum(each.num_prompt_tokens for each in done), sum(each.num_output_tokens for each in done)
    cached = [each.num_cached_tokens for each in done if each.num_cached_tokens is not None]
    limits = [(metric, float(milliseconds) / 1000) for metric, milliseconds in options.goodput or ()]
    num_good = sum(all(getattr(each, metric) <= limit for metric, limit in limits) for each in done)
    figures: Figures = {
        "duration": duration_s,
        "completed": len(done),
        "failed": len(timings) - len(done),
        "total_input_tokens": num_in,
        "total_cached_tokens": sum(cached) if cached else None,
        "total_output_tokens": num_out,
        "request_throughput": len(done) / duration_s,
        "request_goodput": num_good / duration_s if limits else None,
        "output_throughput": num_out / duration_s,
        "total_token_throughput": (num_in + num_out) / duration_s,
        "max_output_tokens_per_s": _busiest_second(done),
        "max_concurrent_requests": _most_at_once(done),
    }
    seconds = {
        "ttft": [each.ttft for each in done],
        "tpot": [each.tpot for each in done if each.num_output_tokens > 1],
        "itl": [gap for each in done for gap in _gaps(each)],
        "e2el": [each.e2el for each in done],
    }
    for metric in options.percentile_metrics:
        ordered = sorted(1000 * each for each in seconds[metric]) or [0.0]
        mean = statistics.fmean(ordered)
        figures[f"mean_{metric}_ms"] = mean
        figures[f"median_{metric}_ms"] = percentile(ordered, 50)
        figures[f"std_{metric}_ms"] = math.sqrt(statistics.fmean((each - mean) ** 2 for each in ordered))
        figures |= {f"p{rank:g}_{metric}_ms": percentile(ordered, rank) for rank in options.metric_percentiles}
    return figures


def details(timings: Sequence[Timing]) -> Figures:
    """One item for each request, in the order of the dataset."""
    return {
        "input_lens": [each.num_prompt_tokens for each in timings],
        "output_lens": [0 if each.error else each.num_output_tokens for each in timings],
        "start_times": [each.started_at for each in timings],
        "ttfts": [0.0 if each.error else each.ttft for each in timings],
        "itls": [[] if each.error else _gaps(each) for each in timings],
        "latencies": [0.0 if each.error else each.e2el for each in timings],
        "generated_texts": ["".join(each.pieces) for each in timings],
        "errors": [each.error or "" for each in timings],
    }


def rows(figures: Figures, options: ServeOptions) -> Iterator[Row]:
    yield "Successful requests", figures["completed"]
    yield "Failed requests", figures["failed"]
    yield "Maximum request concurrency", options.max_concurrency
    yield "Request rate configured (RPS)", options.request_rate if math.isfinite(options.request_rate) else None
    yield "Benchmark duration (s)", figures["duration"]
    yield "Total input tokens", figures["total_input_tokens"]
    yield "Cached input tokens", figures["total_cached_tokens"]
    yield "Total generated tokens", figures["total_output_tokens"]
    yield "Request throughput (req/s)", figures["request_throughput"]
    yield "Request goodput (req/s)", figures["request_goodput"]
    yield "Output token throughput (tok/s)", figures["output_throughput"]
    yield "Peak output token throughput (tok/s)", figures["max_output_tokens_per_s"]
    yield "Peak concurrent requests", figures["max_concurrent_requests"]
    yield "Total token throughput (tok/s)", figures["total_token_throughput"]
    for metric in (each for each in METRICS if each in options.percentile_metrics):
        yield _HEADINGS[metric]
        for kind in ("mean", "median", *(f"p{rank:g}" for rank in options.metric_percentiles)):
            yield f"{kind.capitalize()} {metric.upper()} (ms)", figures[f"{kind}_{metric}_ms"]


def _gaps(timing: Timing) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(timing.token_arrivals)]


def _busiest_second(done: Sequence[Timing]) -> float:
    """Where a chunk holds several tokens, those of a request are shared evenly between its chunks."""
    origin = min((each.started_at for each in done), default=0.0)
    tokens: dict[int, float] = {}
    for each in done:
        arrivals = each.token_arrivals
        for second, count in Counter(int(arrival - origin) for arrival in arrivals).items():
            tokens[second] = tokens.get(second, 0) + count * each.num_output_tokens / len(arrivals)
    return max(tokens.values(), default=0.0)


def _most_at_once(done: Sequence[Timing]) -> int:
    changes = sorted([(each.started_at, 1) for each in done] + [(each.arrivals[-1], -1) for each in done])
    return max(itertools.accumulate(change for _, change in changes), default=0)
