"""What a user sees when the command cannot start."""

import socket
import subprocess
import sys

import pytest

from tests.support.checkpoints import copy_of, edit_json
from tests.support.server import COMMAND


def refusal(*arguments):
    result = subprocess.run([COMMAND, "serve", *map(str, arguments)], capture_output=True, text=True)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("firstlight: ")]
    assert result.returncode != 0
    assert lines[0].startswith("error: ")
    assert len(lines) <= 3
    return "\n".join(lines)


LOCAL = ["--host", "127.0.0.1", "--port", "0"]


def test_a_missing_model(monkeypatch):
    assert "there is no folder './absent'" in refusal("./absent", *LOCAL)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "'nobody/nothing' is not a folder, and cannot be downloaded" in refusal("nobody/nothing", *LOCAL)


@pytest.mark.full
def test_a_broken_checkpoint(tiny_llama, tmp_path):
    folder = copy_of(tiny_llama, tmp_path)
    edit_json(folder / "config.json", hidden_size=96)
    assert "has the shape (333, 72), and config.json implies (333, 96)" in refusal(folder, *LOCAL)
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 1234\n")
    assert "git lfs pull" in refusal(folder, *LOCAL)
    edit_json(folder / "config.json", architectures=["GPT2LMHeadModel"])
    assert "'GPT2LMHeadModel' is not supported" in refusal(folder, *LOCAL, "--model-impl", "vllm")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m", "--max-modle-len", "5"], "did you mean `--max-model-len`?"),
        (["m", "--block-size", "24"], "`--block-size` must be a multiple of 16 from 16 to 1024, not '24'"),
        (["m", "--port"], "--port"),
        (["m", "--enable-ssl-refresh"], "`--enable-ssl-refresh` is not supported yet"),
        ([], "no model is named"),
    ],
)
def test_a_bad_option(arguments, message):
    assert message in refusal(*arguments)


def test_a_taken_port_fails_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal("./absent", "--host", "127.0.0.1", "--port", taken.getsockname()[1])


def test_help_imports_nothing_heavy():
    script = "import runpy, sys, atexit; atexit.register(lambda: print(*sys.modules)); runpy.run_module('firstlight')"
    words = subprocess.check_output([sys.executable, "-c", script, "serve", "--help"], text=True).split()
    assert "--max-model-len" in words
    assert not {"torch", "numpy", "starlette", "huggingface_hub", "tokenizers"} & set(words)
