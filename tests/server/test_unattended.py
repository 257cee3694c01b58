"""Keys, overload, disconnects and shutdown, on a tiny model with a real server."""

import http.client
import json
import os
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import psutil
import pytest

from firstlight.config.server_options import ServerOptions
from firstlight.server.listen import announce, bind
from tests.support.server import is_gone, serve, wait_until

KEY = {"Authorization": "Bearer s3cret-two"}
SHORT = {"prompt": "a", "max_tokens": 2}
ENDLESS = {"prompt": "a", "max_tokens": 200_000, "ignore_eos": True}
LONG_CONTEXT = ["--hf-overrides", '{"max_position_embeddings": 256k}']
MIDDLEWARE = """
async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["X-Stamp"] = "yes"
    return response
"""


@pytest.fixture(scope="module")
def guarded(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "extra.py").write_text(MIDDLEWARE)
    flags = """--api-key s3cret-one s3cret-two --hf-token s3cret-hub --max-num-queued-reqs 3 --max-num-seqs 1
        --allowed-origins ["https://app.example"] --root-path /llm --middleware extra.stamp --log-format json
        --sse-keep-alive-interval 0.05 --enable-request-id-headers --no-disable-uvicorn-access-log
        --enable-log-requests --enable-log-outputs --max-log-len 9 --clamp-max-tokens --enable-force-include-usage"""
    with serve(
        folder, tiny_llama, *flags.split(), *LONG_CONTEXT, env=os.environ | {"PYTHONPATH": str(folder)}
    ) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@contextmanager
def open_request(server, body):
    with server.connect() as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), KEY | {"Content-Type": "application/json"})
        yield connection


def load(server):
    return server.json("/load", **KEY)["server_load"]


def test_the_key_guards_everything_but_probes_and_metrics(guarded):
    for path in ("/health", "/ping", "/metrics", "/llm/health"):
        assert guarded.request(path).status == 200
    for path in (
        "/v1/models",
        "/llm/v1/models",
        "/tokenize",
        "/version",
        "/openapi.json",
        "/health/../v1/models",
        "/x",
    ):
        for wrong in ("", "Bearer", "Bearer s3cret", "Basic s3cret-one", "Bearer é"):
            reply = guarded.request(path, Authorization=wrong, Host="x/health?")
            assert (reply.status, reply.body) == (401, '{"error":"Unauthorized"}')
    client = openai.OpenAI(base_url=f"{guarded.url}/llm/v1", api_key="s3cret-one")
    assert len(client.models.list().data) == 1


def test_the_page_is_told_of_the_model_only_with_the_key(guarded):
    assert 'src="/llm/page/app.js"' in guarded.request("/llm").body
    assert guarded.json("/llm/page/state") == {"phase": "ready", "locked": True}
    guarded.request("/v1/completions", SHORT, **KEY)
    state = guarded.json("/llm/page/state", **KEY)
    assert (state["model"]["task"], state["model"]["media"], state["model"]["needs_key"]) == ("chat", [], True)
    assert f"with the {state['engine']['replicas'][0]['rung']} kernels" in guarded.log.read_text()
    assert state["figures"]["output_tokens"] == guarded.metric("vllm:generation_tokens_total") > 0
    assert "/page/state" not in guarded.log.read_text() + guarded.request("/metrics").body


def test_the_log_is_json_with_no_secret_and_no_forged_line(guarded):
    reply = guarded.request(
        "/v1/completions?key=s3cret-one", SHORT | {"prompt": "a\nerror: forged"}, X_Request_Id="r1", **KEY
    )
    assert (reply.headers["X-Request-Id"], reply.headers["X-Stamp"], json.loads(reply.body)["id"]) == (
        "r1",
        "yes",
        "cmpl-r1",
    )
    log = wait_until(lambda: "'/v1/completions' 200" in (text := guarded.log.read_text()) and text)
    assert "'cmpl-r1' asks 'a\\nerror: '" in [json.loads(line)["message"] for line in log.splitlines()]
    assert "s3cret" not in log


def test_cors_allows_only_the_listed_origins(guarded):
    def preflight(origin):
        reply = guarded.request(
            "/v1/completions", method="OPTIONS", Origin=origin, Access_Control_Request_Method="POST"
        )
        return reply.headers["Access-Control-Allow-Origin"]

    assert (preflight("https://app.example"), preflight("https://other.example")) == ("https://app.example", None)


