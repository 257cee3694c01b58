"""GET /, its files, and GET /page/state. They answer from the first moment."""

import asyncio
import time
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from firstlight.server.errors import HttpError
from firstlight.server.page.files import file_routes
from firstlight.server.page.overview import overview
from firstlight.server.status import Status
from firstlight.server.wire import Json, JsonResponse
from firstlight.startup import Startup
from firstlight.version import __version__

if TYPE_CHECKING:
    from firstlight.server.service import Service

_HOLD_S = {"ready": 1.0, "failed": 0.0, "stopping": 0.0}  # a server that is ending waits for its replies
_STARTING_HOLD_S, _LOOK_S = 0.25, 0.05


class Page:
    def __init__(self, name: str, status: Status, startup: Startup) -> None:
        self.service: Service | None = None  # set before the phase is `ready`
        self._name = name
        self._status = status
        self._startup = startup

    def routes(self, path_prefix: str) -> list[Route]:
        return [*file_routes(path_prefix), Route("/page/state", self._state)]

    async def _state(self, http: Request) -> Response:
        """While the phase is still `?phase=`, the reply is held back for a moment.

        So the page always has a request waiting, and needs no timer. A browser slows the timers of a hidden tab, which
        would then miss a failure: the server ends within a second of one.
        """
        trusted, known = http.scope.get("trusted", True), http.query_params.get("phase", "")
        deadline = time.monotonic() + _HOLD_S.get(known, _STARTING_HOLD_S)
        while (health := self._health(trusted))["phase"] == known and time.monotonic() < deadline:
            await asyncio.sleep(_LOOK_S)
        details = self._details(health["phase"]) if trusted else {"locked": True}
        return JsonResponse(health | details, headers={"Cache-Control": "no-store"})

    def _health(self, trusted: bool) -> Json:
        """What `/health` tells this client."""
        try:
            self._status.check(trusted=trusted)
        except HttpError as error:
            return error.body
        return {"phase": "ready"}

    def _details(self, phase: str) -> Json:
        startup = self._startup
        details = {
            "name": self._name,
            "version": __version__,
            "elapsed_s": startup.elapsed_s,
            "phase_seconds": startup.seconds.copy(),
        }
        return details | overview(self.service) if phase == "ready" and self.service else details
