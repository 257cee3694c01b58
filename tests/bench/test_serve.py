import json
import math
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import numpy as np
import pytest

from firstlight.bench.figures import summarise
from firstlight.bench.options import ResultOptions
from firstlight.bench.serve import arrival_times
from firstlight.bench.streaming import Timing
from firstlight.cli.main import main


def event(**fields):
    return f"data: {json.dumps(fields)}\r\n\r\n"


def choice(finish_reason=None, **fields):
    return event(choices=[fields | {"finish_reason": finish_reason}])


WHOLE = choice(text="a") + choice("length", text=" b") + "data: [DONE]\n\n"


class Handler(BaseHTTPRequestHandler):
    """Another maker's server. It drops each connection without saying that it will."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "m", "root": "/no/such/model"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, self.headers, body))
        self.answer(*(self.server.answers.pop(0) if self.server.answers else (200, WHOLE)))

    def answer(self, status, text):
        pieces = [text[start : start + 7] for start in range(0, len(text), 7)]  # lines do not come whole
        chunks = "".join(f"{len(piece):x}\r\n{piece}\r\n" for piece in [*pieces, ""])
        self.wfile.write(f"HTTP/1.1 {status} X\r\ntransfer-encoding: chunked\r\n\r\n{chunks}".encode())
        self.close_connection = True


@pytest.fixture
def other():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.answers, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(url, flags, status=0):
        path = tmp_path / "result.json"
        arguments = ["bench", "serve", "--base-url", url, "--result-filename", str(path), "--save-detailed"]
        assert main([*arguments, *flags.split()]) == status
        return json.loads(path.read_text().splitlines()[-1] if "--append" in flags else path.read_text())

    return run


def test_random_prompts_have_the_length_asked_for_by_the_servers_own_count(server, bench, capsys):
    before = server.metric("vllm:generation_tokens_total")
    result = bench(server.url, "--num-prompts 3 --random-input-len 7 --random-output-len 2 --max-concurrency 2")
    assert (result["input_lens"], result["output_lens"]) == ([7] * 3, [2] * 3)
    assert server.metric("vllm:generation_tokens_total") - before == result["total_output_tokens"] + 1  # the trial
    assert [len(gaps) for gaps in result["itls"]] == [1] * 3
    assert result["max_concurrent_requests"] <= 2
    assert "Total input tokens:                      21\n" in capsys.readouterr().out


def test_chat_against_our_server(server, bench):
    flags = "--backend openai-chat --skip-tokenizer-init --num-prompts 1 --input-len 2 --output-len 2 --logprobs 1"
    result = bench(f"{server.url}/v1", flags)
    assert (result["output_lens"], len(result["itls"][0])) == ([2], 1)


def test_options_reach_the_request(other, bench):
    flags = "--num-prompts 2 --num-warmups 1 --input-len 3 --output-len 5 --top-p 0.5 --extra-body.seed 4 --api-key k"
    flags += " --header X-Team=a --lora-modules p q --lora-assignment round-robin --max-concurrency 1 --metadata a=b"
    result = bench(f"{other.url}/llm", flags)
    _, warm_up, first, second = (body for _, _, body in other.seen)
    path, headers, _ = other.seen[-1]
    assert (path, headers["authorization"], headers["x-team"]) == ("/llm/v1/completions", "Bearer k", "a")
    assert len({warm_up["prompt"], first["prompt"], second["prompt"]}) == 3
    assert len(first.pop("prompt").split()) == 3
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    assert first == {"model": "p", "max_tokens": 5, "top_p": 0.5, "ignore_eos": True, "seed": 4} | streamed
    assert second["model"] == "q"
    assert (result["a"], result["input_lens"], result["output_lens"]) == ("b", [3, 3], [2, 2])  # with no `usage`


def test_chunks_that_hold_no_token_are_not_timed_as_tokens(other, bench):
    tokens = choice(delta={"reasoning_content": "a"}) + choice(delta={"content": "b"})
    usage = event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": 2})
    other.answers += [(200, ": hi\n\n" + choice(delta={"role": "assistant"}) + tokens + choice("stop") + usage)] * 2
    result = bench(other.url, "--backend openai-chat --num-prompts 1")
    assert (result["generated_texts"], result["input_lens"], len(result["itls"][0])) == (["ab"], [9], 1)


def test_each_kind_of_failure_is_counted_and_named(other, bench, caplog):
    failures = {
        "answered 503: full": (503, json.dumps({"error": {"message": "\x1b[2Jfull"}})),
        "ended in an error: died": (200, choice(text="a") + event(error={"message": "died"})),
        "ended before": (200, choice(text="a")),
        "not a stream": (200, "{}"),
        "not a chunk": (200, "data: {\n\n"),
    }
    other.answers += [(200, WHOLE), *failures.values()]
    result = bench(other.url, "--num-prompts 6 --max-concurrency 1")
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (1, 5, 2)
    for words, error in zip(failures, result["errors"], strict=False):
        assert words in error
        assert words in caplog.text


def test_a_run_in_which_all_fails_exits_with_an_error(other, bench):
    other.answers += [(200, WHOLE), (500, "")]
    assert bench(other.url, "--num-prompts 1", status=1)["completed"] == 0


def test_results_are_appended_on_lines_of_their_own(other, bench, tmp_path):
    (tmp_path / "result.json").write_text('{"by": "vllm"}')
    assert bench(other.url, "--num-prompts 1 --append-result")["completed"] == 1
    assert len((tmp_path / "result.json").read_text().splitlines()) == 2


@pytest.mark.parametrize(("status", "flags", "exit_status"), [(401, "", 1), (503, "--ready-check-timeout-sec 600", 0)])
def test_a_refused_trial_ends_the_run_unless_the_server_is_starting(other, caplog, status, flags, exit_status):
    other.answers.append((status, ""))
    assert main(["bench", "serve", "--base-url", other.url, "--num-prompts", "1", *flags.split()]) == exit_status
    assert ("--api-key" in caplog.text, len(other.seen)) == ((True, 1) if exit_status else (False, 3))


def test_an_absent_server_is_a_short_message(caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert main(["bench", "serve", "--port", str(closed.getsockname()[1])]) == 1
    assert "no OpenAI-compatible server answers" in caplog.text


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--request-rate 0", 2, "above 0, or inf"),
        ("--goodput itl:5", 2, "METRIC:MILLISECONDS"),
        ("--metric-percentiles 50,101", 2, "at most 100"),
        ("--profile", 2, "does not support `--profile`"),
        ("--endpoint /v1/chat/completions", 2, "needs `--backend openai-chat`"),
        ("--dataset-name sharegpt", 2, "needs `--dataset-path`"),
        ("--result-filename /dev/null/x", 4, "cannot write"),
    ],
)
def test_mistakes_are_found_before_any_load_is_sent(other, caplog, flags, status, words):
    assert main(["bench", "serve", "--base-url", other.url, *flags.split()]) == status
    assert words in caplog.text
    assert not other.seen


def test_figures_from_known_times():
    timings = [
        Timing(0.0, [0.1, 0.3, 0.7], num_prompt_tokens=10, num_output_tokens=3),
        Timing(0.5, [0.9, 1.5], num_prompt_tokens=20, num_output_tokens=4),
        Timing(1.6, [1.8], num_prompt_tokens=30, num_output_tokens=1),
        Timing(0.0, [0.1], num_prompt_tokens=40, error="no"),
    ]
    options = ResultOptions(metric_percentiles=[99.9], goodput=["ttft:300", "tpot:250"])
    figures = summarise(timings, 2.0, options)
    expected = {"completed": 3, "failed": 1, "output_throughput": 4, "total_token_throughput": 34}
    expected |= {"request_goodput": 0.5, "max_output_tokens_per_s": 5, "max_concurrent_requests": 2}
    for metric, times in {"ttft": [100, 400, 200], "tpot": [300, 200], "itl": [200, 400, 600]}.items():
        kinds = {"mean": np.mean(times), "median": np.median(times), "std": np.std(times)}
        kinds["p99.9"] = np.percentile(times, 99.9)
        expected |= {f"{kind}_{metric}_ms": value for kind, value in kinds.items()}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("burstiness", [0.25, 1, math.inf])
def test_arrivals_keep_the_rate_and_spread_as_a_gamma_distribution(burstiness):
    gaps = np.diff([0, *arrival_times(5000, 20, burstiness, Random(0))])
    assert gaps.mean() == pytest.approx(1 / 20)
    assert gaps.std() * 20 == pytest.approx(burstiness**-0.5, abs=0.15)
