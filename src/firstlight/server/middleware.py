"""What wraps every route: limits on headers, the API key, CORS, counting, and the operator's own."""

import hashlib
import hmac
import inspect
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, cast

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from firstlight.config.server_options import ServerOptions
from firstlight.exceptions import OptionError
from firstlight.log import logger, quote
from firstlight.server.errors import HttpError, is_anthropic
from firstlight.server.wire import JsonResponse

MAX_HEADER_BYTES = 64 * 2**10
_METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")  # others are counted together, which bounds the series
_SECRET_ID = re.compile("[0-9a-f]{32,}", re.IGNORECASE)  # a stored response's, also where no route matches


def load_middleware(options: ServerOptions) -> list[Middleware]:
    """Those that `--middleware` names. As in vLLM, the last is the outermost."""
    loaded = []
    for name in reversed(options.middleware or ()):
        try:
            found = resolve_name(name)
        except Exception as error:  # importing runs the operator's code
            raise OptionError(f"`--middleware` {quote(name)} cannot be imported", note=repr(error)) from None
        if inspect.iscoroutinefunction(found):
            loaded.append(Middleware(BaseHTTPMiddleware, dispatch=found))
        elif isinstance(found, type):
            loaded.append(Middleware(cast(Any, found)))
        else:
            raise OptionError(f"`--middleware` {quote(name)} is neither a class nor an async function")
    return loaded


@dataclass
class Traffic:
    """The routes, and who counts their requests once the model is ready."""

    routes: Mapping[str, Route] = field(default_factory=dict)  # by their paths
    probes: set[str] = field(default_factory=lambda: {"/metrics"})  # paths that need no key, and are not counted
    count: Callable[[str, str, int, float], None] | None = None  # takes handler, method, status and seconds

    def handler(self, path: str) -> str | None:
        """The path as its route spells it, with a placeholder for any id."""
        if path in self.routes:
            return path
        return next((name for name, route in self.routes.items() if route.path_regex.match(path)), None)


def stack(options: ServerOptions, traffic: Traffic, custom: list[Middleware]) -> list[Middleware]:
    """Outermost first."""
    cors = Middleware(
        CORSMiddleware,
        allow_origins=options.allowed_origins,
        allow_methods=options.allowed_methods,
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
    )
    return [
        Middleware(_Reception, options, traffic),
        *custom,
        *([cors] if options.allowed_origins else []),
        *([Middleware(_KeyCheck, options.api_key, traffic)] if options.api_key else []),
    ]


class _Reception:
    """Sees a request first and last."""

    def __init__(self, app: ASGIApp, options: ServerOptions, traffic: Traffic) -> None:
        self._app = app
        self._options = options
        self._traffic = traffic
        self._prefix = options.path_prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        options, arrived_at, status = self._options, time.monotonic(), 500
        path = scope["path"]
        if f"{path}/".startswith(f"{self._prefix}/") and path not in self._traffic.routes:  # a proxy may leave it on
            path = path.removeprefix(self._prefix) or "/"
        scope.update(path=path, arrived_at=arrived_at)

        async def send_noted(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if options.enable_request_id_headers:
                    given = Headers(scope=scope).get("x-request-id", "")
                    safe = given if re.fullmatch(r"[!-~]{1,256}", given) else os.urandom(16).hex()
                    MutableHeaders(scope=message)["X-Request-Id"] = safe
            await send(message)

        app = self._app
        # The HTTP parser stops reading past the same limit, but lets through what came in one piece.
        if sum(len(name) + len(value) for name, value in scope["headers"]) > MAX_HEADER_BYTES:
            app = HttpError(431, f"the headers are over the limit of {MAX_HEADER_BYTES} bytes").response(path)
        try:
            await app(scope, receive, send_noted)
        finally:
            self._count(scope["method"], path, status, time.monotonic() - arrived_at)

    def _count(self, method: str, path: str, status: int, seconds: float) -> None:
        if path in self._traffic.probes or path in ("/version", "/load"):
            return
        method = method if method in _METHODS else "other"
        handler = self._traffic.handler(path)
        if self._traffic.count is not None:
            self._traffic.count(handler or "none", method, status, seconds)
        if not self._options.disable_uvicorn_access_log:  # without the query or an id, either of which can be a secret
            logger.info("%s %s %d in %.3f s", method, quote(handler or _SECRET_ID.sub("{id}", path)), status, seconds)


class _KeyCheck:
    def __init__(self, app: ASGIApp, keys: list[str], traffic: Traffic) -> None:
        self._app = app
        self._probes = traffic.probes
        self._digests = [hashlib.sha256(key.strip().encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, scope["trusted"] = self._app, self._has_key(scope)
        if scope["path"] not in self._probes and scope["method"] != "OPTIONS" and not scope["trusted"]:
            app = _unauthorized(scope["path"])
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = (token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"").strip())
        # Digests have one length, and all are compared: the time says nothing of any key.
        digests = [hashlib.sha256(key).digest() for key in offered if key]
        matches = [hmac.compare_digest(digest, known) for digest in digests for known in self._digests]
        return any(matches)


def _unauthorized(path: str) -> Response:
    challenge = {"WWW-Authenticate": "Bearer"}
    if is_anthropic(path):
        return HttpError(401, "the API key is missing or wrong", headers=challenge).response(path)
    return JsonResponse({"error": "Unauthorized"}, 401, challenge)
