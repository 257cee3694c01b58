"""The options of `firstlight bench`, under the names that `vllm bench` gives them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from firstlight.config.declare import Options, option
from firstlight.readers import Boolean, Integer, JsonList, JsonObject, ListOf, Number, OneOf, Reader, Size, Text

METRICS = ("ttft", "tpot", "itl", "e2el")
_TOKENS, _COUNT, _SEQUENCES = Size(2**24), Integer(1, 10**7), Integer(1, 16384)
_SOME_TOKENS, _SOME = Integer(0, 2**24), Integer(0, 10**7)


class _Rate(Reader):
    expects = "a number above 0, or inf"

    def read(self, value: object) -> float:
        return math.inf if value == math.inf else Number(0, above=True).read(value)

    def parse(self, text: str) -> float:
        return self.read(float(text))


class _Commas(JsonList):
    @property
    def expects(self) -> str:
        return f"a list with commas, each item {self.item.expects}"

    def parse(self, text: str) -> list[Any]:
        if text.lstrip().startswith("["):
            return super().parse(text)
        return [self.item.parse(each.strip()) for each in text.split(",")]


@dataclass(frozen=True)
class _Pair(Reader):
    form: str
    pattern: str  # with two groups

    @property
    def expects(self) -> str:
        return self.form

    def read(self, value: object) -> tuple[str, str]:
        if isinstance(value, tuple):
            return value
        if not (match := re.fullmatch(self.pattern, str(value).strip())):
            raise ValueError
        return match[1], match[2]


class _Key(Text):
    expects = "printable ASCII"

    def read(self, value: object) -> str:
        if not re.fullmatch("[ -~]+", key := super().read(value).strip()):
            raise ValueError
        return key


_HEADER = _Pair("NAME=VALUE, in ASCII", r"([A-Za-z0-9_-]+) *= *([ -~]*)")
_LABEL = _Pair("KEY=VALUE", r"([^=]+?) *= *(.*)")
_OBJECTIVE = _Pair("METRIC:MILLISECONDS, for ttft, tpot or e2el", r"(ttft|tpot|e2el):(\d+(?:\.\d*)?)")


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(Options):
    dataset_name: str = option(
        "random", OneOf("random", "sharegpt", "custom", "prefix_repetition"), "Where the prompts come from."
    )
    dataset_path: str | None = option(None, Text(), "The JSON or JSON Lines file, for `sharegpt` and `custom`.")
    num_prompts: int = option(1000, _COUNT, "Requests to measure.")
    num_warmups: int = option(0, _SOME, "Requests to make first, which are not measured.")
    seed: int = option(0, Integer(-(2**63)), "Seeds the prompts and the times of arrival.")
    input_len: int | None = option(None, _TOKENS, "In place of `--random-input-len`.")
    output_len: int | None = option(None, _TOKENS, "Output tokens, in place of any dataset's own setting.")
    random_input_len: int = option(1024, _TOKENS, "Prompt tokens, after the prefix.")
    random_output_len: int = option(128, _TOKENS, "Output tokens.")
    random_range_ratio: float = option(0.0, Number(0, 1), "Both lengths vary evenly by this share, either way.")
    random_prefix_len: int = option(0, _SOME_TOKENS, "Tokens that every prompt starts with.")
    sharegpt_output_len: int | None = option(None, _TOKENS, "Output tokens. Without it: those of the recorded answer.")
    custom_output_len: int = option(256, Integer(-1, 2**24), "Output tokens; -1 for each line's `output_tokens`.")
    skip_chat_template: bool = option(False, Boolean(), "Send `custom` prompts to be completed as they are.")
    disable_shuffle: bool = option(False, Boolean(), "Take prompts in their own order.")
    no_oversample: bool = option(False, Boolean(), "Make fewer requests, rather than repeat a short file.")
    prefix_repetition_prefix_len: int = option(256, _TOKENS, "Tokens of a shared prefix.")
    prefix_repetition_suffix_len: int = option(256, _TOKENS, "Tokens after it.")
    prefix_repetition_num_prefixes: int = option(10, _COUNT, "Different prefixes.")
    prefix_repetition_output_len: int = option(128, _TOKENS, "Output tokens.")


@dataclass(frozen=True, kw_only=True)
class TargetOptions(Options):
    backend: str = option("openai", OneOf("openai", "openai-chat", vllm="openai"), "Completions, or chat.")
    base_url: str | None = option(None, Text(), "The server's address, in place of `--host` and `--port`.")
    host: str = option("127.0.0.1", Text(), "The server's host.")
    port: int = option(8000, Integer(1, 65535), "The server's port.")
    endpoint: str | None = option(None, Text(), "The route. Without it: the backend's usual one.")
    api_key: str | None = option(None, _Key(), "The server's key.", env="OPENAI_API_KEY", secret=True)
    header: list[tuple[str, str]] | None = option(None, ListOf(_HEADER), "More headers: NAME=VALUE.", secret=True)
    insecure: bool = option(False, Boolean(), "Trust any TLS certificate.")
    ready_check_timeout_sec: float = option(0, Number(0), "Wait this long for the server to answer a request.")
    model: str | None = option(None, Text(), "The model. Without it: the first that the server lists.")
    served_model_name: str | None = option(None, Text(), "Its name in requests, if that differs.")
    tokenizer: str | None = option(None, Text(), "Size prompts with this model's tokenizer. Without it: the model's.")
    skip_tokenizer_init: bool = option(False, Boolean(), "Load no tokenizer: take each word for a token.")
    lora_modules: list[str] | None = option(None, ListOf(Text()), "Spread the requests over these adapters.")
    lora_assignment: str = option("random", OneOf("random", "round-robin"), "How they are spread.")


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    request_rate: float = option(math.inf, _Rate(), "Requests a second; inf for all at once.")
    burstiness: float = option(1.0, _Rate(), "1 is a Poisson process, less is burstier, and inf is even.")
    max_concurrency: int | None = option(None, _COUNT, "Most requests in flight.")
    ignore_eos: bool = option(False, Boolean(), "Always generate the full length. On for made-up prompts.")
    temperature: float | None = option(None, Number(0), "Without it: the server's default.")
    top_p: float | None = option(None, Number(0, 1), "Sent if given.")
    top_k: int | None = option(None, Integer(-1), "Sent if given.")
    min_p: float | None = option(None, Number(0, 1), "Sent if given.")
    frequency_penalty: float | None = option(None, Number(), "Sent if given.")
    presence_penalty: float | None = option(None, Number(), "Sent if given.")
    repetition_penalty: float | None = option(None, Number(0), "Sent if given.")
    logprobs: int | None = option(None, Integer(), "Logprobs to ask for at each position.")
    extra_body: dict[str, Any] | None = option(None, JsonObject(), "More fields for each request. They win.")


@dataclass(frozen=True, kw_only=True)
class ResultOptions(Options):
    percentile_metrics: Sequence[str] = option(
        METRICS[:3], _Commas(OneOf(*METRICS)), "Of ttft, tpot, itl and e2el, with commas."
    )
    metric_percentiles: Sequence[float] = option((99,), _Commas(Number(0, 100)), "Their percentiles, with commas.")
    goodput: list[tuple[str, str]] | None = option(
        None, ListOf(_OBJECTIVE), "Count the requests within all these limits, such as `ttft:500 tpot:50`, in ms."
    )
    save_result: bool = option(False, Boolean(), "Write the figures as JSON.")
    save_detailed: bool = option(False, Boolean(), "Write each request's times, text and error too.")
    append_result: bool = option(False, Boolean(), "Add the figures to the file, as one line.")
    result_dir: str = option(".", Text(), "The folder for that file.")
    result_filename: str | None = option(None, Text(), "Its name. Without it: made of the label, model and time.")
    label: str | None = option(None, Text(), "Names the run, in the file and its name.")
    metadata: list[tuple[str, str]] | None = option(None, ListOf(_LABEL), "More for the file: KEY=VALUE.")
    disable_tqdm: bool = option(False, Boolean(), "Show no progress bar.")


@dataclass(frozen=True, kw_only=True)
class ServeOptions(ResultOptions, LoadOptions, DatasetOptions, TargetOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class OfflineOptions(Options):
    output_json: str | None = option(None, Text(), "Write the figures to this file.")


@dataclass(frozen=True, kw_only=True)
class GeneratingOptions(OfflineOptions):
    n: int = option(1, _SEQUENCES, "Sequences for each prompt.")
    disable_detokenize: bool = option(False, Boolean(), "Leave the output as token ids.")


@dataclass(frozen=True, kw_only=True)
class LatencyOptions(GeneratingOptions):
    input_len: int = option(32, _TOKENS, "Prompt tokens.")
    output_len: int = option(128, _TOKENS, "Output tokens.")
    batch_size: int = option(8, _SEQUENCES, "Prompts in the batch.")
    num_iters_warmup: int = option(10, _SOME, "Batches to run first, which are not measured.")
    num_iters: int = option(30, _COUNT, "Batches to measure.")


@dataclass(frozen=True, kw_only=True)
class ThroughputOptions(GeneratingOptions, DatasetOptions):
    backend: str = option("vllm", OneOf("vllm"), "The engine in this process, which is the only choice.")
    prefix_len: int | None = option(None, _SOME_TOKENS, "In place of `--random-prefix-len`.")


@dataclass(frozen=True, kw_only=True)
class StartupOptions(OfflineOptions):
    num_iters_cold: int = option(3, _SOME, "Starts with the model's files dropped from the file cache.")
    num_iters_warmup: int = option(1, _SOME, "Starts between the two kinds, which are not measured.")
    num_iters_warm: int = option(3, _SOME, "Starts with the files cached.")


NO_EFFECT = ("trust_remote_code", "tokenizer_mode", "request_id_prefix")  # in `serve`; the others have an engine
UNSUPPORTED = (
    *("profile", "use_beam_search", "async_engine", "prequeue_requests", "lora_path", "enable_multimodal_chat"),
    *("ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps", "probe_request_rate", "self_timed"),
    *("plot_timeline", "plot_dataset_stats", "hf_name", "hf_subset", "hf_split", "hf_output_len"),
)
