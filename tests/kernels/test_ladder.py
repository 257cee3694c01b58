import pytest
import torch

from firstlight.config.host import KERNELS_VARIABLE
from firstlight.exceptions import OptionError
from firstlight.kernels import ladder
from firstlight.kernels.cpu.native import NativeKernels
from firstlight.kernels.self_test import self_test
from tests.support.checkpoints import SMOL_135M
from tests.support.engine import engine_config

RUNGS = ladder.usable_rungs()


class Problems(dict):
    def trying(self, rung):
        pass

    def tested(self, rung, problem):
        self[rung] = problem


@pytest.fixture
def problems():
    return Problems()


@pytest.fixture
def select(tiny_llama, monkeypatch, problems):
    monkeypatch.delenv(KERNELS_VARIABLE, raising=False)
    threads = torch.get_num_threads()
    yield lambda struck_out=(): ladder.select_kernels(engine_config(tiny_llama), struck_out, problems).name
    torch.set_num_threads(threads)


def break_fastest_rung(monkeypatch, operation):
    original = getattr(NativeKernels, operation)

    def wrong(self, *arguments):
        result = original(self, *arguments)
        return (result[::-1] if operation == "sample" else result * 1.1) if self.name == RUNGS[0] else result

    monkeypatch.setattr(NativeKernels, operation, wrong)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_rung_passes_the_self_test_at_a_real_shape(kernels, dtype):
    assert self_test(kernels, engine_config(SMOL_135M, dtype=dtype, load_format="dummy")) is None


def test_the_fastest_rung_is_chosen_unless_it_is_struck_out(select):
    assert (select(), select(RUNGS[:1])) == (RUNGS[0], RUNGS[1])


@pytest.mark.parametrize("rung", RUNGS)
def test_the_variable_forces_a_rung(select, monkeypatch, rung):
    monkeypatch.setenv(KERNELS_VARIABLE, rung)
    assert select() == rung


def test_an_unknown_rung_is_refused_with_the_choices(select, monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, "mmx")
    with pytest.raises(OptionError, match=f"(?s)'mmx'.*{', '.join(RUNGS)}"):
        select()


@pytest.mark.parametrize("operation", ["linear", "embed", "rms_norm", "rotation", "attention", "sample"])
def test_a_rung_with_wrong_numbers_is_struck_out(select, monkeypatch, problems, operation):
    break_fastest_rung(monkeypatch, operation)
    assert select() == RUNGS[1]
    assert "is off by" in problems[RUNGS[0]]


def test_want_of_memory_strikes_out_no_rung(select, monkeypatch, problems):
    monkeypatch.setattr(ladder, "self_test", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="allocate memory"):
        select()
    assert problems == {}


def test_without_the_library_pytorch_runs_and_says_so(select, monkeypatch, caplog):
    def missing():
        raise OSError("no such file")

    monkeypatch.setattr(ladder, "load_library", missing)
    assert select() == "torch"
    assert "slower" in caplog.text
