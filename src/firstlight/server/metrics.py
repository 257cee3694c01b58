"""Prometheus metrics under vLLM's names, and the periodic line of figures."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import prometheus_client as prometheus

from firstlight.engine.messages import Stats
from firstlight.frontend.frontend import Frontend
from firstlight.frontend.generation import Choice, Generation
from firstlight.log import logger
from firstlight.plan import DraftCounts

_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160,
                640, 2560)  # fmt: skip
_PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_PER_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")


class Times(NamedTuple):
    queue_s: float
    prefill_s: float
    decode_s: float


class Load(NamedTuple):
    running: int
    waiting: int
    kv_usage: float


@dataclass
class Totals:
    """Of all replicas, since the start."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    num_first_tokens: int = 0
    first_token_s: float = 0.0
    num_later_tokens: int = 0
    later_token_s: float = 0.0


class Metrics:
    """The `engine` label is the replica. A request counts under the one that it was submitted to."""

    def __init__(self, frontend: Frontend, model_name: str, *, enabled: bool) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        self._http_requests = prometheus.Counter(
            "http_requests", "HTTP requests.", ["handler", "method", "status"], registry=self.registry
        )
        self._http_seconds = prometheus.Histogram(
            "http_request_duration_seconds",
            "Time to the end of a reply.",
            ["handler", "method"],
            registry=self.registry,
        )
        self._engine = frontend.engine
        self._registry = self.registry if enabled else None
        self._labels = [{"model_name": model_name, "engine": str(index)} for index in range(len(self._engine.clients))]
        self._caching = frontend.config.enable_prefix_caching
        self.totals = Totals()
        self._reported, self._reported_at = Totals(), time.monotonic()
        self._declare_state()
        self._declare_settings(frontend)
        self._declare_counters()
        if speculation := frontend.config.speculation:
            self._declare_drafts(speculation.num_tokens)
        self._declare_histograms(frontend.config.memory.max_model_len)
        self._engine.on_step = self._on_step
        prometheus.Gauge(
            "firstlight:engine_restarts", "Engines started after the first.", registry=self.registry
        ).set_function(lambda: self._engine.num_restarts)
        prometheus.Gauge(
            "firstlight:replicas_ready", "Replicas that are neither restarting nor down.", registry=self.registry
        ).set_function(lambda: sum(client.is_ready for client in self._engine.clients))

    def http_request(self, handler: str, method: str, status: int, seconds: float) -> None:
        self._http_requests.labels(handler, method, f"{status // 100}xx").inc()
        self._http_seconds.labels(handler, method).observe(seconds)

    def first_output(self, choice: Choice, seconds: float) -> None:
        replica, prompt, cached = choice.generation.replica, len(choice.job.prompt), choice.num_cached_tokens
        self._observe(replica, time_to_first_token_seconds=seconds)
        self._add(replica, prompt_tokens=prompt, prompt_tokens_cached=cached)
        if self._caching:
            self._add(replica, prefix_cache_queries=prompt, prefix_cache_hits=cached)
            self._add(replica, gpu_prefix_cache_queries=prompt, gpu_prefix_cache_hits=cached)
        self.totals.prompt_tokens += prompt
        self.totals.cached_tokens += cached
        self.totals.num_first_tokens += 1
        self.totals.first_token_s += seconds

    def output(self, choice: Choice, num_tokens: int, gap_s: float | None) -> None:
        replica = choice.generation.replica
        self._add(replica, generation_tokens=num_tokens)
        self.totals.output_tokens += num_tokens
        if gap_s is None:
            return
        self.totals.num_later_tokens += num_tokens
        self.totals.later_token_s += gap_s
        for name in ("inter_token_latency_seconds", "time_per_output_token_seconds"):
            observe = self._histograms[name][replica].observe
            for _ in range(num_tokens):  # those of one step share its time
                observe(gap_s / num_tokens)

    def finished(self, choice: Choice, reason: str, times: Times | None) -> None:
        replica = choice.generation.replica
        self._finishes[reason][replica].inc()
        if times is None:
            return
        num_tokens = len(choice.output.token_ids)
        self._observe(
            replica,
            e2e_request_latency_seconds=times.queue_s + times.prefill_s + times.decode_s,
            request_queue_time_seconds=times.queue_s,
            request_inference_time_seconds=times.prefill_s + times.decode_s,
            request_prefill_time_seconds=times.prefill_s,
            request_decode_time_seconds=times.decode_s,
            request_time_per_output_token_seconds=times.decode_s / max(1, num_tokens - 1),
            request_prompt_tokens=len(choice.job.prompt),
            request_generation_tokens=num_tokens,
            request_params_max_tokens=choice.job.sampling.max_tokens,
        )

    def request_finished(self, generation: Generation) -> None:
        longest = max(len(choice.output.token_ids) for choice in generation.choices)
        self._observe(
            generation.replica, request_params_n=len(generation.choices), request_max_num_generation_tokens=longest
        )

    def log_figures(self) -> None:
        """One line on the time since the last call, unless nothing happened in it."""
        now, before, after, load = time.monotonic(), self._reported, replace(self.totals), self.load()
        seconds, self._reported, self._reported_at = now - self._reported_at, after, now
        if self._registry is None or not (load.running or load.waiting or after != before):
            return
        prompt_tokens = after.prompt_tokens - before.prompt_tokens
        fields = {
            "prompt_tokens_per_s": round(prompt_tokens / seconds, 1),
            "cached_percent": round(100 * (after.cached_tokens - before.cached_tokens) / max(1, prompt_tokens)),
            "output_tokens_per_s": round((after.output_tokens - before.output_tokens) / seconds, 1),
            "running": load.running,
            "waiting": load.waiting,
            "kv_percent": round(100 * load.kv_usage, 1),
        }
        line = "prompts %s tok/s (%s%% cached), output %s tok/s, %s running, %s waiting, KV cache %s%% held"
        logger.info(line, *fields.values(), extra={"fields": fields})

    def load(self) -> Load:
        """Of all replicas."""
        running, waiting, kv_usage = zip(*map(self._load, range(len(self._labels))), strict=True)
        return Load(sum(running), sum(waiting), sum(kv_usage) / len(kv_usage))

    def _load(self, replica: int) -> Load:
        """What was submitted since the engine last reported counts as waiting."""
        client = self._engine.clients[replica]
        num_held, stats = client.num_held, client.stats if client.failure is None else Stats()
        running = min(stats.num_running, num_held)
        return Load(running, num_held - running, stats.kv_usage)

    def _on_step(self, replica: int, before: Stats, after: Stats) -> None:
        self._add(replica, num_preemptions=after.num_preemptions - before.num_preemptions)
        if tokens := after.num_computed_tokens - before.num_computed_tokens:
            self._observe(replica, iteration_tokens_total=tokens)
        if after.drafts is not None and after.drafts != before.drafts:
            self._on_drafts(replica, before.drafts or DraftCounts(0, 0, []), after.drafts)

    def _on_drafts(self, replica: int, before: DraftCounts, after: DraftCounts) -> None:
        accepted = [new - old for new, old in zip_longest(after.num_accepted, before.num_accepted, fillvalue=0)]
        self._add(
            replica,
            spec_decode_num_drafts=after.num_drafts - before.num_drafts,
            spec_decode_num_draft_tokens=after.num_tokens - before.num_tokens,
            spec_decode_num_accepted_tokens=sum(accepted),
        )
        for series, count in zip(self._accepted_by_position, accepted, strict=True):
            series[replica].inc(count)

    def _add(self, replica: int, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._counters[name][replica].inc(amount)

    def _observe(self, replica: int, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name][replica].observe(value)

    def _family(self, kind: Any, name: str, help: str, more_labels: Iterable[str] = (), **settings: Any) -> Any:
        return kind(f"vllm:{name}", help, [*self._labels[0], *more_labels], registry=self._registry, **settings)

    def _series(self, family: Any, **more: str) -> list[Any]:
        """By replica."""
        return [family.labels(**labels, **more) for labels in self._labels]

    def _new(self, kind: Any, name: str, help: str, **settings: Any) -> list[Any]:
        return self._series(self._family(kind, name, help, **settings))

    def _follow(self, series: list[Any], figure: str) -> None:
        for replica, gauge in enumerate(series):
            gauge.set_function(lambda replica=replica: getattr(self._load(replica), figure))

    def _declare_state(self) -> None:
        gauge = prometheus.Gauge
        self._follow(self._new(gauge, "num_requests_running", "Sequences that hold blocks."), "running")
        self._follow(self._new(gauge, "num_requests_waiting", "Sequences in the queue."), "waiting")
        by_reason = self._family(gauge, "num_requests_waiting_by_reason", "Sequences in the queue.", ["reason"])
        self._follow(self._series(by_reason, reason="capacity"), "waiting")
        self._series(by_reason, reason="deferred")
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            self._follow(self._new(gauge, name, "Share of blocks held, from 0 to 1."), "kv_usage")
        sleep = self._family(gauge, "engine_sleep_state", "1 for the present state.", ["sleep_state"])
        for state, level in (("awake", None), ("weights_offloaded", 1), ("discard_all", 2)):
            for series in self._series(sleep, sleep_state=state):
                series.set_function(lambda level=level: self._engine.sleep.level == level)

    def _declare_settings(self, frontend: Frontend) -> None:
        config, options = frontend.config, frontend.info.options
        settings = {
            "block_size": config.memory.block_size,
            "num_gpu_blocks": max((pool.num_blocks for pool in config.memory.pools), default=0),
            "enable_prefix_caching": config.enable_prefix_caching,
            "gpu_memory_utilization": options.gpu_memory_utilization,
            "cache_dtype": options.kv_cache_dtype,
        }
        names = ["engine", *settings]
        info = prometheus.Gauge("vllm:cache_config_info", "The cache's settings.", names, registry=self._registry)
        for labels in self._labels:
            info.labels(engine=labels["engine"], **settings).set(1)

    def _declare_counters(self) -> None:
        helps = {
            "prompt_tokens": "Prompt tokens, cached ones included.",
            "prompt_tokens_cached": "Prompt tokens taken from the cache.",
            "generation_tokens": "Output tokens.",
            "num_preemptions": "Times that a sequence gave up its blocks.",
            **dict.fromkeys(("prefix_cache_queries", "gpu_prefix_cache_queries"), "Tokens looked for in the cache."),
            **dict.fromkeys(("prefix_cache_hits", "gpu_prefix_cache_hits"), "Tokens found in the cache."),
        }
        self._counters = {name: self._new(prometheus.Counter, name, help) for name, help in helps.items()}
        finishes = self._family(prometheus.Counter, "request_success", "Sequences that ended.", ["finished_reason"])
        self._finishes = {reason: self._series(finishes, finished_reason=reason) for reason in _FINISH_REASONS}

    def _declare_drafts(self, longest: int) -> None:
        helps = {
            "spec_decode_num_drafts": "Drafts that were checked.",
            "spec_decode_num_draft_tokens": "Tokens in them.",
            "spec_decode_num_accepted_tokens": "Tokens of drafts that held.",
        }
        self._counters |= {name: self._new(prometheus.Counter, name, help) for name, help in helps.items()}
        name, help = "spec_decode_num_accepted_tokens_per_pos", "Tokens that held, by their place in the draft."
        family = self._family(prometheus.Counter, name, help, ["position"])
        self._accepted_by_position = [self._series(family, position=str(place)) for place in range(longest)]

    def _declare_histograms(self, max_model_len: int) -> None:
        lengths = [size for power in range(10) for digit in (1, 2, 5) if (size := digit * 10**power) <= max_model_len]
        histograms: dict[str, tuple[Sequence[float], str]] = {
            "time_to_first_token_seconds": (_FIRST_TOKEN, "From arrival to the first token."),
            "inter_token_latency_seconds": (_PER_TOKEN, "Between two tokens."),
            "time_per_output_token_seconds": (_PER_TOKEN, "Between two tokens."),
            "request_time_per_output_token_seconds": (_PER_TOKEN, "A sequence's mean time between tokens."),
            "e2e_request_latency_seconds": (_PER_REQUEST, "From arrival to the last token."),
            "request_queue_time_seconds": (_PER_REQUEST, "From arrival to the first step."),
            "request_inference_time_seconds": (_PER_REQUEST, "From the first step to the last token."),
            "request_prefill_time_seconds": (_PER_REQUEST, "From the first step to the first token."),
            "request_decode_time_seconds": (_PER_REQUEST, "From the first token to the last."),
            "request_prompt_tokens": (lengths, "A sequence's prompt."),
            "request_generation_tokens": (lengths, "A sequence's output."),
            "request_max_num_generation_tokens": (lengths, "The longest output among a prompt's choices."),
            "request_params_max_tokens": (lengths, "A sequence's `max_tokens`."),
            "request_params_n": ((1, 2, 5, 10, 20), "A request's `n`."),
            "iteration_tokens_total": ((1, *(2**power for power in range(3, 15))), "Tokens computed in a step."),
        }
        self._histograms = {
            name: self._new(prometheus.Histogram, name, help, buckets=buckets)
            for name, (buckets, help) in histograms.items()
        }
