"""`doctor` for firstlight itself: the steps of `serve`, by the same code, up to the first weight."""

import logging
import os
import resource
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from firstlight.cli.doctor_arguments import Arguments
from firstlight.config.catalogue import for_server
from firstlight.config.checkpoint import find_tensors, weight_files
from firstlight.config.engine_config import EngineConfig
from firstlight.config.host import KERNELS_VARIABLE, count_threads, find_memory
from firstlight.config.memory_plan import peak_blocks
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Seat
from firstlight.config.resolve import Model, sample_engine_config
from firstlight.config.server_options import ServerOptions
from firstlight.config.source import Source
from firstlight.diagnose import machine
from firstlight.diagnose.preflight.finding import Finding, Skip, attempt, from_error, held_logs, ok, warn
from firstlight.engine.seats import find_seats
from firstlight.engine.sites import describe_seats
from firstlight.engine.survey import RungResult, Survey
from firstlight.exceptions import FirstlightError, InstallationError, OptionError, ResourceError, ValidationError
from firstlight.log import format_bytes, quote
from firstlight.server.listen import bind

if TYPE_CHECKING:
    from firstlight.frontend.model_info import ModelInfo

_SPARE_FILES = 64  # beside one for each stream
_SHORT_REQUEST = 2048  # tokens


def check_port(options: ServerOptions) -> Finding:
    with bind(options):
        return ok(f"{options.uds} is free" if options.uds else f"{options.host} port {options.port} is free")


def check_firstlight(arguments: Arguments) -> dict[str, Finding]:
    with ExitStack() as cleanup:
        try:
            survey: Survey | FirstlightError = cleanup.enter_context(Survey())
        except FirstlightError as error:
            survey = error
        steps = _Steps(arguments)
        checks: dict[str, Callable[[], Finding]] = {
            "options": steps.read_options,
            "port": steps.listen,
            "CPU": _check_cpu,
            "memory": _check_memory,
            "GPUs": steps.take_seats,
            "limits": steps.compare_limits,
            "model": steps.find_model,
            "tokenizer": steps.load_tokenizer,
            "chat template": steps.render_chat,
            "memory plan": steps.plan_memory,
            "weights": steps.check_weights,
            "kernels": lambda: steps.try_rungs(survey),
        }
        return {name: _with_logs(check) for name, check in checks.items()}


def _with_logs(check: Callable[[], Finding]) -> Finding:
    """What `serve` would log at this step is evidence, and a warning there is a warning here."""
    with held_logs() as records:
        finding = attempt(check)
    records = [record for record in records if record.levelno >= logging.INFO]
    if finding.status == "ok" and any(record.levelno >= logging.WARNING for record in records):
        finding = replace(finding, status="warn")
    return finding.noting(*dict.fromkeys(record.getMessage() for record in records))


def _check_cpu() -> Finding:
    flags = " ".join(flag for flag in machine.cpu_flags() if flag != "hypervisor")
    return ok(f"{count_threads()} threads on {machine.cpu_name()}" + (f" ({flags})" if flags else ""))


def _check_memory() -> Finding:
    memory, container = find_memory(), machine.container()
    inside = f", in {container}" if container else ""
    return ok(f"{format_bytes(memory.free_bytes)} free of {format_bytes(memory.total_bytes)}{inside}")


def _accepts(values: dict[str, Any]) -> bool:
    with suppress(FirstlightError), held_logs():
        return bool(for_server(values))
    return False


