"""Choosing the device, on a stand-in driver. A GPU that cannot be used is never passed over in silence."""

import importlib.util
from types import SimpleNamespace

import pytest
from msgspec import structs

from firstlight.config.host import Memory
from firstlight.config.parallel import Gpu
from firstlight.config.resolve import sample_engine_config
from firstlight.engine.seats import gpu_seats
from firstlight.exceptions import InstallationError, OptionError, ResourceError
from firstlight.kernels.cuda.device import is_usable, open_gpu
from tests.support.toolchains import Machine, write

TENANT = "process 4242 (VLLM::Worker_TP0) holds 300 MiB"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path, monkeypatch)
    machine.set(STAND_IN_COUNT=2, STAND_IN_SHARED=101376)
    write(tmp_path / "dev/nvidia0")
    find_spec, torch = importlib.util.find_spec, SimpleNamespace(origin=str(machine.site / "torch/__init__.py"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: torch if name == "torch" else find_spec(name))
    return machine


def seats(machine, count=1, device="auto"):
    return gpu_seats(device, count, machine.root)


def test_each_rank_gets_a_card_with_what_is_really_free_and_who_holds_the_rest(machine):
    first, second = seats(machine, 2)
    assert (first.gpu, second.gpu) == (Gpu(0, "RTX 3090", (TENANT,)), Gpu(1, "RTX 3090"))
    assert [(seat.memory.free_bytes >> 30, seat.memory.total_bytes >> 30) for seat in (first, second)] == [
        (6, 24),
        (23, 24),
    ]


def test_a_gpu_that_shares_the_hosts_memory_is_planned_from_that_and_leaves_some(machine, monkeypatch):
    machine.set(STAND_IN_INTEGRATED=1)
    monkeypatch.setattr("firstlight.engine.seats.find_memory", lambda: Memory(120 << 30, 80 << 30))
    assert seats(machine)[0].memory == Memory(120 << 30, 77 << 30)


def test_more_ranks_than_cards_are_refused(machine):
    with pytest.raises(OptionError, match="4 ranks need 4 GPUs, and CUDA sees 2"):
        seats(machine, 4)


@pytest.mark.parametrize(
    ("variables", "error_class", "kind", "words"),
    [
        ({"STAND_IN_INIT": 803}, InstallationError, "driver-mismatch", "cuInit gives error 803"),
        ({"STAND_IN_CUDA": 12080}, InstallationError, "driver-too-old", "supports CUDA 12.8, and torch was built for"),
        ({"STAND_IN_OPEN": 46}, ResourceError, "gpu-memory-in-use", TENANT),
        ({"STAND_IN_OPEN": 999}, InstallationError, "driver-mismatch", "CUDA error 999"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_diagnosed(machine, variables, error_class, kind, words):
    machine.set(**variables)
    with pytest.raises(error_class) as raised:
        seats(machine)
    assert raised.value.kind == kind
    assert words in str(raised.value)
    assert raised.value.hint.endswith("or pass `--device cpu`")
    assert len(str(raised.value).splitlines()) <= 3


def test_a_torch_without_cuda_beside_a_gpu_is_diagnosed(machine):
    write(machine.site / "torch/version.py", "cuda = None")
    with pytest.raises(InstallationError, match=r"torch was built without CUDA\nnote: there is 2 x .*3090"):
        seats(machine)


def test_the_cpu_can_be_asked_for(machine, caplog):
    assert seats(machine, device="cpu") is None
    machine.set(CUDA_VISIBLE_DEVICES="")
    assert seats(machine) is None
    assert not caplog.messages
    machine.set(STAND_IN_COUNT=0)
    with pytest.raises(InstallationError, match="selects no GPU"):
        seats(machine, device="cuda")


def test_nvidia_smi_without_a_card_means_the_cpu(machine, caplog):
    (machine.root / "dev/nvidia0").unlink()
    assert seats(machine) is None
    assert not caplog.messages


def test_a_card_that_a_container_was_not_given_is_mentioned(machine, caplog):
    (machine.root / "dev/nvidia0").unlink()
    for name, text in {"vendor": "0x10de\n", "class": "0x030200\n"}.items():
        write(machine.root / "sys/bus/pci/devices/0000:01:00.0" / name, text)
    assert seats(machine)  # nvidia-smi makes the device's files on first use
    machine.remove("nvidia-smi")
    assert seats(machine) is None
    (line,) = caplog.messages
    assert "`--gpus all`" in line


def test_a_gpu_that_torch_cannot_open_is_no_rungs_fault():
    config = sample_engine_config()
    config = structs.replace(config, seats=(structs.replace(config.seat, gpu=Gpu(63, "RTX 3090")),))
    with pytest.raises(InstallationError, match=r"^torch cannot use GPU 63 \(RTX 3090\)\nnote: "):
        open_gpu(config)
    assert is_usable("cpu")
    assert not is_usable("meta")
