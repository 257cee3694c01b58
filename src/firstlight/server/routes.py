"""The routes that need the model."""

import asyncio
from collections.abc import Callable
from functools import partial

import prometheus_client
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from firstlight.frontend.media.parts import parts_of_chat
from firstlight.server import adapters, pooling, requests
from firstlight.server.audio.request import AudioRequest
from firstlight.server.audio.routes import TASKS, AudioRoutes
from firstlight.server.body import Bodies
from firstlight.server.chat import ChatReply
from firstlight.server.completions import CompletionReply, CompletionRequest
from firstlight.server.development import development_routes
from firstlight.server.dialects.messages import MessagesReply, count_message_tokens
from firstlight.server.dialects.messages_request import CountRequest, MessagesRequest
from firstlight.server.dialects.request import Dialect
from firstlight.server.dialects.responses import ResponsesReply, count_input_tokens
from firstlight.server.dialects.responses_request import ResponsesRequest
from firstlight.server.dialects.responses_routes import stored_response_routes
from firstlight.server.openapi.document import document
from firstlight.server.service import Service
from firstlight.server.tokenization import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from firstlight.server.turn import ChatRequest
from firstlight.server.wire import JsonResponse
from firstlight.version import __version__

VLLM_VERSION = "0.32.0"  # the release whose interfaces are followed; clients choose features by it
_POSTS: dict[str, tuple[type[requests.Request], Callable[..., ASGIApp]]] = {
    "/v1/completions": (CompletionRequest, CompletionReply),
    "/v1/chat/completions": (ChatRequest, ChatReply),
    "/v1/responses": (ResponsesRequest, ResponsesReply),
    "/v1/responses/input_tokens": (ResponsesRequest, count_input_tokens),
    "/v1/messages": (MessagesRequest, MessagesReply),
    "/v1/messages/count_tokens": (CountRequest, count_message_tokens),
    **pooling.POSTS,
    "/tokenize": (TokenizeRequest, tokenize),
    "/detokenize": (DetokenizeRequest, detokenize),
}


class _Routes:
    """All are coroutines, so that the probes never wait for a thread."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._bodies = Bodies(service.options, takes_media=service.frontend.info.media is not None)
        self.audio = AudioRoutes(service, self._bodies)
        self.for_adapters = adapters.adapter_routes(service.adapters, self._bodies)

    async def version(self, _: Request) -> Response:
        return JsonResponse({"version": VLLM_VERSION, "firstlight": __version__})

    async def load(self, _: Request) -> Response:
        return JsonResponse({"server_load": self._service.admission.num_requests})

    async def metrics(self, _: Request) -> Response:
        text = prometheus_client.generate_latest(self._service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def openapi(self, _: Request) -> Response:
        options, pools = self._service.options, self._service.frontend.info.model.pooling
        served = {*pooling.paths_served(pools), "/tokenize", "/detokenize"} if pools else _POSTS.keys() - pooling.POSTS
        shapes = {path: shape for path, (shape, _) in _POSTS.items() if path in served}
        shapes |= dict.fromkeys(TASKS if self.audio.transcription else (), AudioRequest)
        described = shapes | (adapters.REQUESTS if self.for_adapters else {})
        return JsonResponse(document(described, root_path=options.root_path, guarded=bool(options.api_key)))

    async def models(self, _: Request) -> Response:
        service = self._service
        if service.status.failure:
            service.status.check()
        allowed = dict.fromkeys(("allow_sampling", "allow_logprobs", "allow_view"), True)
        common = {
            "object": "model",
            "created": service.started,
            "owned_by": "vllm",  # clients tell the kind of server by it
            "root": service.frontend.info.options.model,
            "parent": None,
            "max_model_len": service.frontend.config.memory.max_model_len,
            "permission": [{"id": "modelperm-0", "object": "model_permission", "created": service.started} | allowed],
        }
        cards = [{"id": name} | common for name in service.names]
        for module, _adapter, loaded_at in service.adapters.by_name.values():
            own = {"created": loaded_at, "root": module.path, "parent": module.base_model_name or service.names[0]}
            cards.append({"id": module.name} | common | own)
        return JsonResponse({"object": "list", "data": cards})

    async def post(self, http: Request) -> ASGIApp:
        service, (shape, answer) = self._service, _POSTS[http.scope["path"]]
        if issubclass(shape, requests.QueuedRequest | Dialect):
            service.admission.refuse_if_full()

        def prepare(body: bytes) -> ASGIApp | requests.Request:
            """A request with media comes back unanswered, for other threads to go on with."""
            request = self._bodies.decode(body, shape)
            service.check_model(request.model)
            if isinstance(request, Dialect):
                request = request.translate(service)
            if isinstance(request, requests.QueuedRequest):
                request.take_headers(http.headers)
                request.check()
            parts = parts_of_chat(getattr(request, "messages", None)) if service.frontend.info.media else []
            self._bodies.check_text(len(body) - sum(len(part.source) for part in parts if isinstance(part.source, str)))
            return request if parts else answer(service, request)

        async with self._bodies.read(http) as body:
            prepared = await asyncio.to_thread(prepare, body)  # tokenizing and grammars can take a while
            if not isinstance(prepared, requests.Request):
                return prepared
            if isinstance(prepared, requests.GenerationRequest):
                service.admission.refuse_if_full(for_media=True)
            return await service.media_work.run(http, partial(answer, service, prepared))


def routes_for(service: Service) -> list[Route]:
    handlers = _Routes(service)
    return [
        *(Route(path, handlers.post, methods=["POST"]) for path in _POSTS),
        *(Route(path, handlers.audio.post, methods=["POST"]) for path in TASKS),
        *stored_response_routes(service.responses),
        *development_routes(service),
        *handlers.for_adapters,
        Route("/version", handlers.version),
        Route("/load", handlers.load),
        Route("/metrics", handlers.metrics),
        Route("/openapi.json", handlers.openapi),
        Route("/v1/models", handlers.models),
    ]
