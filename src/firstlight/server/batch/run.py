"""A run from start to end: count the input, take up what is done, answer the rest."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from random import Random
from typing import IO, Any

import uvloop

from firstlight.config.batch_options import BatchOptions
from firstlight.config.options import EngineOptions
from firstlight.config.server_options import ServerOptions
from firstlight.diagnose.report import Report
from firstlight.engine.replicas import open_engine
from firstlight.exceptions import OptionError, ResourceError
from firstlight.log import logger, printable
from firstlight.server.batch.ledger import Ledger
from firstlight.server.batch.lines import Line, read_lines
from firstlight.server.batch.places import is_url, open_input, output_path, upload
from firstlight.server.batch.results import Result, Results
from firstlight.startup import Bar

_MAX_LINE_BYTES = 256 * 2**20  # the largest body that a route takes, unless `--max-request-bytes` is given
_ENVELOPE_BYTES = 16 * 2**10
_MAX_LOGGED_FAILURES = 20


class Batch:
    """The files of one run."""

    def __init__(self, file: IO[bytes], results: Results, ledger: Ledger, max_line_bytes: int) -> None:
        self.results, self.ledger = results, ledger
        self._file, self._max_line_bytes = file, max_line_bytes
        for line in read_lines(file, max_line_bytes):
            ledger.enter(line)

    def lines_to_run(self) -> Iterator[tuple[str, Line]]:
        count = 0
        try:
            for line in read_lines(self._file, self._max_line_bytes):
                count += 1
                if (result_id := self.ledger.id_to_run(line)) is not None:
                    yield result_id, line
        except LookupError:
            count = -1
        if count != self.ledger.num_lines:
            raise OptionError("the input file was changed during the run", hint="run the same command again")


def run_batch(options: BatchOptions, model: EngineOptions, server: ServerOptions, report: Report) -> None:
    path, began = output_path(options.output_file, options.output_tmp_dir), time.monotonic()
    with ExitStack() as stack:
        file = stack.enter_context(open_input(options.input_file))
        if path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
            raise OptionError("the input and the output are the same file", hint="name another output file")
        results = stack.enter_context(closing(Results(path)))
        try:
            ledger = stack.enter_context(closing(Ledger(model.model)))
            batch = Batch(file, results, ledger, (server.max_request_bytes or _MAX_LINE_BYTES) + _ENVELOPE_BYTES)
            if options.overwrite:
                results.clear()
            results.take_up(ledger, retry_failed=options.retry_failed)
        except sqlite3.OperationalError as error:
            hint = "set TMPDIR to a folder with room"
            raise ResourceError(f"cannot keep the batch's index in a temporary file: {error}", hint=hint) from None
        if ledger.num_done:
            logger.info("%d of %d lines already have their results in %s", ledger.num_done, ledger.num_lines, path)
        if ledger.num_done < ledger.num_lines:
            model = replace(model, seed=_seed_after(ledger.num_done, model.seed))
            server = replace(server, enable_responses_api_store=False)  # nobody could ever read from it
            _answer(batch, options, model, server, report)
        results.sync()
        if is_url(options.output_file):
            upload(path, options.output_file)
    again = "; `--retry-failed` runs those again" if results.num_failed else ""
    line = "done in %.1f s: %d lines, of which %d failed%s"
    logger.info(line, time.monotonic() - began, ledger.num_lines, results.num_failed, again)


def _seed_after(num_done: int, seed: int) -> int:
    """With the first run's seed, a later run would give equal prompts the samples that are already in the output."""
    return Random(f"{seed} after {num_done}").getrandbits(63) if num_done else seed


def _answer(batch: Batch, options: BatchOptions, model: EngineOptions, server: ServerOptions, report: Report) -> None:
    with closing(open_engine(model)) as engine, ExitStack() as stack:
        report.startup = engine.startup
        # Only now, while the engine imports torch.
        from firstlight.server.app import App
        from firstlight.server.batch.answering import Answering
        from firstlight.server.loading import load
        from firstlight.server.status import Status

        status = Status(engine)
        app = App(server, status, [])
        service = load(model, server, engine, status, app)
        if options.enable_metrics:
            stack.enter_context(_exposing(service.metrics.registry, server))
        service.frontend.announce()
        bar = stack.enter_context(closing(Bar("answering", batch.ledger.num_lines, batch.ledger.num_done, unit="line")))
        uvloop.run(Answering(app.asgi, service, batch.ledger).run(batch.lines_to_run(), _recorder(batch, bar)))
        bar.show(batch.ledger.num_lines, now=True)


@contextmanager
def _exposing(registry: Any, options: ServerOptions) -> Iterator[None]:
    from prometheus_client import start_http_server

    try:
        server, _ = start_http_server(options.port, options.host, registry)
    except OSError as error:
        where = f"{options.host}, port {options.port}"
        raise ResourceError(
            f"cannot serve metrics on {where}: {error.strerror}", hint="pass another `--port`"
        ) from None
    with server:
        logger.info("metrics are on port %d", server.server_port)
        try:
            yield
        finally:
            server.shutdown()


def _recorder(batch: Batch, bar: Bar) -> Callable[[Result], None]:
    num_done, num_logged = batch.ledger.num_done, 0

    def record(result: Result) -> None:
        nonlocal num_done, num_logged
        batch.results.write(result)
        num_done += 1
        bar.show(num_done)
        if result.error is not None and num_logged < _MAX_LOGGED_FAILURES:
            num_logged += 1
            rest = "; further failures are only in the output" if num_logged == _MAX_LOGGED_FAILURES else ""
            bar.make_room()
            logger.warning("%s%s", printable(result.error.message)[:500], rest)

    return record
