"""A finished transcript in each `response_format`."""

import html
import math
import zlib
from collections.abc import Sequence

from starlette.responses import Response

from firstlight.frontend.transcription import Segment
from firstlight.server.audio.hearing import Hearing
from firstlight.server.wire import Json, JsonResponse, finite

_FRAMES_PER_SECOND = 100  # the unit of `seek`


def render(response_format: str, hearing: Hearing) -> Response:
    transcription, segments = hearing.transcription, hearing.segments
    order, seconds = transcription.order, len(transcription.sound.samples) / transcription.sound.rate
    body: Json = {"text": hearing.text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    match response_format:
        case "text":
            return Response(f"{hearing.text}\n", media_type="text/plain")
        case "srt":
            return Response(as_srt(segments), media_type="text/plain")
        case "vtt":
            return Response(as_vtt(segments), media_type="text/vtt")
        case "verbose_json":
            listed = [_verbose(index, each, order.params.temperature) for index, each in enumerate(segments)]
            language = transcription.language or "unknown"
            body |= {"task": order.task, "language": language, "duration": seconds, "segments": listed, "words": None}
        case "diarized_json":
            kind = {"type": "transcript.text.segment"}
            listed = [kind | {"id": f"seg_{index}"} | _timed(each) for index, each in enumerate(segments)]
            body |= {"task": order.task, "duration": seconds, "segments": listed}
    return JsonResponse(body)


def as_srt(segments: Sequence[Segment]) -> str:
    return "".join(
        f"{number}\n{_clock(each.start_s, ',')} --> {_clock(each.end_s, ',')}\n{_one_line(each.text)}\n\n"
        for number, each in enumerate(segments, 1)
    )


def as_vtt(segments: Sequence[Segment]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_clock(each.start_s, '.')} --> {_clock(each.end_s, '.')}\n{html.escape(_one_line(each.text), False)}\n\n"
        for each in segments
    )


def _timed(segment: Segment) -> Json:
    speaker = {} if segment.speaker is None else {"speaker": segment.speaker}
    return {"start": round(segment.start_s, 3), "end": round(segment.end_s, 3), "text": segment.text} | speaker


def _verbose(index: int, segment: Segment, temperature: float) -> Json:
    data = segment.text.encode()
    return {
        "id": index,
        "seek": round(segment.window_start_s * _FRAMES_PER_SECOND),
        **_timed(segment),
        "tokens": segment.token_ids,
        "temperature": temperature,
        "avg_logprob": finite(segment.avg_logprob),
        "compression_ratio": len(data) / len(zlib.compress(data)),
        "no_speech_prob": segment.no_speech_prob,
    }


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


def _one_line(text: str) -> str:
    """A blank line would end the cue, and an arrow would start another."""
    line = " ".join(text.split())
    while "-->" in line:
        line = line.replace("-->", "->")
    return line
