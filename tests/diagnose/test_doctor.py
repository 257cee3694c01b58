"""`firstlight doctor`, for firstlight itself."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from firstlight.cli import doctor_checks
from firstlight.cli.main import main
from firstlight.config.host import Memory
from firstlight.config.parallel import Gpu, Seat
from firstlight.engine.survey import RungResult
from tests.kernels.rungs import HERE
from tests.support.checkpoints import copy_of, edit_json

ADDRESS = ["--host", "127.0.0.1", "--port", "0"]
PASS = [RungResult("avx512", None, False), RungResult("avx2", None, True), RungResult("torch", None, True)]


@pytest.fixture
def doctor(capsys, monkeypatch):
    """With the rungs' results given, since a real engine takes seconds to start."""

    def run(*arguments, rungs=PASS):
        monkeypatch.setattr(doctor_checks, "Survey", lambda: nullcontext(SimpleNamespace(run=lambda config: rungs)))
        try:
            status = main(["doctor", *ADDRESS, "--json", *map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
        return status, {check["name"]: check for check in json.loads(capsys.readouterr().out)["checks"]}

    return run


def having(status, checks):
    return {name: check["kind"] for name, check in checks.items() if check["status"] == status}


@pytest.fixture
def hub(tiny_llama):
    """Serves `tiny_llama` as any model, and notes the files that are fetched."""
    commit, fetched = "a" * 40, []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path, files = self.path.partition("?")[0], sorted(tiny_llama.iterdir())
            if "/resolve/" in path:
                body = (tiny_llama / path.rpartition("/")[2]).read_bytes()
            elif "/tree/" in path:
                tree = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": commit} for f in files]
                body = json.dumps(tree).encode()
            else:
                siblings = [{"rfilename": file.name} for file in files]
                body = json.dumps({"id": "org/tiny", "sha": commit, "siblings": siblings}).encode()
            self.send_response(200)
            for header in {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": abs(hash(body))}.items():
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            fetched.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", fetched=fetched)
        server.shutdown()


def test_a_hub_model_is_checked_on_real_rungs_without_torch_or_weights(hub, tmp_path):
    script = "import sys; from firstlight.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-c", script, "doctor", "org/tiny", *ADDRESS]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "ok    model          LlamaForCausalLM is supported\n" in done.stdout
    assert "KiB to download" in done.stdout
    assert f"{HERE[-1]}, torch\n" in done.stdout
    assert "\n\nfirstlight can serve org/tiny here" in done.stdout
    assert "config.json" in hub.fetched
    assert "model.safetensors" not in hub.fetched


def test_the_plan_says_what_fits(doctor, tiny_llama, tmp_path):
    (config := tmp_path / "serve.yaml").write_text(f"model: {tiny_llama}\nmax-model-len: 256\n")
    status, checks = doctor("--config", config, "--num-gpu-blocks-override", "50")
    assert (status, having("warn", checks)) == (0, {})
    assert checks["memory plan"]["summary"].startswith("context 256;")
    assert checks["memory plan"]["evidence"][0] == "requests that fit at once: 3 of 256 tokens"  # 16 blocks each


def test_a_shortened_context_is_a_warning(doctor, tiny_llama):
    status, checks = doctor(tiny_llama, "--num-gpu-blocks-override", "8")
    assert (status, having("warn", checks)) == (0, {"memory plan": None})
    assert any("shortened from 1024 to 128" in line for line in checks["memory plan"]["evidence"])


def test_no_failure_hides_another_and_the_first_gives_the_status(doctor, tiny_llama, tmp_path):
    model = copy_of(tiny_llama, tmp_path)
    os.truncate(model / "model.safetensors", 10_000)
    (model / "tokenizer.json").write_text("{")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--port", taken.getsockname()[1], "--max-model-len", "1024", "--num-gpu-blocks-override", "2"]
        status, checks = doctor(model, *flags)
        assert doctor(model, "--max-num-seqz", "1", *flags)[0] == 2
    failed = having("fail", checks)
    assert (status, list(failed)) == (4, ["port", "tokenizer", "memory plan", "weights"])
    assert [failed[name] for name in ("port", "memory plan", "weights")] == [
        "port-in-use",
        "kv-cache-too-small",
        "corrupt-weights",
    ]
    assert "--max-model-len 32" in checks["memory plan"]["fix"][0]["text"]
    assert checks["kernels"]["status"] == "ok"


def test_a_refused_option_leaves_the_others_in_force(doctor, tiny_llama):
    status, checks = doctor(tiny_llama, "--enable-log-outputs", "--max-model-len", "64", "--seed", "x")
    assert (status, having("fail", checks)) == (2, {"options": "bad-argument"})
    assert "--enable-log-outputs" in checks["options"]["evidence"][0]
    assert checks["memory plan"]["summary"].startswith("context 64;")


def test_the_word_after_a_mistyped_flag_is_neither_shown_nor_taken_for_a_model(doctor):
    status, checks = doctor("--api-kye", "first-key", "second-key")
    assert (status, checks["model"]["status"]) == (2, "skip")
    assert "-key" not in json.dumps(checks).replace("--api-key", "")


def test_an_unsupported_model_still_has_its_files_checked(doctor, tiny_llama, tmp_path):
    model = copy_of(tiny_llama, tmp_path)
    edit_json(model / "config.json", architectures=["NewForCausalLM"], model_type="new")
    status, checks = doctor(model, "--model-impl", "vllm")
    assert (status, having("fail", checks)) == (3, {"model": "unknown-architecture"})
    assert (checks["weights"]["status"], checks["memory plan"]["status"]) == ("ok", "skip")


def test_a_missing_or_broken_template_only_warns(doctor, tiny_llama, tmp_path):
    model = copy_of(tiny_llama, tmp_path)
    edit_json(model / "tokenizer_config.json", remove=["chat_template"])
    status, checks = doctor(model)
    assert (status, having("warn", checks)) == (0, {"chat template": "missing-chat-template"})
    assert "--chat-template" in checks["chat template"]["fix"][0]["text"]
    assert having("warn", doctor(model, "--chat-template", "{{ 1 / 0 }}")[1]) == {"chat template": None}


def test_an_embedding_model_needs_no_template(doctor, tiny_llama, tmp_path):
    edit_json((model := copy_of(tiny_llama, tmp_path)) / "tokenizer_config.json", remove=["chat_template"])
    status, checks = doctor(model, "--convert", "embed")
    assert (status, having("warn", checks)) == (0, {})


def test_a_bad_certificate_fails(doctor, tmp_path):
    status, checks = doctor("--ssl-certfile", tmp_path / "absent.pem")
    assert (status, list(having("fail", checks))) == (2, ["port"])


def test_a_rung_that_fails_is_a_warning_unless_it_is_insisted_on(doctor, monkeypatch):
    rungs = [RungResult("avx2", "killed by SIGILL", True), RungResult("portable", None, True), PASS[-1]]
    status, checks = doctor(rungs=rungs)
    assert (status, checks["kernels"]["status"]) == (0, "warn")
    assert checks["kernels"]["summary"].startswith("portable will be used")
    assert checks["kernels"]["evidence"] == ["avx2: killed by SIGILL"]
    assert doctor("--strict-kernels", rungs=rungs)[0] == 5
    monkeypatch.setenv("FIRSTLIGHT_KERNELS", "avx2")
    assert doctor(rungs=rungs)[0] == 5
    monkeypatch.setenv("FIRSTLIGHT_KERNELS", "avx512")
    assert doctor()[0] == 2


@pytest.mark.parametrize("arguments", [["--for", "sglang"], ["--python", "python3"], ["--for"]])
def test_a_mistake_in_doctors_own_flags_runs_no_check(arguments, capsys):
    assert main(["doctor", *arguments]) == 2
    assert capsys.readouterr().out == ""


def test_the_plan_is_made_for_the_gpus_and_their_tenants_are_named(doctor, tiny_llama, monkeypatch):
    def cards(free_gib):
        gpus = Gpu(0, "RTX 3090", ("process 42 (python) holds 18000 MiB",)), Gpu(1, "RTX 3090")
        return lambda options: [Seat(Memory(24 << 30, int(free_gib * 2**30)), 1, gpu=gpu) for gpu in gpus]

    rungs = [RungResult("pack", "there is no pack", False), RungResult("triton", None, True), PASS[-1]]
    monkeypatch.setattr(doctor_checks, "find_seats", cards(23))
    _, checks = doctor(tiny_llama, "-tp", 2, rungs=rungs)
    assert not having("fail", checks)
    assert checks["GPUs"]["summary"] == "2 x RTX 3090, as 2 shards"
    assert "pack: there is no pack" in checks["kernels"]["evidence"]
    monkeypatch.setattr(doctor_checks, "find_seats", cards(0.5))
    _, checks = doctor(tiny_llama, "-tp", 2, rungs=rungs)
    assert having("fail", checks) == {"memory plan": "gpu-memory-in-use"}
    assert "process 42" in str(checks["memory plan"])


def test_an_impossible_split_is_found(doctor, tiny_llama):
    _, checks = doctor(tiny_llama, "-tp", 7)
    assert having("fail", checks) == {"model": "bad-parallel-size"}
