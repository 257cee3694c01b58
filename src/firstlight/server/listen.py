"""The listening socket. It is opened before anything else, so a taken port fails at once."""

import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from firstlight.config.server_options import ServerOptions
from firstlight.exceptions import FirstlightError, OptionError, ResourceError
from firstlight.log import logger, quote

_BACKLOG = 2048


@contextmanager
def bind(options: ServerOptions) -> Iterator[socket.socket]:
    with ExitStack() as cleanup:
        try:
            if options.uds:
                listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                _remove_if_stale(options.uds)
                listener.bind(options.uds)
                cleanup.callback(Path(options.uds).unlink, missing_ok=True)
            else:
                found = socket.getaddrinfo(options.host or "0.0.0.0", options.port, type=socket.SOCK_STREAM)
                family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
                listener = cleanup.enter_context(socket.socket(family, kind, protocol))
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(address)
            listener.listen(_BACKLOG)
        except (OSError, ValueError) as error:
            raise _cannot_listen(options, error) from None
        yield listener


def announce(listener: socket.socket, options: ServerOptions) -> None:
    if options.uds:
        logger.info("listening on unix:%s", options.uds)
        return
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if not options.api_key and not address.is_loopback:
        logger.warning("anyone who can reach this machine can use the model; pass `--api-key` or `--host 127.0.0.1`")
    scheme = "https" if options.ssl_certfile else "http"
    url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
    page = f"{scheme}://localhost:{port}" if address.is_unspecified else "it"  # browsers refuse 0.0.0.0
    logger.info("listening on %s%s", url, "" if options.disable_page else f" (open {page} in a browser)")


def _remove_if_stale(path: str) -> None:
    """A server that was killed leaves its socket file behind."""
    with socket.socket(socket.AF_UNIX) as probe:
        if Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _cannot_listen(options: ServerOptions, error: Exception) -> FirstlightError:
    reason, number = getattr(error, "strerror", None) or error, getattr(error, "errno", None)
    kind = "port-in-use" if number == errno.EADDRINUSE else None
    if options.uds:
        message = f"cannot listen on {quote(options.uds)}: {reason}"
        return ResourceError(message, hint="pass `--uds` another path", kind=kind)
    message = f"cannot listen on {quote(options.host)} port {options.port}: {reason}"
    if number not in (errno.EADDRINUSE, errno.EACCES):
        return OptionError(message, hint="pass `--host 127.0.0.1`, or another address of this machine")
    hint = f"pass another port, such as `--port {max(8000, options.port % 65535 + 1)}`"
    return ResourceError(message, note=_name_owner(options.port) if kind else None, hint=hint, kind=kind)


def _name_owner(port: int) -> str | None:
    with suppress(psutil.Error, OSError):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,) and connection.pid:
                return f"process {connection.pid}, {quote(psutil.Process(connection.pid).name())}, holds it"
    return None
