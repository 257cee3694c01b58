"""Each limit that the docs state for a request, at the limit and far past it, on a server under caps."""

import http.client
import itertools
import json
import re
import select
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

import numpy as np
import psutil
import pytest
from tokenizers import Tokenizer

from tests.limits.caps import CPU_S, capped
from tests.limits.inputs import KI, MI, array_of, jpeg, png, wav, with_raw, words
from tests.support import media
from tests.support.checkpoints import write_checkpoint
from tests.support.pooling import write_pooling_model
from tests.support.server import serve, wait_until
from tests.support.vision import write_seeing
from tests.support.whisper import write_whisper

pytestmark = pytest.mark.full
CONTEXT = 128 * KI


class Request(NamedTuple):
    path: str
    body: object  # a value for JSON, bytes, or an iterator of bytes that is sent in chunks until the reply comes
    headers: bytes = b"Content-Type: application/json\r\n"


def complete(raw=b"", **fields):
    return Request("/v1/completions", with_raw({"prompt": "a", "max_tokens": 1} | fields, raw))


def chat(content="a", raw=b"", **fields):
    messages = [{"role": "user", "content": content}]
    return Request("/v1/chat/completions", with_raw({"messages": messages, "max_tokens": 2} | fields, raw))


def shaped(**form):
    return complete(max_tokens=4, structured_outputs=form)


def showing(*files, kind="image_url", **fields):
    return chat([{"type": kind, kind: media.data_url(file)} for file in files], **fields)


def upload(file, prompt=b"a"):
    head = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n'
    pieces = [[head % b"user", prompt, b"\r\n", head % b"file"], file, [b"\r\n--b--\r\n"]]
    headers = b"Content-Type: multipart/form-data; boundary=b\r\n"
    return Request("/v1/audio/transcriptions", itertools.chain(*pieces), headers)


