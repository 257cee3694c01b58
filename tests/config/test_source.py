"""Finding a model on the hub. A server that the test starts stands in for it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file

from firstlight.config import hub
from firstlight.config.host import Memory
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Seat
from firstlight.config.resolve import Model
from firstlight.exceptions import ModelError, ResourceError
from firstlight.frontend.peft import read_adapter
from tests.support.adapters import write_adapter
from tests.support.checkpoints import SMOL_135M

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, name = self.server.files, self.path.partition("?")[0].rpartition("/")[2]
        if "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": key, "size": len(files[key]), "oid": "0"} for key in files])
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "org/m", "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]})
        else:
            body = files[name]
            self.server.fetched += [name] * (self.command == "GET")
        body = body.encode() if isinstance(body, str) else body
        refused = self.server.gated and name.endswith(".safetensors")
        self.send_response(403 if refused else 200)
        headers = {"Content-Length": len(body), "ETag": name.encode().hex(), "X-Repo-Commit": COMMIT}
        for key, value in (headers | ({"X-Error-Code": "GatedRepo"} if refused else {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port, login=""):
    monkeypatch.setattr(constants, "ENDPOINT", url := f"http://{login}127.0.0.1:{port}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def stand_in(tiny_llama, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in tiny_llama.iterdir()}
        server.fetched, server.gated = [], False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        point_at(monkeypatch, server.server_port)
        yield server
        server.shutdown()


def load(folder, on_download=None, **options):
    options = EngineOptions(model="org/m", download_dir=str(folder), hf_token=False, **options)
    seats = [Seat(Memory(2**33, 2**33), 1)]  # the machine's free memory would differ from one call to the next
    return Model(options).engine_config(None, (), on_download, seats)


def test_a_download_tells_its_progress_and_is_made_once(stand_in, tmp_path):
    seen, size = [], len(stand_in.files["model.safetensors"])
    assert load(tmp_path, lambda *figures: seen.append(figures)) == load(tmp_path)
    assert (seen[0], seen[-1]) == ((0, size), (size, size))
    assert sorted(stand_in.fetched) == sorted(set(stand_in.fetched))


def test_the_memory_plan_the_disk_and_access_are_checked_before_any_weight_is_fetched(stand_in, tmp_path, monkeypatch):
    with pytest.raises(ResourceError, match="KV cache cannot hold"):
        load(tmp_path, max_model_len=1000, num_gpu_blocks_override=2)
    usage = shutil.disk_usage(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
        with pytest.raises(ResourceError, match=r"does not fit on the disk\nnote: it takes .* has 1000 bytes free"):
            load(tmp_path)
    stand_in.gated = True
    with pytest.raises(ModelError, match="is gated"):
        load(tmp_path)
    assert "model.safetensors" not in stand_in.fetched


def test_an_adapter_is_fetched_and_then_found_in_the_cache(stand_in, tiny_llama, tmp_path, monkeypatch):
    written = write_adapter(tmp_path / "adapter", load_file(tiny_llama / "model.safetensors"))
    stand_in.files = {path.name: path.read_bytes() for path in written.folder.iterdir()}
    options = EngineOptions(model=str(tiny_llama), download_dir=str(tmp_path / "hub"), hf_token=False)
    fetched = read_adapter("a", "org/m", Model(options), options)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched == read_adapter("a", "org/m", Model(options), options) == written.read(tiny_llama)


def test_a_folder_that_cannot_be_written_is_named(stand_in, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ResourceError, match="cannot write in the download folder"):
        load(tmp_path / "file" / "cache")


def test_a_hub_that_never_answers_delays_no_cached_model(stand_in, tmp_path, monkeypatch, caplog):
    expected = load(tmp_path / "cache")
    caplog.set_level("INFO", "firstlight")
    monkeypatch.setattr(hub, "_PATIENCE_S", 0.1)
    monkeypatch.setattr(hub, "_PATIENCE_WITH_CACHE_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(monkeypatch, silent.getsockname()[1], "user:s3cret@")
        assert load(tmp_path / "cache") == expected
        assert "using the cached copy of org/m" in caplog.text
        assert "s3cret" not in caplog.text
        with pytest.raises(ModelError, match=r"cannot be downloaded.*\nnote: .* did not answer") as failure:
            load(tmp_path / "empty")
    assert failure.value.kind == "hub-unreachable"


def test_offline_a_cache_that_lacks_only_optional_files_is_used(tmp_path):
    snapshot_download(SMOL_135M, cache_dir=tmp_path, allow_patterns=["config.json", "tokenizer*.json"])
    script = f"""
from firstlight.config.options import EngineOptions
from firstlight.frontend.model_info import ModelInfo
print(ModelInfo(EngineOptions(model={SMOL_135M!r}, download_dir={str(tmp_path)!r})).model.spec.hidden_size)
"""
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"HF_HUB_OFFLINE": "1"}) == b"576\n"
