"""The routes that VLLM_SERVER_DEV_MODE opens. They act on the whole server, so they are off by default."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from firstlight.readers import OneOf, read_field
from firstlight.server.service import Service
from firstlight.server.wire import JsonResponse


class _Development:
    def __init__(self, service: Service) -> None:
        self._status, self._engine = service.status, service.frontend.engine
        self._thread = ThreadPoolExecutor(1, "sleep")  # a long wait must take no thread that requests need

    async def reset_prefix_cache(self, _: Request) -> Response:
        self._status.check()
        self._engine.reset_prefix_cache()
        return JsonResponse({"success": True})

    async def sleep(self, http: Request) -> Response:
        self._status.check()
        text, mode = http.query_params.get("level", "1"), http.query_params.get("mode", "abort")
        level = int(read_field("level", OneOf("0", "1", "2"), text))
        await asyncio.wrap_future(self._thread.submit(self._engine.sleep.begin, level, mode))
        return JsonResponse({"status": "sleeping", "level": level})

    async def wake_up(self, http: Request) -> Response:
        self._status.check()
        tags = http.query_params.getlist("tags") or None
        is_awake = await asyncio.wrap_future(self._thread.submit(self._engine.sleep.end, tags))
        return JsonResponse({"status": "awake" if is_awake else "sleeping", "tags": tags})

    async def is_sleeping(self, _: Request) -> Response:
        return JsonResponse({"is_sleeping": self._engine.sleep.is_sleeping})


def development_routes(service: Service) -> list[Route]:
    if not service.options.server_dev_mode:
        return []
    handlers = _Development(service)
    posts = (handlers.reset_prefix_cache, handlers.sleep, handlers.wake_up)
    return [
        *(Route(f"/{handler.__name__}", handler, methods=["POST"]) for handler in posts),
        Route("/is_sleeping", handlers.is_sleeping),
    ]
