"""Makes one streamed request of an OpenAI-compatible server, and times what comes back."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from firstlight.bench.connection import FAILURES, Client, Response
from firstlight.log import printable

_PATIENCE_S = 6 * 3600  # a thousand long prompts can queue for hours on a CPU
_MOST_LINE_BYTES, _MOST_ERROR_BYTES = 64 * 2**20, 64 * 2**10


@dataclass
class Timing:
    """Times are by `time.perf_counter`. Counts are the server's own, if it gives any."""

    started_at: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that stand for output
    pieces: list[str] = field(default_factory=list)
    num_prompt_tokens: int = 0
    num_cached_tokens: int | None = None
    num_output_tokens: int = 0
    status: int = 0
    error: str | None = None

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.started_at

    @property
    def e2el(self) -> float:
        return self.arrivals[-1] - self.started_at

    @property
    def tpot(self) -> float:
        return (self.arrivals[-1] - self.arrivals[0]) / max(1, self.num_output_tokens - 1)

    @property
    def token_arrivals(self) -> list[float]:
        """Some servers send the reason for finishing in a chunk of its own, which is no token."""
        return self.arrivals[: self.num_output_tokens]


class _Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _BadAnswerError(Exception):
    pass


_decode = msgspec.json.Decoder(_Chunk).decode


async def time_request(client: Client, route: str, body: bytes) -> Timing:
    """A failure is noted in the result."""
    timing = Timing(time.perf_counter())
    try:
        async with asyncio.timeout(_PATIENCE_S), client.request(route, body) as response:
            timing.status = response.status
            if response.status != 200:
                raise _BadAnswerError(await describe_refusal(response))
            await _follow(response, timing)
    except (*FAILURES, _BadAnswerError) as error:
        timing.error = describe_failure(error)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        timing.error = f"an event is not a chunk of a completion: {describe_failure(error)}"
    return timing


def describe_failure(error: Exception) -> str:
    return printable(str(error) or type(error).__name__)[:500]


async def describe_refusal(response: Response) -> str:
    body = await response.read(_MOST_ERROR_BYTES)
    text = body.decode(errors="replace")
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        text = _message(_decode(body).error or text)
    return printable(f"the server answered {response.status}: {text}")[:500]


def _message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)


async def _follow(response: Response, timing: Timing) -> None:
    unread, has_ended = bytearray(), False
    while (data := await response.read_some()) is not None:
        now = time.perf_counter()
        unread += data
        if b"\n" not in data and len(unread) <= _MOST_LINE_BYTES:
            continue
        *lines, unread = unread.split(b"\n")
        if len(unread) > _MOST_LINE_BYTES:
            raise _BadAnswerError(f"a line of the stream is over {_MOST_LINE_BYTES} bytes")
        for event in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            has_ended |= event == b"[DONE]" or (bool(event) and _take(_decode(event), timing, now))
    if not timing.arrivals:
        raise _BadAnswerError("the answer is not a stream of completion chunks")
    if not has_ended:
        raise _BadAnswerError("the stream ended before the completion did")


def _take(chunk: _Chunk, timing: Timing, now: float) -> bool:
    """Returns whether the chunk ends a choice."""
    if chunk.error:
        raise _BadAnswerError(f"the stream ended in an error: {_message(chunk.error)}")
    if usage := chunk.usage:
        timing.num_prompt_tokens, timing.num_output_tokens = usage.prompt_tokens or 0, usage.completion_tokens or 0
        timing.num_cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    for choice in chunk.choices or ():
        delta = choice.delta or _Delta()
        text = choice.text or delta.content or delta.reasoning or delta.reasoning_content or ""
        # Some servers name the role before they have computed anything.
        if text or not delta.role or delta.tool_calls or choice.finish_reason:
            timing.arrivals.append(now)
            timing.pieces.append(text)
    return any(choice.finish_reason for choice in chunk.choices or ())
