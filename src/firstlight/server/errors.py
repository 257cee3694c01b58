"""Errors in the OpenAI protocol's shape, and in Anthropic's on its routes."""

from collections.abc import Mapping
from http import HTTPStatus

from starlette.responses import Response

from firstlight.exceptions import FirstlightError, ValidationError
from firstlight.server.wire import Json, JsonResponse

RETRY = {"Retry-After": "1"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def is_anthropic(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        kind: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        message = message.encode(errors="replace").decode()
        self.body: Json = {
            "error": {"message": message, "type": kind or HTTPStatus(status).phrase, "param": param, "code": status}
        }

    @classmethod
    def of(cls, error: FirstlightError) -> "HttpError":
        if isinstance(error, ValidationError):
            return cls(400, str(error), kind="BadRequestError", param=error.param)
        return cls(500, str(error), kind="InternalServerError")

    def anthropic_body(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return self.body | {"type": "error", "error": {"type": kind, "message": self.body["error"]["message"]}}

    def response(self, path: str) -> Response:
        return JsonResponse(self.anthropic_body() if is_anthropic(path) else self.body, self.status, self.headers)
