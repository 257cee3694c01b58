"""The server from launch to its end, as a launcher sees it."""

import json
import os
import signal
import socket
import subprocess

import psutil
import pytest

from firstlight.diagnose.explain import explain_text
from tests.support import faults
from tests.support.server import COMMAND, is_gone, launch, serve, wait_until

PHASES = ["importing", "self-testing", "loading", "warming-up"]
KEY = "s3cret-key-of-ours"
full = pytest.mark.full


def start_waiting(url, *flags):
    return subprocess.Popen([COMMAND, "wait", url, *flags], stderr=subprocess.PIPE, text=True)


def hold_at(folder, server, phase):
    for earlier in PHASES[: PHASES.index(phase)]:
        (folder / earlier).touch()
    wait_until((folder / f"at-{phase}").exists)
    wait_until(lambda: server.json("/health")["phase"] == phase)


def test_the_port_tells_each_phase_until_a_token_is_made_and_wait_follows_it(tiny_llama, tmp_path):
    env = faults.inject(tmp_path, faults.gated, str(tmp_path))
    with launch(tmp_path, tiny_llama, env=env) as server, start_waiting(f"{server.url}/v1") as waiter:
        for phase in PHASES:
            hold_at(tmp_path, server, phase)
            for reply in map(server.request, ("/health", "/v1/models", "/v1/completions"), (None, None, {})):
                body = json.loads(reply.body)
                assert (reply.status, reply.headers["Retry-After"], body["phase"]) == (503, "1", phase)
                assert phase in body["error"]["message"]
            assert any(phase in line for line in waiter.stderr)
        assert (body["progress"], waiter.poll()) == (None, None)
        (tmp_path / PHASES[-1]).touch()
        assert waiter.wait() == 0
        assert server.client.completions.create(model=str(tiny_llama), prompt="a", max_tokens=1).usage.total_tokens
        assert server.wait_for_log(r"ready in .*\(checking \S+ s, importing .* loading \S+ s, warming-up \S+ s\)")
        assert server.request("/absent").status == 404


@pytest.mark.parametrize(
    ("phase", "number", "status"),
    [
        ("importing", signal.SIGINT, 130),
        ("importing", signal.SIGTERM, 0),
        ("importing", signal.SIGKILL, -9),
        *(pytest.param(phase, signal.SIGINT, 130, marks=full) for phase in PHASES[1:]),
        pytest.param("loading", signal.SIGKILL, -9, marks=full),
    ],
)
@pytest.mark.full
def test_a_signal_in_any_phase_leaves_nothing_behind(tiny_llama, tmp_path, phase, number, status):
    with launch(tmp_path, tiny_llama, env=faults.inject(tmp_path, faults.gated, str(tmp_path))) as server:
        hold_at(tmp_path, server, phase)
        (engine,) = psutil.Process(server.process.pid).children(recursive=True)
        for process in (engine, engine.parent()):
            assert not [each for each in process.memory_maps() if each.path.startswith(("/dev/shm", "/SYSV"))]
        engine.suspend()  # so that it cannot leave by itself
        server.process.send_signal(number)
        assert server.process.wait() == status
        assert wait_until(lambda: is_gone(engine))
        assert "Traceback" not in server.log.read_text()


@pytest.mark.full
def test_a_stream_goes_on_through_a_kill_and_health_holds(tiny_llama, tmp_path):
    with serve(tmp_path, tiny_llama, "--served-model-name", "m") as server:
        request = {"model": "m", "prompt": "a", "max_tokens": 900, "seed": 1, "extra_body": {"ignore_eos": True}}
        expected, pieces = server.client.completions.create(**request).choices[0].text, []
        for chunk in server.client.completions.create(stream=True, **request):
            if not pieces:
                server.engine.kill()
                assert server.request("/health").status == 200
            pieces.append(chunk.choices[0].text)
        assert "".join(pieces) == expected
        assert wait_until(lambda: server.metric("firstlight:engine_restarts")) == 1


def test_a_crash_loop_ends_in_three_lines_a_report_and_a_status_that_wait_repeats(tiny_llama, tmp_path):
    env = faults.inject(tmp_path, faults.gated, str(tmp_path)) | {"SOME_TOKEN": "another-s3cret"}
    report = tmp_path / "reports" / "failure.txt"
    with (
        launch(tmp_path, tiny_llama, "--report-file", report, "--api-key", KEY, env=env) as server,
        start_waiting(server.url, "--api-key", KEY) as told,
        start_waiting(server.url) as stranger,
    ):
        for waiter in (told, stranger):
            assert any("importing" in line for line in waiter.stderr)
        for _ in range(3):
            wait_until((tmp_path / "at-importing").exists)
            (tmp_path / "at-importing").unlink()
            server.engine.kill()
        assert [server.process.wait(), told.wait(), stranger.wait()] == [6] * 3
        assert "died 3 times" in told.stderr.read()
        assert "its log says why" in stranger.stderr.read()
    log = server.log.read_text()
    assert [line.partition(": ")[0] for line in log.splitlines()[-4:]] == ["firstlight", "error", "note", "hint"]
    assert f"stopping with status 6 (host-oom); the full report is in {report}" in log
    text = report.read_text()
    assert text.count("killed by SIGKILL") == 4
    assert ("--api-key <hidden>" in text, "s3cret" in text + log) == (True, False)
    assert explain_text(log).kind == explain_text(text).kind == "host-oom"


@full
def test_an_engine_that_dies_of_every_request_ends_the_server(tiny_llama, tmp_path):
    with serve(tmp_path, tiny_llama, env=faults.inject(tmp_path, faults.in_step, "exit")) as server:
        reply = server.request("/v1/completions", {"prompt": "a"})
        assert (reply.status, "status 7" in reply.body, server.process.wait()) == (500, True, 6)
        assert "even a plain one of our own\nnote: it exited with status 7" in server.log.read_text()


@pytest.mark.full
def test_wait_gives_up_on_silence_and_on_a_server_that_goes_away(tiny_llama, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with start_waiting(f"127.0.0.1:{unused.getsockname()[1]}", "--connect-timeout", "0.2") as waiter:
            assert (waiter.wait(), "nothing has answered" in waiter.stderr.read()) == (124, True)
    with launch(tmp_path, tiny_llama, env=faults.inject(tmp_path, faults.gated, str(tmp_path))) as server:
        hold_at(tmp_path, server, "importing")
        with start_waiting(server.url, "--timeout", "1") as waiter:
            assert (waiter.wait(), "is still importing" in waiter.stderr.read()) == (124, True)
        with start_waiting(server.url) as waiter:
            assert "importing" in waiter.stderr.readline()
            server.process.kill()
            assert (waiter.wait(), "went away while importing" in waiter.stderr.read()) == (1, True)


def test_the_termination_log_and_a_default_file_get_the_report(tmp_path):
    (tmp_path / "termination-log").touch()
    (tmp_path / "sitecustomize.py").write_text(
        "import pathlib, firstlight.diagnose.report as report\n"
        "report.TERMINATION_LOG = pathlib.Path(__file__).with_name('termination-log')"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    with launch(tmp_path, "./absent", env=env) as server:
        assert server.process.wait() == 3
    head = "firstlight: stopping with status 3 (model-path-not-found)\nerror: there is no folder './absent'"
    for path in ("termination-log", "firstlight/last-failure.txt"):
        assert (tmp_path / path).read_text().startswith(head)
