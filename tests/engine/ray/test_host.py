"""A host, and the files on its node, without Ray."""

import os
import shutil
import signal
import socket
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
from msgspec import msgpack, structs

from firstlight.config.engine_config import Vocabulary
from firstlight.config.options import EngineOptions
from firstlight.config.quantization.packed import PackedMatrix
from firstlight.config.resolve import Model
from firstlight.config.spec import HOSTED_CLASS
from firstlight.engine import launcher
from firstlight.engine.ray import cluster, files, host, wire
from firstlight.engine.ray.remote import HostLostError, RemoteHost, RemoteRank
from firstlight.exceptions import ModelError
from tests.config.test_source import COMMIT, stand_in  # noqa: F401
from tests.support.server import is_gone, wait_until

KEY = b"k" * 32


@pytest.fixture(scope="module")
def address():
    return host.Host("127.0.0.1", KEY).address


@pytest.fixture
def remote(address):
    return RemoteHost(wire.Hire(0, None, num_cpus=4, num_gpus=0), address, KEY, silence_s=60)


@pytest.fixture
def spawned(monkeypatch):
    """The ranks that hosts start. Each only echoes, so that torch need not be imported."""
    processes, popen = [], launcher.subprocess.Popen

    def echo(command, **keywords):
        process = popen(["bash", "-c", f"echo hello >&2; exec cat <&{command[-1]} >&{command[-1]}"], **keywords)
        processes.append(psutil.Process(process.pid))
        return process

    monkeypatch.setattr(launcher.subprocess, "Popen", echo)
    return processes


def test_the_interfaces_that_the_front_is_given_reach_the_nodes_and_its_address_and_token_do_not(monkeypatch):
    interfaces = {"GLOO_SOCKET_IFNAME": "ib0", "NCCL_SOCKET_IFNAME": "ib0"}
    monkeypatch.setattr(os, "environ", interfaces | {"VLLM_HOST_IP": "127.0.0.9", "HF_TOKEN": "secret"})
    assert cluster.variables_for_nodes(EngineOptions(model="m")) == interfaces


def test_a_rank_is_reached_directly_and_its_output_state_and_end_are_reported(remote, spawned):
    rank = remote.start_rank()
    with rank.connection:
        rank.connection.sendall(b"x")
        assert (rank.connection.recv(1), rank.read_output(), rank.wait(0)) == (b"x", b"hello\n", None)
        rank.send_signal(signal.SIGSTOP)
        wait_until(lambda: rank.vitals().is_stopped)
        rank.send_signal(signal.SIGKILL)
        assert (rank.wait(60).status, rank.connection.recv(1), rank.read_output()) == (-signal.SIGKILL, b"", b"")
    assert not remote.is_lost


def test_a_rank_ends_when_the_front_hangs_up_even_if_it_is_stopped(remote, spawned):
    rank = remote.start_rank()
    with rank.connection:
        assert rank.read_output()
        spawned[0].suspend()
        rank.close()
        wait_until(lambda: is_gone(spawned[0]))


def test_a_silent_node_is_lost_and_its_ranks_connection_ends():
    (ours, theirs), (control, silent) = socket.socketpair(), socket.socketpair()
    with ours, theirs, silent:
        control.settimeout(0.01)
        remote = RemoteHost(None, ("10.0.0.2", 1), KEY, silence_s=0.01)
        rank = RemoteRank(remote, ours, wire.Line(control, wire.FromHost))
        assert (rank.wait(60).lost, ours.recv(1), remote.is_lost) == ("its node did not answer for 0.01 s", b"", True)


def test_a_host_does_nothing_for_a_caller_without_the_key(address, remote):
    with pytest.raises(HostLostError, match="does not answer") as caught:
        RemoteHost(None, address, b"another run's", silence_s=60).check()
    assert "does not have this run's key" in caught.value.note
    with socket.create_connection(address, 60) as connection:
        connection.sendall(bytes(64))  # in place of a nonce and a proof
        assert len(connection.makefile("rb").read()) == 64  # the same from the host, which then hangs up
    remote.check()


def test_a_nodes_clock_is_measured_against_ours(remote, monkeypatch):
    monkeypatch.setattr(host, "time", SimpleNamespace(monotonic=lambda: time.monotonic() - 1e6))
    remote.check()
    assert round(remote.clock_lag_s, -3) == 1e6


def test_seats_bear_the_nodes_address_and_keep_within_what_ray_reserved(remote, monkeypatch):
    monkeypatch.setenv("FIRSTLIGHT_NUM_THREADS", "8")
    remote.find_seats(2, "cpu")
    assert [(seat.node, seat.num_threads) for seat in remote.seats] == [("127.0.0.1", 2)] * 2


def test_a_host_that_is_slow_to_answer_is_heard_meanwhile(address, monkeypatch):
    may_answer = threading.Event()
    monkeypatch.setattr(host, "find_files", lambda *_: may_answer.wait(60) and {})
    with socket.create_connection(address, 60) as connection:
        wire.authenticate(connection, KEY, is_host=False)
        line = wire.Line(connection, wire.FromHost)
        line.send(wire.AskFiles([], None, False))
        assert line.receive() == wire.Beat()
        may_answer.set()


def test_a_file_with_the_same_header_and_other_weights_is_refused_by_node(remote, tiny_llama, tmp_path):
    path = shutil.copy(tiny_llama / "model.safetensors", tmp_path)
    wanted = files.describe_file(path, [])
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"tune")
    with pytest.raises(ModelError, match=r"on node 127\.0\.0\.1, .*model\.safetensors differs"):
        remote.find_files([wanted], None, False)


def test_a_node_fetches_a_hub_model_at_the_fronts_commit(stand_in, tmp_path):  # noqa: F811
    def on(machine):
        return EngineOptions(model="org/m", download_dir=str(tmp_path / machine), hf_token=False)

    def config_of(model):
        return model.engine_config(Vocabulary(300, tokenizer_file=str(model.source.folder / "tokenizer.json")), ())

    config = config_of(model := Model(on("front")))
    wanted = [files.describe_file(path, [model.source]) for path in files.paths_in(config)]
    assert {(file.commit, file.filename) for file in wanted} == {
        (COMMIT, "tokenizer.json"),
        (COMMIT, "model.safetensors"),
    }
    shutil.rmtree(tmp_path / "front")
    moved = files.relocated(config, files.find_files(wanted, on("node"), lambda *_: None))
    own = config_of(Model(on("node")))
    assert (moved.weights, moved.vocabulary) == (own.weights, own.vocabulary)


def test_no_path_of_the_fronts_is_left_in_a_quantized_or_hosted_models_config(tiny_llama):
    config = Model(EngineOptions(model=str(tiny_llama))).engine_config(None, ())
    plain = next(iter(config.weights.tensors.values()))
    config.weights.tensors["packed"] = PackedMatrix("packed", None, plain, plain, plain, None)
    spec = structs.replace(config.spec, model_class=HOSTED_CLASS, settings={"folder": str(tiny_llama)})
    config = structs.replace(config, spec=spec, names=("", ""))  # those stay as given, for logits processors
    found = {path: files.Found(path.replace(str(tiny_llama), "/node"), (0, 0)) for path in files.paths_in(config)}
    assert bytes(tiny_llama) in msgpack.encode(config)
    assert bytes(tiny_llama) not in msgpack.encode(files.relocated(config, found))
