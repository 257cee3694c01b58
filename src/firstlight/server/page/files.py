"""The page's files. They hold nothing of the model or the server, so they need no key."""

from pathlib import Path
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml", ".txt": "text/plain"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",  # a blob is a file that the user has attached
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next, no string can become markup, even by mistake
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def file_routes(path_prefix: str) -> list[Route]:
    """Without a prefix the page's links are relative, so it also works behind a proxy that nobody has named."""
    index = (_FOLDER / "index.html").read_text("utf-8").replace("{root}", quote(path_prefix) or ".")
    others = (file for file in sorted(_FOLDER.iterdir()) if file.suffix in _TYPES)
    return [
        _route("/", index.encode(), "text/html"),
        *(_route(f"/page/{file.name}", file.read_bytes(), _TYPES[file.suffix]) for file in others),
    ]


def _route(path: str, content: bytes, media_type: str) -> Route:
    async def answer(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(path, answer)
