"""POST /v1/audio/transcriptions and /v1/audio/translations"""

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import TYPE_CHECKING

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from firstlight.exceptions import FirstlightError, ValidationError
from firstlight.frontend.transcription import Task, Transcription, find_transcription
from firstlight.log import logger, quote
from firstlight.server.admission import Demand
from firstlight.server.audio.formats import render
from firstlight.server.audio.hearing import MAX_WINDOWS_AT_ONCE, Hearing
from firstlight.server.audio.request import AudioRequest, gather_fields
from firstlight.server.audio.upload import FILE, Uploads
from firstlight.server.body import Bodies
from firstlight.server.errors import HttpError
from firstlight.server.service import Service
from firstlight.server.wire import DONE, WAITING, EventStream, Json, encode_event

if TYPE_CHECKING:
    from firstlight.frontend.media.items import Sound

TASKS: dict[str, Task] = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}
_CHUNK_OBJECTS = {"transcribe": "transcription.chunk", "translate": "translation.chunk"}


class AudioRoutes:
    def __init__(self, service: Service, bodies: Bodies) -> None:
        self.transcription = find_transcription(service.frontend.config.spec)
        self._service = service
        self._bodies = bodies
        self._uploads = Uploads(service.options)

    async def post(self, http: Request) -> ASGIApp:
        service, frontend, model = self._service, self._service.frontend, self.transcription
        if model is None:
            raise ValidationError(
                f"`{FILE}` is a recording, and the model {quote(service.names[0])} does not transcribe",
                param=FILE,
                hint="serve one that does, such as `openai/whisper-base`",
            )
        service.admission.refuse_if_full(for_media=True)
        async with self._uploads.read(http) as (fields, data):
            request = self._bodies.decode(msgspec.json.encode(gather_fields(fields)), AudioRequest)
            if service.check_model(request.model) is not None:
                raise ValidationError(
                    "an adapter cannot be used on this route", param="model", hint="use /v1/chat/completions"
                )
            order = request.order(TASKS[http.scope["path"]], model, frontend.info.defaults.sampling)

            def prepare(abandoned: threading.Event) -> Transcription:
                return model(frontend, order, self._decode(data, abandoned))

            return _Reply(service, request, await service.media_work.run(http, prepare))

    def _decode(self, data: bytes, abandoned: threading.Event) -> "Sound":
        from firstlight.frontend.media.decoding import read_sound  # it imports numpy, which text has no need of

        info = self._service.frontend.info
        assert info.media is not None
        assert info.processor is not None
        with info.media.decoding:
            if abandoned.is_set():
                raise ClientDisconnect
            try:
                return read_sound(data, info.processor.sample_rate, info.media.limits)
            except ValidationError as error:
                message = f"`{FILE}`: {error.message}"
                raise ValidationError(message, param=FILE, note=error.note, hint=error.hint) from None


class _Reply:
    """An ASGI response."""

    def __init__(self, service: Service, request: AudioRequest, transcription: Transcription) -> None:
        self._service = service
        self._request = request
        self._hearing = Hearing(service, transcription)
        self._id = f"transcribe-{os.urandom(8).hex()}"
        kind = _CHUNK_OBJECTS[transcription.order.task]
        self._head: Json = {"id": self._id, "object": kind, "created": int(time.time()), "model": service.names[0]}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        options, hearing, transcription = self._service.options, self._hearing, self._hearing.transcription
        sequences = min(len(transcription.spans), MAX_WINDOWS_AT_ONCE)
        patience_s = options.sse_keep_alive_interval if self._request.stream else 0
        # The samples are held to the end, and what the model is given of them takes at most as much again.
        demand = Demand(sequences, media_bytes=2 * transcription.sound.samples.nbytes)
        with closing(transcription), self._service.admission.hold(demand):
            if options.enable_log_requests:
                prompt = self._request.prompt[: options.max_log_len]
                logger.info("%r asks to %s with the prompt %r", self._id, transcription.order.task, prompt)
            async with aclosing(hearing.texts(receive, patience_s)) as texts:
                if self._request.stream:
                    await self._stream(texts, EventStream(send))
                else:
                    await self._whole(texts, scope, receive, send)
        if options.enable_log_outputs:
            logger.info("%r got %r", self._id, hearing.text[: options.max_log_len])

    async def _whole(self, texts: AsyncGenerator[str, None], scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in texts:
            pass
        await (await asyncio.to_thread(render, self._request.response_format, self._hearing))(scope, receive, send)

    async def _stream(self, texts: AsyncGenerator[str, None], stream: EventStream) -> None:
        text = await anext(texts, None)  # a failure up to here still gets a status of its own
        await stream.open()
        try:
            while text is not None:
                body = self._event({"type": "transcript.text.delta", "delta": text}, text) if text else WAITING
                await stream.write(body)
                text = await anext(texts, None)
            last = self._event({"type": "transcript.text.done", "text": self._hearing.text}, "", "stop")
            if self._request.stream_include_usage or self._service.options.enable_force_include_usage:
                last += encode_event(self._head | {"choices": [], "usage": self._usage()})
        except ClientDisconnect:
            last = b""
        except FirstlightError as error:
            last = encode_event(HttpError.of(error).body)
        await stream.close(last + DONE)

    def _event(self, fields: Json, content: str, finish_reason: str | None = None) -> bytes:
        """Nothing in a request says whether OpenAI's shape or vLLM's is expected. Their keys differ, so it has both."""
        request = self._request
        chunk = self._head | {"choices": [{"delta": {"content": content}, "finish_reason": finish_reason}]}
        if request.stream_include_usage and request.stream_continuous_usage_stats:
            chunk["usage"] = self._usage()
        return encode_event(fields | chunk)

    def _usage(self) -> Json:
        prompt, output = self._hearing.num_prompt_tokens, self._hearing.num_output_tokens
        return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
