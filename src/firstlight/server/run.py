"""Answers on the port while the model loads, then serves it, until a signal or a failure ends the server."""

import logging
import signal
import socket
import ssl
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from firstlight.config.host import allow_many_open_files, give_back_freed_memory, keep_heaps_short
from firstlight.config.options import EngineOptions
from firstlight.config.server_options import ServerOptions
from firstlight.diagnose.report import as_fatal
from firstlight.engine.replicas import Replicas
from firstlight.exceptions import OptionError
from firstlight.log import handler, logger
from firstlight.server.app import App
from firstlight.server.connections import Connections
from firstlight.server.middleware import MAX_HEADER_BYTES, load_middleware
from firstlight.server.page.routes import Page
from firstlight.server.status import Status

if TYPE_CHECKING:
    from firstlight.server.service import Service

_TICKS_PER_SECOND = 10
_REPORT_S = 10
_FLUSH_S = 3  # for the last bytes to reach slow clients
_LINGER_S = 0.7  # after a failure, so that `firstlight wait` and other probes are told why


class _Server(uvicorn.Server):
    """It keeps listening while it drains, so that probes and late requests get a 503."""

    def __init__(self, config: uvicorn.Config, options: ServerOptions, engine: Replicas, status: Status) -> None:
        super().__init__(config)
        self.service: Service | None = None
        self.interrupted = False  # by Ctrl-C, before it was ready
        self._options = options
        self._engine = engine
        self._status = status
        self._connections = Connections(self.server_state.connections, options.client_timeout)
        self._deadline: float | None = None
        self._ended_at: float | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._status.failure is None:
            patient = sig == signal.SIGTERM and self._deadline is None
            self._deadline = time.monotonic() + (self._options.shutdown_timeout if patient else 0)
            self._status.draining = True
            self.interrupted = sig == signal.SIGINT and self.service is None

    async def on_tick(self, counter: int) -> bool:
        await super().on_tick(counter)
        if counter % _TICKS_PER_SECOND == 0:
            self._connections.drop_stalled()
            give_back_freed_memory()  # or each thread keeps what its largest request took
        if counter % (_TICKS_PER_SECOND * _REPORT_S) == 0 and self.service:
            self.service.metrics.log_figures()
        now, num_requests = time.monotonic(), self.service.admission.num_requests if self.service else 0
        if self._ended_at is None:
            drained = self._deadline is not None and (not num_requests or now >= self._deadline)
            if not drained and self._status.failure is None:
                return False
            if drained and num_requests:
                logger.warning("shutting down with %d requests unfinished", num_requests)
            self._engine.close("the server shut down before the request finished")
            self._ended_at = now
        if now >= self._ended_at + _FLUSH_S:
            self._connections.drop_all()
            return True
        return self._connections.are_flushed and (self._status.draining or now >= self._ended_at + _LINGER_S)


def run_server(model: EngineOptions, options: ServerOptions, engine: Replicas, listener: socket.socket) -> None:
    tls, status = load_tls(options), Status(engine)
    app = App(options, status, load_middleware(options))
    page = Page((options.served_model_name or [model.model])[0], status, engine.startup)
    if not options.disable_page:
        app.add_probes(page.routes(options.path_prefix))
    config = uvicorn.Config(
        app.asgi,
        loop="uvloop",
        http="h11",  # httptools puts no limit on headers
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level=options.uvicorn_log_level,
        access_log=False,
        server_header=False,
        timeout_keep_alive=options.http_timeout_keep_alive,
        timeout_graceful_shutdown=_FLUSH_S,
    )
    config.load()
    config.ssl = tls
    for library in ("uvicorn", "asyncio"):
        logging.getLogger(library).addHandler(handler)
    allow_many_open_files()
    keep_heaps_short()
    server = _Server(config, options, engine, status)

    def load_model() -> None:
        try:
            from firstlight.server.loading import load  # slow to import

            server.service = page.service = load(model, options, engine, status, app)
            server.service.frontend.announce()
        except Exception as error:
            status.start_failure = as_fatal(error)

    threading.Thread(target=load_model, daemon=True).start()
    server.run([listener])
    if status.failure is not None:
        raise status.failure
    if server.interrupted:
        raise KeyboardInterrupt


def load_tls(options: ServerOptions) -> ssl.SSLContext | None:
    if options.ssl_certfile is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")  # never prompt for one
        if options.ssl_ca_certs:
            context.load_verify_locations(options.ssl_ca_certs)
    except OSError as error:
        files = filter(None, (options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs))
        raise OptionError(
            f"cannot set up TLS from {', '.join(files)}",
            note=error.strerror,
            hint="the files must be readable PEM, and the key unencrypted and the certificate's own",
        ) from None
    return context