class _Steps:
    """Each step leaves what it has found for those after it, which do without it where they can."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._options = EngineOptions(model=arguments.values.get("model") or "none")
        self._server: ServerOptions | None = None
        self._seats: list[Seat] = []
        self._source: Source | None = None
        self._model: Model | None = None
        self._info: ModelInfo | FirstlightError | None = None
        self._config: EngineConfig | None = None

    def read_options(self) -> Finding:
        model = {"model": self._options.model}
        values, problems = self._arguments.values | model, list[FirstlightError](self._arguments.problems)
        try:
            self._options, self._server = for_server(values)
        except FirstlightError as error:
            problems.append(error)
            usable = {name: value for name, value in values.items() if _accepts(model | {name: value})}
            with suppress(FirstlightError):  # the fault is in a variable
                self._options, self._server = for_server(usable | model)
        if problems:
            return from_error(problems[0]).noting(*(f"also: {error.message}" for error in problems[1:]))
        return ok("all are accepted")

    def _server_options(self) -> ServerOptions:
        if self._server is None:
            raise Skip("the options cannot be read")
        return self._server

    def listen(self) -> Finding:
        options = self._server_options()
        finding = check_port(options)
        if options.ssl_certfile:
            from firstlight.server.run import load_tls  # slow to import

            load_tls(options)
            return finding.noting("the TLS certificate and key load")
        return finding

    def take_seats(self) -> Finding:
        if self._options.distributed_executor_backend == "ray":
            raise Skip("they are the Ray cluster's, which `serve` checks before it loads weights")
        self._seats = seats = find_seats(self._options)
        where = describe_seats(seats, self._options.split)
        if seats[0].gpu is None:
            return ok(f"none is used: it runs on {where}")
        cards = [(seat.gpu, seat.memory.free_bytes) for seat in seats if seat.gpu]
        return ok(where, *("; ".join([f"GPU {g.index} has {format_bytes(n)} free", *g.tenants]) for g, n in cards))

    def compare_limits(self) -> Finding:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # the server raises its own limit to this
        if files == resource.RLIM_INFINITY:
            return ok("no limit on open files")
        if files < (need := self._options.max_num_seqs + _SPARE_FILES):
            summary = f"{files} open files are allowed, and {self._options.max_num_seqs} streams need {need}"
            return warn(None, summary, hint="raise `ulimit -Hn`, or `--ulimit nofile` for a container")
        return ok(f"{files} open files")

    def find_model(self) -> Finding:
        if "model" not in self._arguments.values:
            raise Skip("no model is named")
        from firstlight.frontend.model_info import ModelInfo  # only now, while the engine imports torch

        options = replace(self._options, load_format="dummy")
        try:
            self._info = ModelInfo(options)
            self._model, self._source = self._info.model, self._info.model.source
        except FirstlightError as error:
            if error.kind == "hub-unreachable":  # asking again would take as long again
                raise
            self._info = error
            source = Source(options.model, options.revision, options)
            _ = source.gguf  # a header that cannot be read leaves nothing for the other checks
            self._source = source
            if error.kind == "unknown-architecture":
                raise
            self._model = Model(options)
        return ok(f"{self._model.spec.architecture} is supported")

    def _no_model(self) -> Skip:
        return Skip("no usable model" if "model" in self._arguments.values else "no model is named")

    def load_tokenizer(self) -> Finding:
        if self._model is None or self._info is None:
            raise self._no_model()
        if isinstance(self._info, FirstlightError):
            raise self._info
        if self._info.tokenizer is None:
            raise Skip("`--skip-tokenizer-init` is given")
        return ok(f"{self._info.tokenizer.vocabulary.size} tokens")

    def render_chat(self) -> Finding:
        from firstlight.frontend.chat_template import Chat
        from firstlight.server.tools import ToolPolicy

        info = self._info
        if self._model is None:
            raise self._no_model()
        if info is None or isinstance(info, FirstlightError):
            raise Skip("no tokenizer")
        ToolPolicy(self._server_options(), info)
        if info.renderer is None:
            raise Skip("no tokenizer")
        if info.processor and info.processor.encoder.is_attended_to:
            raise Skip("the model only transcribes")
        if self._model.pooling:
            raise Skip("the model embeds or classifies")
        if "default" not in info.renderer.templates:
            return warn("missing-chat-template", "the model has none, so chat requests will fail")
        form, variables = self._options.chat_template_content_format, self._options.default_chat_template_kwargs
        try:
            info.renderer.render(Chat([{"role": "user", "content": "Hi"}], content_format=form, variables=variables))
        except ValidationError as error:
            hint = "pass `--chat-template` one that works"
            return warn(None, "it fails on one plain message, so chat requests will fail", error.message, hint=hint)
        return ok("renders a message")

    def plan_memory(self) -> Finding:
        if self._model is None:
            raise self._no_model()
        info = None if isinstance(self._info, FirstlightError) else self._info
        vocabulary = info.tokenizer.vocabulary if info and info.tokenizer else None
        if not self._seats:
            raise Skip("the devices are not known")
        eos = info.eos_token_ids if info else ()
        self._config = config = self._model.engine_config(vocabulary, eos, seats=self._seats)
        plan = config.memory
        lengths = dict.fromkeys((plan.max_model_len, min(plan.max_model_len, _SHORT_REQUEST)))
        fits = ", or ".join(f"{_concurrency(config, length)} of {length} tokens" for length in lengths)
        return ok(f"{plan.describe()}; weights {format_bytes(plan.weight_bytes)}", f"requests that fit at once: {fits}")

    def check_weights(self) -> Finding:
        if self._source is None:
            raise self._no_model()
        if self._options.load_format == "dummy":
            raise Skip("`--load-format dummy` reads none")
        rename = self._model.rename if self._model else str
        gguf = self._source.gguf
        files = list(gguf.headers) if gguf else weight_files(self._source, rename)
        if to_fetch := self._source.check_download(files):
            return ok(f"{format_bytes(to_fetch)} to download: access is granted, and the disk has room")
        tensors = gguf.tensors if gguf else find_tensors(self._source, rename)
        return ok(f"{len(tensors)} tensors; every header matches its file")

    def try_rungs(self, survey: Survey | FirstlightError) -> Finding:
        if isinstance(survey, FirstlightError):
            raise survey
        try:
            config = self._config or sample_engine_config(self._seats[:1])
        except ResourceError as error:
            raise Skip(f"too little memory is free even for them: {error.note}") from None
        return judge_rungs(survey.run(config.for_rank(config.place.rank)), strict=self._options.strict_kernels)


def _concurrency(config: EngineConfig, tokens: int) -> int:
    size, step = config.memory.block_size, config.max_num_batched_tokens
    fits = (pool.num_blocks // peak_blocks(tokens, pool.cache.window, size, step) for pool in config.memory.pools)
    return min([config.max_num_seqs, *fits])


def judge_rungs(results: Sequence[RungResult], *, strict: bool) -> Finding:
    """Chooses as the engine would."""
    usable = [result for result in results if result.runs_here]
    if forced := os.environ.get(KERNELS_VARIABLE):
        names = [result.name for result in usable]
        if forced not in names:
            message = f"{KERNELS_VARIABLE} is {quote(forced)}, which is not a kernel rung that runs here"
            raise OptionError(message, hint=f"unset it, or choose one of {', '.join(names)}")
        usable = [usable[names.index(forced)]]
    passing = [result.name for result in usable if result.problem is None]
    problems = [f"{result.name}: {result.problem}" for result in usable if result.problem]
    if not passing:
        hint = f"unset {KERNELS_VARIABLE}" if forced else "reinstall torch and firstlight in a clean environment"
        return from_error(InstallationError("no rung passes its self-test", hint=hint)).noting(*problems)
    if usable[0].problem and strict:
        message = f"the {usable[0].name} rung does not work, and `--strict-kernels` forbids a fallback"
        return from_error(InstallationError(message, hint=f"leave it out, to run on {passing[0]}")).noting(*problems)
    summary = f"{passing[0]} will be used; self-tests pass on {', '.join(passing)}"
    absent = [f"{result.name}: {result.problem}" for result in results if result.problem and not result.runs_here]
    if passing[0] == results[-1].name:
        return warn(None, summary, *absent, *problems, "plain PyTorch is several times slower than the other rungs")
    if problems:
        hint = "report this, with the output of `firstlight collect-env`"
        return warn(None, summary, *absent, *problems, hint=hint)
    return ok(summary, *absent)
