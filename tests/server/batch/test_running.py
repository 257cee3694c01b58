"""Lines through the routes: in this process, and then as the command."""

import asyncio
import http.server
import io
import json
import subprocess
import threading
from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest
from openai.types.chat import ChatCompletion
from starlette.responses import JSONResponse

from firstlight.config.server_options import ServerOptions
from firstlight.exceptions import EngineError, OptionError, ResourceError
from firstlight.server.adapters import ServedAdapters
from firstlight.server.app import App
from firstlight.server.batch.answering import Answering
from firstlight.server.batch.ledger import Ledger
from firstlight.server.batch.places import open_input, output_path, upload
from firstlight.server.batch.run import Batch
from firstlight.server.routes import routes_for
from firstlight.server.service import Service
from firstlight.server.status import Status
from firstlight.server.tools import ToolPolicy
from tests.support.batches import batch_line, results_in
from tests.support.server import COMMAND, wait_until


def answer(app, service, lines, results):
    with closing(Ledger("m")) as ledger:
        batch = Batch(io.BytesIO("\n".join(lines).encode()), None, ledger, 1000)
        asyncio.run(Answering(app, service, ledger).run(batch.lines_to_run(), results.append))
    return {each["custom_id"]: each for each in json.loads(msgspec.json.encode(results))}


def test_lines_get_the_servers_answers_and_a_bad_one_fails_alone(smol, monkeypatch):
    frontend, options = smol._frontend, ServerOptions(max_num_queued_reqs=2, api_key=["from the environment"])
    monkeypatch.setattr(frontend.engine, "on_step", None)  # the service takes it over
    app = App(options, status := Status(frontend.engine), [])
    tools, adapters = ToolPolicy(options, frontend.info), ServedAdapters(frontend.info, options)
    service = Service(frontend, options, tools, adapters, status)
    app.open(routes_for(service), service.metrics.http_request)
    greedy, hello = {"temperature": 0, "max_tokens": 1}, [{"role": "user", "content": "Hi"}]
    lines = [
        batch_line("chat", "/v1/chat/completions", messages=hello, **greedy),
        "",
        batch_line("hot", prompt="a", temperature=9),
        batch_line("responses", "/v1/responses", input="Hi", temperature=0, max_output_tokens=1),
        batch_line("embeddings", "/v1/embeddings", input="a"),
        *(batch_line(str(index), prompt="One, two,", **greedy) for index in range(3)),
    ]
    results = answer(app.asgi, service, lines, [])
    text = ChatCompletion.model_validate(results["chat"]["response"]["body"]).choices[0].message.content
    assert text == results["responses"]["response"]["body"]["output"][0]["content"][0]["text"] == "Hello"
    assert [results[name]["response"]["body"]["choices"][0]["text"] for name in "012"] == [" three"] * 3
    assert {name: each["error"]["line"] for name, each in results.items() if each["error"]} == {
        "hot": 3,
        "embeddings": 5,
    }
    assert results["hot"]["response"]["status_code"] == 400
    assert results["hot"]["error"]["message"].startswith("line 3: `temperature` must be")


def test_few_lines_are_in_hand_none_waits_for_a_slow_one_and_a_dead_engine_writes_nothing():
    frontend = SimpleNamespace(config=SimpleNamespace(max_num_seqs=2), engine=SimpleNamespace(clients=[None]))
    service = SimpleNamespace(frontend=frontend, options=ServerOptions(), status=SimpleNamespace(failure=None))
    results, leads = [], []

    async def app(scope, receive, send):
        number = json.loads((await receive())["body"])["number"]
        leads.append(number - len(results))
        if number == 50:
            service.status.failure = EngineError("it gave up")
        await (asyncio.Future() if number == 0 else asyncio.sleep(0))
        await JSONResponse({"error": {}}, 500 if number >= 50 else 200)(scope, receive, send)

    with pytest.raises(EngineError, match="it gave up"):
        answer(app, service, [batch_line(str(number), number=number) for number in range(100)], results)
    assert [result.custom_id for result in results] == [str(number) for number in range(1, 50)]
    assert max(leads) == 3


def test_urls_are_fetched_and_put_and_their_signatures_never_shown(tmp_path):
    stored = {"/in": b"some lines"}

    class Store(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "10" if self.path == "/in" else "99")
            self.end_headers()
            self.wfile.write(stored["/in"])

        def do_PUT(self):
            stored[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(403 if "expired" in self.path else 200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Store) as store:
        threading.Thread(target=lambda: [store.handle_request() for _ in range(4)], daemon=True).start()
        url = f"http://127.0.0.1:{store.server_port}"
        with open_input(f"{url}/in") as file:
            file.seek(0)
            assert file.read() == b"some lines"
        with pytest.raises(OptionError, match=r"/cut: the download was cut short$"), open_input(f"{url}/cut?key=1"):
            pass
        path = output_path(f"{url}/out?expired", tmp_path)
        path.write_text("results")
        with pytest.raises(ResourceError, match=r"/out: HTTP Error 403"):
            upload(path, f"{url}/out?expired")
        upload(output_path(f"{url}/out?new", tmp_path), f"{url}/out?new")
    assert (stored["/out?new"], path.exists()) == (b"results", False)


@pytest.mark.full
def test_the_command_resumes_after_a_kill(tiny_llama, tmp_path):
    lines = [batch_line(str(i), prompt=[5 + i % 200], max_tokens=1 + i % 5, temperature=0) for i in range(1000)]
    source, path = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\r\n\r\n".join([*lines, "{broken"]).encode("utf-8-sig"))
    command = [COMMAND, "run-batch", "-o", path, "--model", tiny_llama, "--max-num-seqs", "16"]
    with subprocess.Popen([*command, "-i", source], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: path.exists() and path.stat().st_size > 5000)
        process.kill()
    before = path.read_bytes()[:-20]
    path.write_bytes(before)
    piped = {"input": source.read_bytes(), "capture_output": True, "check": True}
    metrics = ["--enable-metrics", "--host", "127.0.0.1", "--port", "0"]
    log = subprocess.run([*command, "-i", "/dev/stdin", *metrics], **piped).stderr.decode()
    assert f"{len(before.splitlines()) - 1} of 1001 lines already have" in log
    assert "warning: line 2001: JSON is malformed" in log
    assert "1001 lines, of which 1 failed" in log
    assert path.read_bytes().startswith(before[: before.rindex(b"\n")])
    assert sorted(str(each["custom_id"]) for each in results_in(path)) == sorted([*map(str, range(1000)), "None"])
    assert "loading" not in subprocess.run([*command, "-i", source], **piped).stderr.decode()


@pytest.mark.full
def test_a_resumed_run_does_not_repeat_the_samples_of_the_first(tiny_llama, tmp_path):
    lines = [batch_line(str(i), prompt=[5], max_tokens=30, ignore_eos=True, return_token_ids=True) for i in range(2)]
    command = [COMMAND, "run-batch", "-i", "/dev/stdin", "-o", tmp_path / "out.jsonl", "--model", tiny_llama]
    for count in (1, 2):
        subprocess.run(command, input="\n".join(lines[:count]), text=True, check=True)
    first, second = (each["response"]["body"]["choices"][0] for each in results_in(tmp_path / "out.jsonl"))
    assert first["token_ids"] != second["token_ids"]
