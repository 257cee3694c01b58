"""The application. It answers from the first moment, and gets its routes when the model is ready."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from firstlight.config.server_options import ServerOptions
from firstlight.exceptions import FirstlightError
from firstlight.server import middleware
from firstlight.server.errors import HttpError
from firstlight.server.status import Status


class App:
    def __init__(self, options: ServerOptions, status: Status, custom: list[Middleware]) -> None:
        self._status = status
        self._traffic = middleware.Traffic()
        errors: dict[Any, Any] = dict.fromkeys(
            (HttpError, FirstlightError, HTTPException, ClientDisconnect, Exception), _refuse
        )
        self.asgi = Starlette(middleware=middleware.stack(options, self._traffic, custom), exception_handlers=errors)
        self.asgi.router.redirect_slashes = False  # a redirect is built from the Host header, the client's to choose
        self.asgi.router.default = self._not_yet
        self.add_probes([Route("/health", self._health), Route("/ping", self._health, methods=["GET", "POST"])])

    def add_probes(self, routes: Collection[Route]) -> None:
        """Routes that answer from the first moment and without a key, and are neither logged nor counted."""
        self._add(routes)
        self._traffic.probes.update(route.path for route in routes)

    def open(self, routes: Iterable[Route], count: Callable[[str, str, int, float], None]) -> None:
        self._add(routes)
        self._traffic.count = count
        self.asgi.router.default = self.asgi.router.not_found

    def _add(self, routes: Iterable[Route]) -> None:
        router = self.asgi.router
        router.routes = [*routes, *router.routes]  # tried in order, so that the model's come first
        self._traffic.routes = {route.path: route for route in router.routes if isinstance(route, Route)}

    async def _health(self, request: Request) -> Response:
        self._status.check(trusted=request.scope.get("trusted", True))
        return Response()

    async def _not_yet(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._status.check(trusted=scope.get("trusted", True))
        await self.asgi.router(scope, receive, send)  # it became ready just now


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HttpError):
        return error.response(path)
    if isinstance(error, FirstlightError):
        return HttpError.of(error).response(path)
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, error.detail, headers=error.headers).response(path)
    if isinstance(error, ClientDisconnect):  # nobody is left to read it
        return Response(status_code=499)
    return HttpError(500, "the server failed; its log has the details", kind="InternalServerError").response(path)
