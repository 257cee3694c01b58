"""GET and DELETE /v1/responses/{id}, and POST /v1/responses/{id}/cancel"""

import asyncio

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from firstlight.exceptions import ValidationError
from firstlight.server.dialects.responses_store import ResponseStore
from firstlight.server.wire import JsonResponse

_ID = "response_id"


def stored_response_routes(store: ResponseStore) -> list[Route]:
    async def stop(response_id: str) -> None:
        if running := store.running.get(response_id):
            running.cancelled.set()
            await asyncio.wait([running.task])

    async def get_or_delete(http: Request) -> Response:
        response_id = http.path_params[_ID]
        if http.method == "DELETE":
            await stop(response_id)
            store.delete(response_id)
            return JsonResponse({"id": response_id, "object": "response", "deleted": True})
        if http.query_params.get("stream", "").lower() in ("true", "1"):
            raise ValidationError("`stream` is not supported for a stored response", param="stream")
        return JsonResponse(msgspec.Raw((store.running.get(response_id) or store.get(response_id, _ID)).response))

    async def cancel(http: Request) -> Response:
        await stop(http.path_params[_ID])
        response = msgspec.json.decode(store.get(http.path_params[_ID], _ID).response)
        if not response["background"]:
            raise ValidationError("only a `background` response can be cancelled", param=_ID)
        return JsonResponse(response)

    return [
        Route("/v1/responses/{response_id}", get_or_delete, methods=["GET", "DELETE"]),
        Route("/v1/responses/{response_id}/cancel", cancel, methods=["POST"]),
    ]
