"""Which of a GPU's rungs is chosen, and what is said of the others. Self-tests here only load the kernels."""

import logging
import sys

import pytest

from firstlight.config.host import KERNELS_VARIABLE
from firstlight.exceptions import InstallationError, OptionError
from firstlight.kernels import ladder
from firstlight.kernels.cuda import rungs
from firstlight.kernels.cuda.compiled import variants_for
from firstlight.kernels.cuda.jit import JitLauncher
from firstlight.kernels.cuda.launching import CARDS, Card
from firstlight.kernels.cuda.pack import write_pack
from tests.support.compiling import made_up
from tests.support.engine import engine_config


class Results(dict):
    def trying(self, rung):
        pass

    def tested(self, rung, problem, runs_here=True):
        self[rung] = problem, runs_here


@pytest.fixture
def results():
    return Results()


@pytest.fixture
def select(tiny_llama, plug_in, monkeypatch, caplog, results):
    """Returns the rung's name, and then each line of the log."""
    monkeypatch.delenv(KERNELS_VARIABLE, raising=False)
    monkeypatch.setattr(ladder, "_ladder", rungs.gpu_ladder)
    monkeypatch.setattr(ladder, "self_test", lambda kernels, config: kernels.prepare(config))
    monkeypatch.setattr(ladder.torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(JitLauncher, "load", lambda *_: None)
    caplog.set_level(logging.INFO, "firstlight")

    def select(*struck_out, **options):
        config = engine_config(tiny_llama, **options)
        caplog.clear()
        name = ladder.select_kernels(config, struck_out, results).name
        return name, *(f"{record.levelname}: {record.message}" for record in caplog.records)

    return select


@pytest.fixture
def put_pack(tiny_llama, tmp_path):
    def put_pack(lacking=0, **keywords):
        variants = list(variants_for(engine_config(tiny_llama), CARDS[86]))[lacking:]
        write_pack(tmp_path, "sm_86", {each: made_up(each, **keywords) for each in variants})

    return put_pack


def test_the_rungs_follow_each_other_in_silence_as_the_front_strikes_them_out(select, put_pack, tiny_llama):
    put_pack()
    names = ladder.usable_rungs(engine_config(tiny_llama))
    assert names == ["pack", "triton", "operators", "torch"]
    assert [select(*names[:count]) for count in range(4)] == [(name,) for name in names]


def test_without_a_pack_triton_compiles_even_when_strict_and_says_so_once(select):
    assert select(strict_kernels=True) == (
        "triton",
        "INFO: there is no kernel pack for sm_86 (`make pack` builds them), so Triton compiles the kernels here "
        "instead, which slows only the first start",
    )


def test_a_pack_that_lacks_one_kernel_is_passed_over_and_names_it(select, put_pack):
    put_pack(lacking=1)
    name, line = select()
    assert name == "triton"
    assert "lacks 1 of this model's kernels, such as " in line


def test_a_pack_that_does_not_load_is_reported_to_the_front(select, put_pack, results):
    put_pack(shared_bytes=200000)
    assert select() == ("triton",)
    assert "Required: 200000, Hardware limit: 101376" in results["pack"][0]


def test_with_neither_pack_nor_triton_one_line_gives_cause_cost_and_fix(select, monkeypatch, results, tiny_llama):
    monkeypatch.setitem(sys.modules, "triton", None)
    name, line = select()
    assert name == "operators"
    assert all(part in line for part in ("WARNING", "no kernel pack", "slower", "pip install 'triton>="))
    with pytest.raises(InstallationError, match=r"(?s)`--strict-kernels` forbids a fallback.*pip install"):
        select(strict_kernels=True)
    ladder.survey(engine_config(tiny_llama), ["torch"], results)
    summary = {rung: (bool(problem), runs_here) for rung, (problem, runs_here) in results.items()}
    assert summary == {"pack": (True, False), "triton": (True, True), "operators": (False, True)}


def test_a_pack_does_not_miss_triton(select, put_pack, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    put_pack()
    assert select(strict_kernels=True) == ("pack",)


def test_an_old_card_gets_the_operators_and_is_told_why(select, plug_in):
    plug_in(Card(75, 65536))
    name, line = select()
    assert name == "operators"
    assert line.startswith("WARNING: our kernels need compute capability 8.0, and this GPU has 7.5, so PyTorch's")


def test_forcing_a_pack_that_is_absent_is_refused_with_the_reason(select, monkeypatch):
    monkeypatch.setenv(KERNELS_VARIABLE, "pack")
    with pytest.raises(OptionError, match=r"(?s)no kernel pack for sm_86.*one of triton, operators, torch"):
        select()


def test_a_cpu_gets_the_operators_only_by_asking(tiny_llama, monkeypatch, results):
    monkeypatch.delenv(KERNELS_VARIABLE, raising=False)
    monkeypatch.setattr(ladder.torch, "set_num_threads", lambda _: None)
    assert "operators" not in ladder.usable_rungs()
    monkeypatch.setenv(KERNELS_VARIABLE, "operators")
    assert ladder.select_kernels(engine_config(tiny_llama), (), results).name == "operators"