def long_text(size, **fields):
    if size > 256 * MI:
        return Request("/v1/completions", itertools.chain([b'{"prompt": "'], itertools.repeat(b"a" * MI, size // MI)))
    return complete(b'"%b"' % words(size - 200).encode(), prompt="RAW", **fields)


def nested_schema(depth):
    return {"type": "null"} if depth == 1 else {"type": "object", "properties": {"a": nested_schema(depth - 1)}}


def wide_schema(size):
    return {"type": "object", "properties": {f"{index:06}": {"type": "null"} for index in range(size // 28 - 10)}}


def tools(count):
    parameters = {"type": "object", "properties": {"a": {"type": "string"}}}
    return [{"type": "function", "function": {"name": f"f{index}", "parameters": parameters}} for index in range(count)]


def referring_tool(size):
    properties = {f"{index:06}": {"$ref": "#/$defs/a"} for index in range(2000)}
    parameters = {"properties": properties, "$defs": {"a": {"type": "integer"}}, "title": "a" * (size - 100 * KI)}
    return {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}


def bad_words(count, length):
    return complete(max_tokens=4, bad_words=[f"{index} {words(length)}"[:length] for index in range(count)])


def video(count):
    return media.video_file(np.zeros((count, 32, 32, 3), np.uint8), 100, "mjpeg")


def frames(count):
    settings = {"media_io_kwargs": {"video": {"num_frames": count}}, "truncate_prompt_tokens": 1000}
    return showing(video(count), kind="video_url", **settings)


class Limit(NamedTuple):
    model: str
    make: Callable[[int], Request]
    at: int
    past: int
    refusal: str  # a pattern for the status and the reply, past the limit
    answer: str = "^200"  # the same at the limit, where another limit may refuse it


TOO_LONG = "^400.*maximum context length"
LIMITS = {
    "headers": Limit(
        "text",
        lambda size: complete()._replace(headers=complete().headers + b"X-A: %b\r\n" % (b"a" * (size - 200))),
        *(64 * KI, 64 * MI, "^400|^431"),
    ),
    "body": Limit("text", long_text, 32 * MI, 2**40, "^413.*--max-request-bytes", TOO_LONG),
    "body, truncated": Limit(
        "text", lambda size: long_text(size, truncate_prompt_tokens=4096), 32 * MI, 256 * MI, "^413"
    ),
    "body, truncated to the context": Limit(  # a later check spares the engine 128K tokens
        "text",
        lambda size: long_text(size, truncate_prompt_tokens=-1, logprobs=21),
        *(32 * MI, 256 * MI, "^413", "^400.*logprobs"),
    ),
    "JSON levels": Limit(
        "text", lambda n: complete(b"[" * (n - 1) + b"]" * (n - 1), user="RAW"), 200, 8 * MI, "^400.*200 levels"
    ),
    "JSON arrays, objects and keys": Limit(
        "text", lambda n: complete(array_of(b"{}", n - 5), user="RAW"), 512 * KI, 8 * MI, "^400.*524288 arrays"
    ),
    "JSON keys, as messages": Limit(
        "text",
        lambda n: chat(raw=array_of(b'{"role":"user","content":"a"}', n // 3 - 2), messages="RAW"),
        *(512 * KI, 3 * MI, "^400.*524288 arrays", TOO_LONG),
    ),
    "JSON values": Limit(
        "text",
        lambda n: Request("/detokenize", with_raw({"tokens": "RAW"}, array_of(b"9", n))),
        *(4 * MI, 15 * MI, "^400.*4194304 values"),
    ),
    "prompts": Limit("text", lambda n: complete(prompt=["a"] * n), 1024, 4 * 10**6, "^400.*limit is 1024"),
    "n": Limit("text", lambda n: complete(n=n), 16384, 2**40, "^400.*1 to 16384"),
    "n times prompts": Limit(
        "text", lambda n: complete(prompt=["a"] * 1024, n=n // 1024), 16384, 16 * MI, "^400.*limit is 16384"
    ),
    "prompts and options, times n": Limit(
        "text",
        lambda size: complete(prompt=[9] * 4000, n=size // (16 * KI)),
        *(64 * MI, 256 * MI, "^400.*repeated for each choice"),
    ),
    "allowed_token_ids": Limit(
        "text", lambda n: complete(allowed_token_ids=[9] * n, n=63), MI, 4 * 10**6, "^400.*at most 1048576"
    ),
    "a prompt's logprobs, times n": Limit(
        "text",
        lambda count: complete(prompt=[9] * 512, echo=True, logprobs=15, n=count // (512 * 16)),
        *(MI, 128 * MI, "^400.*repeated for each choice"),
    ),
    "max_tokens": Limit(
        "text", lambda n: complete(max_tokens=n, allowed_token_ids=[2]), CONTEXT, 2**62, "^400.*maximum context"
    ),
    "logprobs": Limit("text", lambda n: complete(logprobs=n, prompt_logprobs=n), 20, 2**62, "^400.*limit is 20"),
    "logprob_token_ids": Limit("text", lambda n: complete(logprob_token_ids=[9] * n), 128, MI, "^400.*at most 128"),
    "stop strings": Limit("text", lambda n: complete(stop=["a"] * n), 4, MI, "^400.*limit is 4"),
    "a stop string": Limit(
        "text", lambda n: complete(stop=["a" * n] * 4, max_tokens=64), 4096, 7 * MI, "^400.*4096 characters"
    ),
    "bad_words": Limit("text", lambda n: bad_words(n, 8), 4096, 256 * KI, "^400.*at most 4096"),
    "a bad word": Limit("text", lambda n: bad_words(4096, n), 1024, 8000, "^400.*1024 characters"),
    "cache_salt": Limit("text", lambda n: complete(cache_salt="a" * n), 128, 30 * MI, "^400.*128 characters"),
    "beams": Limit("text", lambda n: complete(use_beam_search=True, n=n, max_tokens=3), 256, 16384, "^400.*256"),
    "tools": Limit("text", lambda n: chat(tools=tools(n), tool_choice="required"), 1024, 30000, "^400.*1 to 1024"),
    "schema": Limit(
        "text", lambda n: shaped(json=wide_schema(n)), MI, 4 * MI, "^400.*limit is 1048576", "^200|^400.*be enforced"
    ),
    "schema of a tool in XML": Limit(
        "text", lambda n: chat(tools=[referring_tool(n)]), MI, 4 * MI, "^400.*limit is 1048576", "^400.*1048576"
    ),
    "blank space in a schema": Limit(
        "text",
        lambda n: shaped(json_object=True, whitespace_pattern=" ?" * (n // 2 - 100)),
        *(MI, 30 * MI, "^400.*limit is 1048576", "^200|^400.*be enforced"),
    ),
    "schema levels": Limit("text", lambda n: shaped(json=nested_schema(n)), 64, 98, "^400.*over 64 levels"),
    "regex": Limit(
        "text", lambda n: shaped(regex="a?" * (n // 2 - 20)), MI, 30 * MI, "^400.*limit is 1048576", "^200|^400"
    ),
    "grammar": Limit(
        "text",
        lambda n: shaped(grammar="start: " + "(" * (n // 2 - 20) + '"a"' + ")" * (n // 2 - 20)),
        *(MI, 30 * MI, "^400.*limit is 1048576", "^400.*cannot be enforced"),
    ),
    "GBNF grammar": Limit(
        "text",
        lambda n: shaped(grammar="root ::= " + "(" * (n // 2 - 20) + '"a"' + ")" * (n // 2 - 20)),
        *(MI, 30 * MI, "^400.*limit is 1048576", "^400.*cannot be enforced"),
    ),
    "blank grammar": Limit(
        "text",
        lambda n: shaped(grammar='root ::= "a"'.ljust(n, "\n")),
        *(MI, 8 * MI, "^400.*limit is 1048576"),
    ),
    "text for /tokenize": Limit(
        "text", lambda n: Request("/tokenize", {"prompt": words(n)}), 8 * MI, 31 * MI, "^400.*limit is 8388608"
    ),
    "context": Limit("seeing", lambda n: complete(prompt=[9] * (n - 1)), 1024, 4 * 10**6, TOO_LONG),
    "body with media": Limit(
        "seeing",
        lambda n: showing(png(8, 8) + bytes(n * 3 // 4 - KI)) if n < 2**30 else long_text(n),
        *(256 * MI, 2**40, "^413"),
    ),
    "text beside media": Limit("seeing", long_text, 32 * MI, 250 * MI, "^413.*apart from its media", TOO_LONG),
    "settings for media": Limit(
        "seeing",
        lambda n: showing(png(8, 8), media_io_kwargs={"image": '"' + '\\"' * (n // 4 - KI)}),
        *(32 * MI, 64 * MI, "^413", "^400.*must be a JSON object"),
    ),
    "pictures": Limit("seeing", lambda n: showing(*[png(8, 8)] * n), 999, 10**5, "^400.*999", TOO_LONG),
    "pixels": Limit("seeing", lambda n: showing(png(8192, n // 8192)), 64 * MI, 1024 * MI, "^400.*pixels.*limit"),
    "a side": Limit("seeing", lambda n: showing(png(n, 4)), 256 * KI, 16 * MI, "^400.*for a side", "^400.*200"),
    "length to width": Limit("seeing", lambda n: showing(png(8 * n, 8)), 200, 30000, "^400.*200"),
    "JPEG scans": Limit("seeing", lambda n: showing(jpeg(n)), 500, 10**5, "^400.*500 scans"),
    "frames": Limit("seeing", frames, 768, 5000, "^400.*limit is 768", f"^200|{TOO_LONG}"),
    "file to transcribe": Limit(
        "hearing",
        lambda n: upload(itertools.repeat(bytes(MI), n // MI)),
        *(256 * MI, 2**40, "^413.*--max-audio-clip-filesize-mb", "^400.*not a recording"),
    ),
    "rest of the form": Limit(
        "hearing", lambda n: upload([wav(8000, 8000)], b"a" * (n - 200)), 256 * KI, 64 * MI, "^413.*apart from `file`"
    ),
    "texts to embed": Limit(
        "pooling", lambda n: Request("/v1/embeddings", {"input": ["a"] * n}), 16384, 4 * 10**6, "^400.*limit is 16384"
    ),
}  # fmt: skip


def write_text_model(folder):
    """As in a real model, the context and the longest token are such that no body is too long by its size alone."""
    write_checkpoint(folder, "Llama", tokenizer=True, num_hidden_layers=1, max_position_embeddings=CONTEXT)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["=" * 128])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


_FLAGS = ["--tool-call-parser", "qwen3_xml", "--trust-request-mm-kwargs"]
_FLAGS += ["--kv-cache-memory-bytes", "128M"]  # the cap counts memory that is only reserved
# For each: what writes it, and an ordinary request.
_GREEDY = complete(prompt="once upon a time", max_tokens=40, temperature=0, logprobs=0)
MODELS = {
    "text": (write_text_model, lambda: _GREEDY),
    "seeing": (lambda folder: write_seeing(folder, "qwen3.5"), lambda: _GREEDY),
    "hearing": (write_whisper, lambda: upload([wav(8000, 8000)])),
    "pooling": (
        lambda folder: write_pooling_model(folder, "BertModel", mode="mean_tokens"),
        lambda: Request("/v1/embeddings", {"input": "once upon a time"}),
    ),
}


def connect(server):
    host, port = server.url.removeprefix("http://").split(":")
    return socket.create_connection((host, int(port)), timeout=500)


def read_reply(connection):
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        # After endless headers, the reply has no length, and the connection is reset.
        return f"{response.status} {'' if response.length is None else response.read().decode()}"


def send(server, request):
    """The status and the reply. Like curl, it stops sending when that comes."""
    body = json.dumps(request.body).encode() if isinstance(request.body, dict) else request.body
    if isinstance(body, bytes):
        framing, pieces = b"Content-Length: %d" % len(body), [body]
    else:
        chunks = (b"%x\r\n%b\r\n" % (len(each), each) for each in itertools.chain(body, [b""]))
        framing, pieces = b"Transfer-Encoding: chunked", chunks
    head = b"POST %b HTTP/1.1\r\nHost: a\r\n%b%b\r\n\r\n" % (request.path.encode(), request.headers, framing)
    with connect(server) as connection:
        with suppress(ConnectionError):
            for piece in itertools.chain([head], pieces):
                unsent = memoryview(piece)
                while unsent and not select.select([connection], [connection], [])[0]:
                    unsent = unsent[connection.send(unsent[:MI]) :]
                if unsent:
                    break
        return read_reply(connection)


def substance(reply):
    assert reply.startswith("200 "), reply[:500]
    fields = json.loads(reply[4:])
    return [fields.get(name) for name in ("choices", "data", "text")]


class Servers:
    """One runs at a time, and is replaced after a test that fails."""

    def __init__(self, folders):
        self._folders, self._stack, self._model = folders, ExitStack(), None

    def close(self):
        self._stack.close()

    @contextmanager
    def strained(self, model, name, side):
        """An ordinary request gets the same answer before, during and after the block, from the same engine."""
        write, ordinary = MODELS[model]
        if model != self._model:
            self.close()
            folder = self._folders.mktemp(model)
            self._server = self._stack.enter_context(serve(folder, write(folder / "model"), *_FLAGS))
            self._usual = substance(send(self._server, ordinary()))
        server, self._model = self._server, None
        engine = server.engine
        with capped(name, side, psutil.Process(server.process.pid), engine), ThreadPoolExecutor(1) as pool:
            meanwhile = pool.submit(send, server, ordinary())
            yield server
            assert meanwhile.result().startswith("503") or substance(meanwhile.result()) == self._usual
            assert substance(send(server, ordinary())) == self._usual
            assert server.engine == engine
        assert "Traceback" not in server.log.read_text()
        self._model = model


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with closing(Servers(tmp_path_factory)) as running:
        yield running


def test_eight_of_the_largest_bodies_are_read_at_once_and_no_more(servers):
    head = b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    start = head % (32 * MI) + b" " * (32 * MI - KI)
    with servers.strained("text", "bodies being read", "past") as server, ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in range(24)]
        for connection in connections:
            connection.sendall(start)
        wait_until(lambda: len(select.select(connections, [], [], 0)[0]) >= 16)
        refused = select.select(connections, [], [], 0)[0]
        assert all(re.match("503.*too many large requests", read_reply(each)) for each in refused)
        assert len(refused) < 24


def test_a_full_queue_refuses_more(servers):
    slow = complete(n=2048, max_tokens=1000, ignore_eos=True, stream=True).body
    with servers.strained("text", "the queue", "at") as server:
        with server.connect() as first, server.connect() as second:
            for connection in (first, second):
                wait_until(lambda: server.json("/load")["server_load"] == (connection is second))  # noqa: B023
                connection.request("POST", "/v1/completions", slow, {"Content-Type": "application/json"})
                wait_until(lambda: select.select([connection.sock], [], [], 0)[0])  # noqa: B023
            assert re.match("503.*holds 4096 sequences", send(server, complete()))
        wait_until(lambda: server.json("/load")["server_load"] == 0)


def test_the_store_keeps_its_size_under_five_times_as_much(servers):
    def store(size):
        body = {"input": "a", "max_output_tokens": 1, "metadata": {"a": "a" * size}}
        return json.loads(send(server, Request("/v1/responses", body))[4:])["id"]

    with servers.strained("text", "the store", "past") as server:
        ids = [store(10 * MI) for _ in range(32)]
        assert [server.request(f"/v1/responses/{each}").status for each in ids] == [404] * 26 + [200] * 6


@pytest.mark.parametrize(("name", "side"), list(itertools.product(LIMITS, CPU_S)))
def test_a_request_is_answered_or_refused_and_harms_no_other(servers, name, side):
    limit = LIMITS[name]
    request = limit.make(getattr(limit, side))
    with servers.strained(limit.model, name, side) as server:
        reply = send(server, request)
    assert re.search(limit.answer if side == "at" else limit.refusal, reply[:2000]), reply[:500]
    assert reply.startswith("200") or len(reply) < 5000
