"""firstlight bench serve: a load generator for any OpenAI-compatible server."""

import asyncio
import itertools
import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from random import Random
from typing import Any

import msgspec
import uvloop
from tqdm import tqdm

from firstlight.bench.connection import FAILURES, Client
from firstlight.bench.datasets import Dataset, Sample
from firstlight.bench.figures import details, rows, summarise
from firstlight.bench.options import ServeOptions
from firstlight.bench.output import Figures, ResultFile, print_table
from firstlight.bench.streaming import Timing, describe_failure, describe_refusal, time_request
from firstlight.bench.wording import TokenizedWords, Wording, Words
from firstlight.config.host import allow_many_open_files
from firstlight.config.options import EngineOptions
from firstlight.config.source import Source
from firstlight.exceptions import FirstlightError, OptionError
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.log import logger, printable, quote

_ROUTES = {"openai": "/v1/completions", "openai-chat": "/v1/chat/completions"}
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_HINTS = {
    0: "start one with `firstlight serve MODEL`, or pass `--base-url`; `--ready-check-timeout-sec` waits for it",
    401: "pass `--api-key`, or set OPENAI_API_KEY",
    404: "check `--model`, `--served-model-name` and `--endpoint`",
}
_NOT_READY = (0, 429, 502, 503, 504)
_RETRY_S, _LISTING_S, _MOST_LISTING_BYTES = 0.5, 30, 16 * 2**20


class _Model(msgspec.Struct):
    id: str
    root: str | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


def run(options: ServeOptions) -> None:
    allow_many_open_files()
    host = f"[{options.host}]" if ":" in options.host and "[" not in options.host else options.host
    headers = {"authorization": f"Bearer {options.api_key}"} if options.api_key else {}
    url = options.base_url or f"http://{host}:{options.port}"
    client = Client(url, headers | dict(options.header or ()), insecure=options.insecure)
    benchmark = _Benchmark(options, client)

    async def main() -> None:
        with closing(client):
            await benchmark.run()

    uvloop.run(main())


def arrival_times(count: int, rate: float, burstiness: float, rng: Random) -> list[float]:
    """In seconds from the start. They are scaled to end at `count / rate`, so that the seed does not move the rate."""
    if rate == math.inf:
        return [0.0] * count
    gaps = [1.0 if burstiness == math.inf else rng.gammavariate(burstiness, 1.0) for _ in range(count)]
    total = sum(gaps) or 1.0
    return [each / total * count / rate for each in itertools.accumulate(gaps)]


