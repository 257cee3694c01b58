"""Runs inside a Ray actor: starts a node's ranks as its children, and answers the front's questions about the node.

Each connection carries one request.
"""

import itertools
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from msgspec import structs

from firstlight.config.cpu_seats import cpu_seats
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Seat
from firstlight.config.vllm_options import ADDRESS_VARIABLE
from firstlight.engine.launcher import RankProcess
from firstlight.engine.messages import Notice
from firstlight.engine.ray import wire
from firstlight.engine.ray.files import find_files
from firstlight.engine.ray.wire import BEAT_S, Line, ToHost
from firstlight.engine.seats import find_seats
from firstlight.exceptions import EngineError, FirstlightError, OptionError, ResourceError
from firstlight.log import format_bytes, logger

_HANDSHAKE_S = 10
_MAX_STRANGERS = 64  # connections that have yet to prove themselves


def open_host(address: str, key: bytes, environment: Mapping[str, str]) -> tuple[str, int]:
    """Returns where it listens. The node's own variables win over the front's."""
    for name, value in environment.items():
        os.environ.setdefault(name, value)
    logger.setLevel(logging.INFO)
    host = Host(os.environ.get(ADDRESS_VARIABLE) or address, key)
    return host.address


class Host:
    def __init__(self, address: str, key: bytes) -> None:
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self._listener = socket.create_server((address, 0), family=family)
        except OSError as error:
            hint = f"set {ADDRESS_VARIABLE} to one of the node's own addresses before `ray start`"
            raise OptionError(f"cannot listen at {address}: {error.strerror}", hint=hint) from None
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self._key = key
        self._strangers = threading.BoundedSemaphore(_MAX_STRANGERS)
        self._tickets = itertools.count()
        self._attached: dict[int, socket.socket] = {}
        _in_background(self._accept)

    def _accept(self) -> None:
        while self._strangers.acquire():
            try:
                _in_background(self._serve, self._listener.accept()[0])
            except (OSError, RuntimeError):  # out of descriptors or threads, for now
                self._strangers.release()
                time.sleep(BEAT_S)

    def _serve(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(_HANDSHAKE_S)
            wire.authenticate(connection, self._key, is_host=True)
        except OSError:
            return connection.close()
        finally:
            self._strangers.release()
        connection.settimeout(None)
        line = Line[ToHost](connection, ToHost)
        request = line.receive()
        if isinstance(request, wire.Attach):
            self._attached[ticket := next(self._tickets)] = connection
            return line.send(wire.Attached(ticket))
        try:
            self._answer(request, line)
        except FirstlightError as error:
            line.send(wire.Refusal.of(error))
        except Exception as error:
            line.send(wire.Refusal.of(EngineError(f"its actor raised {error!r}", hint="report this as an issue")))
        return line.close()

    def _answer(self, request: ToHost | None, line: Line[ToHost]) -> None:
        match request:
            case wire.AskTime():
                line.send(wire.Time(time.monotonic()))
            case wire.AskSeats():
                with _reporting(line):
                    line.send(wire.Seats(self._seats(request)))
            case wire.AskFiles(files, download_dir, with_code):
                options = EngineOptions(model=os.sep, download_dir=download_dir, trust_remote_code=with_code)
                with _reporting(line):
                    line.send(wire.Files(find_files(files, options, _announce_download())))
            case wire.Run(ticket):
                _run_rank(self._attached.pop(ticket), line)

    def _seats(self, request: wire.AskSeats) -> list[Seat]:
        options = EngineOptions(model=os.sep, device=request.device, data_parallel_size=request.count)
        seats = find_seats(options)
        if request.device == "auto" and seats[0].gpu:  # it works, but Ray was told to leave it alone
            seats = cpu_seats(request.count)
        most_threads = max(1, request.num_cpus // request.count)
        return [
            structs.replace(seat, node=self.address[0], num_threads=min(seat.num_threads, most_threads))
            for seat in seats
        ]


def _run_rank(connection: socket.socket, line: Line[ToHost]) -> None:
    try:
        process = RankProcess(connection)
    except (OSError, RuntimeError) as error:
        raise ResourceError(f"cannot start a process: {error}") from None

    def pass_output() -> None:
        while data := process.read_output():
            line.send(wire.Output(data))

    def obey() -> None:
        while isinstance(order := line.receive(), wire.Signal):
            process.send_signal(order.number)
        process.send_signal(signal.SIGKILL)

    try:
        output = _in_background(pass_output)
        orders = _in_background(obey)
        while (ending := process.wait(BEAT_S)) is None:
            line.send(wire.Beat(process.vitals()))
        output.join(1)  # a child of the rank's could hold the pipe open
        line.send(wire.Ended(ending))
        orders.join()  # the front hangs up first: closing on an unread signal would reset the connection
    finally:
        process.close()


class _LogToFront(logging.Handler):
    def __init__(self, line: Line[ToHost]) -> None:
        super().__init__()
        self._line, self._thread = line, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self._line.send(Notice(record.levelno, self.format(record)))


@contextmanager
def _reporting(line: Line[ToHost]) -> Iterator[None]:
    """Meanwhile the front gets beats, and what this thread logs."""
    done, handler = threading.Event(), _LogToFront(line)

    def beat() -> None:
        while not done.wait(BEAT_S):
            line.send(wire.Beat())

    _in_background(beat)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        done.set()


def _announce_download() -> Callable[[int, int], None]:
    totals = set()

    def on_download(done_bytes: int, total_bytes: int) -> None:
        if total_bytes not in totals:
            totals.add(total_bytes)
            logger.info("downloading %s", format_bytes(total_bytes))

    return on_download


def _in_background(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