def test_usage_can_be_forced_and_max_tokens_clamped(guarded):
    body = {"prompt": "a", "max_tokens": 10**9, "stream": True, "logit_bias": {"2": 100}}
    *events, done = guarded.request("/v1/completions", body, **KEY).body.replace(": waiting", "").split()[1::2]
    assert done == "[DONE]"
    assert [json.loads(event)["usage"]["completion_tokens"] for event in events] == [1, 1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_says_retry_and_clients_that_leave_free_it(guarded, stream):
    aborted = guarded.metric("vllm:request_success_total", finished_reason="abort")
    with ExitStack() as clients:
        for count in (1, 2, 3):  # one decodes, and two wait
            clients.enter_context(open_request(guarded, ENDLESS | {"stream": stream}))
            wait_until(lambda count=count: load(guarded) == count)
        wait_until(lambda: guarded.metric("vllm:num_requests_waiting") == 2)
        refused = guarded.request("/v1/completions", SHORT, **KEY)
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert guarded.request("/health").status == 200
    wait_until(guarded.is_idle)
    assert guarded.metric("vllm:request_success_total", finished_reason="abort") == aborted + 3
    assert guarded.request("/v1/completions", SHORT, **KEY).status == 200


def test_a_client_that_leaves_during_prefill_frees_its_blocks(guarded):
    with open_request(guarded, {"prompt": [5] * 250_000}):
        wait_until(lambda: guarded.metric("vllm:kv_cache_usage_perc") > 0)
    assert wait_until(guarded.is_idle)


@pytest.mark.full
def test_a_waiting_stream_gets_comments_and_the_log_gets_figures(guarded):
    with open_request(guarded, ENDLESS):
        wait_until(lambda: load(guarded) == 1)
        with open_request(guarded, SHORT | {"stream": True}) as queued, queued.getresponse() as response:
            assert response.readline() == b": waiting\n"
        wait_until(lambda: '"running": 1' in guarded.log.read_text())
    wait_until(guarded.is_idle)


def test_sigterm_drains_then_ends_what_is_left(tiny_llama, tmp_path):
    with serve(tmp_path, tiny_llama, "--shutdown-timeout", "600", *LONG_CONTEXT) as server, ExitStack() as clients:
        engine = server.engine
        engine.suspend()  # so that both requests are in hand when the signal comes
        short, endless = (
            clients.enter_context(open_request(server, body)) for body in (SHORT, ENDLESS | {"stream": True})
        )
        wait_until(lambda: load(server) == 2)
        server.process.terminate()
        engine.terminate()  # as a service manager does
        wait_until(lambda: server.request("/health").status == 503)
        assert server.request("/v1/completions", SHORT).status == 503
        engine.resume()
        assert short.getresponse().status == 200
        server.process.send_signal(signal.SIGINT)  # the second signal waits no longer
        *_, error, done = endless.getresponse().read().decode().strip().split("\n\n")
        assert ("shut down before the request finished" in error, done) == (True, "data: [DONE]")
        assert server.process.wait() == 0
        assert is_gone(engine)
        assert "Traceback" not in server.log.read_text()
        assert "engine died" not in server.log.read_text()


@pytest.mark.full
def test_clients_that_stall_are_dropped(tiny_llama, tmp_path):
    with serve(tmp_path, tiny_llama, "--client-timeout", "1", *LONG_CONTEXT) as server:
        head = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: 9\r\n"
        for start, reply in ((b"", b""), (head, b""), (head + b"\r\n{", b"HTTP/1.1 408")):
            with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
                connection.sendall(start)
                assert connection.recv(12) == reply
        with open_request(server, ENDLESS | {"stream": True, "n": 64, "logprobs": 20}):  # and never reads
            assert wait_until(lambda: server.metric("vllm:request_success_total", finished_reason="abort") == 64)
            assert wait_until(server.is_idle)
            assert load(server) == 0
        assert "Traceback" not in server.log.read_text()


def test_tls(tiny_llama, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    with serve(tmp_path, tiny_llama, "--ssl-certfile", str(cert), "--ssl-keyfile", str(key)) as server:
        connection = http.client.HTTPSConnection(
            server.url.removeprefix("https://"), context=ssl.create_default_context(cafile=cert)
        )
        connection.request("GET", "/health")
        assert connection.getresponse().status == 200


def test_a_unix_socket_replaces_a_stale_one_and_is_removed_at_the_end(tiny_llama, tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with serve(tmp_path, tiny_llama, "--uds", str(path)) as server, socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
        server.process.terminate()
        assert (server.process.wait(), path.exists()) == (0, False)


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", ["k"], False), ("127.0.0.1", None, False)]
)
def test_listening_beyond_loopback_without_a_key_warns(caplog, host, key, warns):
    options = ServerOptions(host=host, port=0, api_key=key)
    with bind(options) as listener:
        announce(listener, options)
    assert ("anyone who can reach" in caplog.text) == warns


@pytest.mark.full
def test_the_front_gives_back_what_large_requests_took(tiny_llama, tmp_path):
    def resident_mib():
        return psutil.Process(server.process.pid).memory_info().rss / 2**20

    with serve(tmp_path, tiny_llama) as server, ThreadPoolExecutor(4) as pool:
        before = resident_mib()
        counts = pool.map(lambda _: server.json("/tokenize", {"prompt": "a b " * 50_000})["count"], range(8))
        assert min(counts) >= 100_000
        assert wait_until(lambda: resident_mib() < before + 25)  # glibc's defaults keep 70
