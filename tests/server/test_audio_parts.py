"""The parts of the audio routes that need no model. test_audio.py has the whole."""

import asyncio

import pytest
from starlette.requests import Request

from firstlight.config.server_options import ServerOptions
from firstlight.frontend.transcription import Segment
from firstlight.server.audio.formats import as_srt, as_vtt
from firstlight.server.audio.request import gather_fields
from firstlight.server.audio.upload import Uploads
from firstlight.server.errors import HttpError

FILE = b"\r\n--cu\r\n--cutlet\xff\r\n"
HEAD = b'--cut\r\ncontent-disposition: form-data; name="%s"%s\r\n\r\n'
FIELDS = [(b"prompt", "Öl".encode()), (b"include[]", b"a"), (b"include[]", b"b"), (b"language", b"")]
BODY = b"".join(HEAD % (name, b"") + value + b"\r\n" for name, value in FIELDS)
BODY += HEAD % (b"file", b'; filename="a;b.wav"\r\nContent-Type: audio/wav') + FILE + b"\r\n--cut--\r\n"


def request_of(pieces):
    """It stalls after its pieces, unless the last is empty."""
    messages = [{"type": "http.request", "body": piece, "more_body": bool(piece)} for piece in pieces]

    async def receive():
        return messages.pop(0) if messages else await asyncio.Future()

    return Request({"type": "http", "headers": [(b"content-type", b'Multipart/Form-Data; boundary="cut"')]}, receive)


async def read(uploads, pieces):
    async with uploads.read(request_of(pieces)) as (fields, data):
        return gather_fields(fields), data


@pytest.mark.parametrize("size", [1, 7, len(BODY)])
def test_a_form_reads_the_same_in_any_pieces(size):
    pieces = [BODY[start : start + size] for start in range(0, len(BODY), size)]
    expected = {"prompt": "Öl", "include": ["a", "b"]}, FILE
    assert asyncio.run(read(Uploads(ServerOptions()), [*pieces, b""])) == expected


def test_an_upload_that_stalls_or_never_ends_is_cut_off():
    uploads = Uploads(ServerOptions(client_timeout=0.01, max_audio_clip_filesize_mb=0.1))
    with pytest.raises(HttpError, match="nothing more of the body came"):
        asyncio.run(read(uploads, [BODY[:50]]))
    with pytest.raises(HttpError, match="`file` is over the limit of 104857 bytes"):
        asyncio.run(read(uploads, [HEAD % (b"file", b""), *[bytes(2**16)] * 2]))


def test_uploads_share_a_budget_and_give_it_back():
    uploads = Uploads(ServerOptions(max_audio_clip_filesize_mb=2))
    pieces = [HEAD % (b"file", b"") + bytes(2**21) + b"\r\n--cut--\r\n", b""]

    async def hold(count):
        async with uploads.read(request_of(pieces)):
            if count > 1:
                await hold(count - 1)

    with pytest.raises(HttpError, match="too many large requests"):
        asyncio.run(hold(5))
    asyncio.run(hold(4))


def test_no_text_breaks_a_cue():
    segments = [Segment(0, 59.9996, " a\n\n<b> & c ---> d"), Segment(3723.5, 3725.25, " e")]
    assert as_srt(segments) == (
        "1\n00:00:00,000 --> 00:01:00,000\na <b> & c -> d\n\n2\n01:02:03,500 --> 01:02:05,250\ne\n\n"
    )
    assert as_vtt(segments[:1]) == "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\na &lt;b&gt; &amp; c -&gt; d\n\n"