class _Benchmark:
    def __init__(self, options: ServeOptions, client: Client) -> None:
        self._options, self._client = options, client
        self._route = "/" + (options.endpoint or _ROUTES[options.backend]).lstrip("/")
        self._is_chat = options.backend == "openai-chat"
        if not self._is_chat and self._route.endswith("/chat/completions"):
            raise OptionError(f"`--endpoint {self._route}` needs `--backend openai-chat`")
        self._dataset = Dataset(options)
        self._rng = Random(f"load {options.seed}")
        self._ready_by = time.monotonic() + options.ready_check_timeout_sec

    async def run(self) -> None:
        options = self._options
        model = _Model(options.model) if options.model else await self._first_model()
        name, path = options.served_model_name or model.id, model.root or model.id
        date = time.strftime("%Y%m%d-%H%M%S")
        file = ResultFile(_result_path(options, path, date), append=options.append_result)
        wording = _find_wording(options, path)
        samples = self._dataset.samples(wording, for_chat=self._is_chat)
        trial, *warm_ups = self._dataset.warm_ups(wording, samples[0], 1 + options.num_warmups)
        await self._try(self._body(trial._replace(prompt=trial.prompt[:32], num_output_tokens=1), name))
        await self._send([self._body(each, name) for each in warm_ups], math.inf, "Warming up")
        bodies = list(map(self._body, samples, self._names(name, len(samples))))
        started_at = time.perf_counter()
        timings = await self._send(bodies, options.request_rate, "Measuring")
        duration_s = time.perf_counter() - started_at
        _count_what_the_server_did_not(timings, samples, wording)
        figures = summarise(timings, duration_s, options)
        print_table("Serving Benchmark Result", rows(figures, options))
        file.save(_settings(options, path, date) | figures | (details(timings) if options.save_detailed else {}))
        for error, count in Counter(each.error for each in timings if each.error).most_common(5):
            logger.warning("%d of %d requests failed: %s", count, len(timings), error)
        if not figures["completed"]:
            raise FirstlightError("every request failed")

    async def _first_model(self) -> _Model:
        while True:
            status = 0
            try:
                async with asyncio.timeout(_LISTING_S), self._client.request("/v1/models") as response:
                    if (status := response.status) == 200:
                        return msgspec.json.decode(await response.read(_MOST_LISTING_BYTES), type=_Models).data[0]
                    problem = await describe_refusal(response)
            except FAILURES as error:
                problem = describe_failure(error)
            except (ValueError, msgspec.DecodeError, IndexError, RecursionError):
                raise FirstlightError(f"{self._client.url} lists no model", hint="pass `--model`") from None
            await self._wait_or_give_up(status, problem)

    async def _try(self, body: bytes) -> None:
        """One short request, so that a wrong address or setting is one error and not a thousand."""
        while error := (timing := await time_request(self._client, self._route, body)).error:
            await self._wait_or_give_up(timing.status, error)

    async def _wait_or_give_up(self, status: int, problem: str) -> None:
        if status not in _NOT_READY or time.monotonic() >= self._ready_by:
            what = "a trial request failed" if status else "no OpenAI-compatible server answers"
            raise FirstlightError(f"{what} at {self._client.url}", note=problem, hint=_HINTS.get(status))
        await asyncio.sleep(_RETRY_S)

    def _names(self, model: str, count: int) -> list[str]:
        names = self._options.lora_modules or [model]
        if self._options.lora_assignment == "random":
            return Random(f"adapters {self._options.seed}").choices(names, k=count)
        return list(itertools.islice(itertools.cycle(names), count))

    def _body(self, sample: Sample, model: str) -> bytes:
        options = self._options
        body: dict[str, Any] = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        if self._is_chat:
            body |= {"messages": [{"role": "user", "content": sample.prompt}]}
            body |= {"max_completion_tokens": sample.num_output_tokens}
            body |= {} if options.logprobs is None else {"logprobs": True, "top_logprobs": options.logprobs}
        else:
            body |= {"prompt": sample.prompt, "max_tokens": sample.num_output_tokens, "logprobs": options.logprobs}
        body |= {name: getattr(options, name) for name in _SAMPLING}
        body |= {"ignore_eos": options.ignore_eos or self._dataset.is_made_up or None} | (options.extra_body or {})
        return msgspec.json.encode({name: value for name, value in body.items() if value is not None})

    async def _send(self, bodies: Sequence[bytes], rate: float, title: str) -> list[Timing]:
        """A request's clock starts when it is sent, after any wait for `--max-concurrency`."""
        options = self._options
        places = asyncio.Semaphore(options.max_concurrency or len(bodies))

        async def send(body: bytes) -> Timing:
            async with places:
                timing = await time_request(self._client, self._route, body)
            bar.update()
            return timing

        times, tasks = arrival_times(len(bodies), rate, options.burstiness, self._rng), []
        with tqdm(desc=title, total=len(bodies), unit="req", disable=options.disable_tqdm or not bodies or None) as bar:
            start = time.perf_counter()
            for body, offset in zip(bodies, times, strict=True):
                if (early := start + offset - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                tasks.append(asyncio.create_task(send(body)))
            return await asyncio.gather(*tasks)


def _find_wording(options: ServeOptions, model: str) -> Wording:
    if options.skip_tokenizer_init:
        return Words()
    name = options.tokenizer or model
    try:
        source = Source(name, None, EngineOptions(model=name), wants="tokenizer.json")
        return TokenizedWords(Tokenizer(source.gguf or source.folder))
    except FirstlightError as error:
        if options.tokenizer:
            raise
        line = "no tokenizer is found for %s (%s), so each word is taken for a token; `--tokenizer` names one"
        logger.warning(line, quote(name), printable(error.message))
        return Words()


def _count_what_the_server_did_not(timings: Sequence[Timing], samples: Sequence[Sample], wording: Wording) -> None:
    if any(each.error is None and not each.num_output_tokens for each in timings):
        logger.warning("the server reports no `usage`, so tokens are counted from the text")
    for timing, sample in zip(timings, samples, strict=True):
        timing.num_prompt_tokens = timing.num_prompt_tokens or sample.num_prompt_tokens
        timing.num_output_tokens = max(1, timing.num_output_tokens or wording.count("".join(timing.pieces)))


def _result_path(options: ServeOptions, model: str, date: str) -> Path | None:
    if not (options.save_result or options.append_result or options.save_detailed or options.result_filename):
        return None
    concurrency = options.max_concurrency and f"concurrency{options.max_concurrency}"
    parts = (options.label or options.backend, f"{options.request_rate}qps", concurrency, Path(model).name[:100], date)
    made = re.sub(r"[^\w.-]", "_", "-".join(str(part) for part in parts if part))
    return Path(options.result_dir, options.result_filename or f"{made}.json")


def _settings(options: ServeOptions, model: str, date: str) -> Figures:
    return {
        "date": date,
        "endpoint_type": options.backend,
        "backend": options.backend,
        "label": options.label,
        "model_id": model,
        "tokenizer_id": None if options.skip_tokenizer_init else options.tokenizer or model,
        "num_prompts": options.num_prompts,
        **dict(options.metadata or ()),
        "request_rate": options.request_rate if math.isfinite(options.request_rate) else "inf",
        "burstiness": options.burstiness if math.isfinite(options.burstiness) else "inf",
        "max_concurrency": options.max_concurrency,
    }
