"""Packs, and their launcher on a stand-in driver. The kernels are made up, so nothing is compiled."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from firstlight.diagnose.out_of_memory import says_out_of_memory
from firstlight.kernels.cuda import make_pack, pack
from firstlight.kernels.cuda.driver import Driver
from firstlight.kernels.cuda.launching import CARDS, Card, LaunchError, Variant
from firstlight.kernels.cuda.pack import PackLauncher, find_pack, write_pack
from tests.support import stand_in_driver
from tests.support.compiling import made_up
from tests.support.stand_in_driver import STREAM

PARAMETERS = (("x", "*fp16"), ("rows", "i32"), ("stride", "i64"), ("scale", "fp32"), ("top", "i32"), ("y", "*u8"))
SCALE = Variant("rows:scale", PARAMETERS, (("WIDTH", 64),), num_warps=8)
X = torch.zeros(8, dtype=torch.float16)
ARGUMENTS = (X, -3, 2**40 + 1, 0.5, 2**31 - 1, X[4:])


def loaded(index=0):
    driver = Driver(index)
    launcher = PackLauncher(find_pack(driver.card, driver.cuda_major), driver)
    launcher.load([SCALE])
    return launcher


@pytest.mark.parametrize("hidden", [0, 1, 2])
def test_a_kernel_gets_its_arguments_and_null_for_each_that_triton_hides(tmp_path, launches, hidden):
    write_pack(tmp_path, "sm_86", {SCALE: made_up(SCALE, shared_bytes=101376, hidden=hidden)})
    launcher = loaded(index=1)
    launcher.launch(SCALE, (70000, 2, 3), X, 1, 2, 3.0, 4, X)
    launcher.launch(SCALE, (5, 6, 7), *ARGUMENTS)
    values = [X.data_ptr(), -3, 2**40 + 1, 0.5, 2**31 - 1, X.data_ptr() + 8] + [0] * hidden
    assert launches[0].grid == (70000, 2, 3)
    assert launches[1][1:] == ((5, 6, 7), (256, 1, 1), 101376, STREAM + 1, values)


def test_what_cannot_be_launched_raises_and_reaches_no_kernel(tmp_path, launches):
    other = replace(SCALE, num_stages=3)
    write_pack(tmp_path, "sm_86", {SCALE: made_up(SCALE), other: made_up(other)})
    launcher = loaded()
    with pytest.raises(LaunchError, match=r"rows:scale\(WIDTH=64\) was not loaded"):
        launcher.launch(other, (1, 1, 1), *ARGUMENTS)
    with pytest.raises(LaunchError, match=r"CUDA error: .* launching rows:scale on a grid of \(1, 65536, 1\)"):
        launcher.launch(SCALE, (1, 65536, 1), *ARGUMENTS)
    with pytest.raises(ValueError, match="zip"):
        launcher.launch(SCALE, (1, 1, 1), *ARGUMENTS[:-1])
    with pytest.raises(Exception, match=r"format requires|out of range"):
        launcher.launch(SCALE, (1, 1, 1), X, 2**31, *ARGUMENTS[2:])
    assert not launches


@pytest.mark.parametrize(
    ("binary", "problem"),
    [
        (made_up(SCALE, shared_bytes=101377), "shared memory, Required: 101377, Hardware limit: 101376"),
        (made_up(replace(SCALE, num_warps=64)), "needs 2048 threads"),
        (made_up(replace(SCALE, parameters=PARAMETERS[::-1])), r"takes \(u64, u32, f32"),
        (made_up(replace(SCALE, parameters=PARAMETERS[:-1]), hidden=0), "takes"),
        (made_up(replace(SCALE, parameters=(*PARAMETERS, ("unknown", "i32")))), "takes"),
    ],
)
def test_a_kernel_that_could_not_run_is_refused_when_it_is_loaded(tmp_path, plug_in, binary, problem):
    write_pack(tmp_path, "sm_86", {SCALE: binary})
    with pytest.raises(LaunchError, match=problem):
        loaded()


@pytest.mark.parametrize(("status", "is_memory"), [(2, True), (200, False)])
def test_only_a_full_gpu_counts_as_want_of_memory(tmp_path, plug_in, monkeypatch, status, is_memory):
    write_pack(tmp_path, "sm_86", {SCALE: made_up(SCALE)})
    monkeypatch.setenv("STAND_IN_LOAD", str(status))
    with pytest.raises(Exception, match=f"{status}, from cuModuleLoadData") as raised:
        loaded()
    assert says_out_of_memory(repr(raised.value)) == is_memory


@pytest.mark.parametrize(
    ("card", "cuda", "tag", "tiles_for"),
    [
        (CARDS[86], 12040, "sm_86", CARDS[86]),
        (CARDS[90], 13000, "sm_90", CARDS[90]),
        (CARDS[90], 12080, "", CARDS[86]),  # its driver is too old for the cubins
        (Card(120, 101376), 13000, "", CARDS[86]),
        (Card(150, 400000), 15000, "", CARDS[86]),
    ],
)
def test_a_card_gets_its_own_cubins_or_else_ptx(tmp_path, plug_in, launches, card, cuda, tag, tiles_for):
    for target in pack.TARGETS:
        write_pack(tmp_path, target, {SCALE: made_up(SCALE, version="9.0" if target == "sm_90" else "8.4", tag=target)})
    plug_in(card, cuda)
    launcher = loaded()
    launcher.launch(SCALE, (1, 1, 1), *ARGUMENTS)
    assert launches[0].image.decode().rpartition("\n")[2] == tag
    assert launcher.card == replace(tiles_for, multiprocessors=3)


def test_an_older_card_does_not_get_ptx(tmp_path, plug_in):
    write_pack(tmp_path, "ptx", {SCALE: made_up(SCALE)})
    plug_in(CARDS[80])
    with pytest.raises(LaunchError, match="no kernel pack for sm_80"):
        loaded()


def test_a_pack_of_other_source_is_refused(tmp_path, plug_in, monkeypatch):
    program = tmp_path / "programs/rows.py"
    program.parent.mkdir()
    for path in (program, tmp_path / "compiler.py"):
        path.write_text("a + b")
    monkeypatch.setattr(pack, "_HERE", tmp_path)
    monkeypatch.setattr(pack, "source_digest", pack.source_digest.__wrapped__)
    write_pack(tmp_path, "sm_86", {SCALE: made_up(SCALE)})
    loaded()
    program.write_text("a - b")
    with pytest.raises(LaunchError, match="built from other kernels"):
        loaded()


def test_a_damaged_pack_never_gives_other_code(tmp_path, plug_in):
    binary = made_up(SCALE)
    path = write_pack(tmp_path, "sm_86", {SCALE: binary})
    whole, num_refused = path.read_bytes(), 0
    for at in range(0, len(whole), 3):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                assert list(find_pack(CARDS[86], 13).read([SCALE])) == [(SCALE, binary.signature, binary.cubin)]
            except LaunchError:
                num_refused += 1
    assert num_refused > len(whole) / 3


def test_making_packs_again_compiles_only_those_that_are_out_of_date(tmp_path, monkeypatch):
    wanted = [SCALE]
    monkeypatch.setattr(make_pack, "common_variants", lambda _: wanted)
    monkeypatch.setattr(make_pack, "compile_for", lambda _, variants, __: {each: made_up(each) for each in variants})
    assert make_pack.make_pack(tmp_path, "sm_86", 1).startswith("sm_86: 1 kernels")
    assert make_pack.make_pack(tmp_path, "sm_86", 1) == "sm_86: up to date"
    wanted.append(replace(SCALE, num_warps=2))
    assert make_pack.make_pack(tmp_path, "sm_86", 1).startswith("sm_86: 2 kernels")
    assert os.listdir(tmp_path) == ["sm_86.zip"]


@pytest.mark.full
def test_a_pack_needs_no_triton_and_no_tools(tmp_path, plug_in, libcuda):
    write_pack(tmp_path, "sm_86", {SCALE: made_up(SCALE)})
    script = f"""if True:
        import sys
        sys.modules["triton"] = None
        from firstlight.kernels.cuda.rungs import Driver, PackLauncher, find_pack
        from firstlight.kernels.cuda.launching import Variant
        driver = Driver(0)
        PackLauncher(find_pack(driver.card, driver.cuda_major), driver).load([{SCALE!r}])"""
    env = os.environ | stand_in_driver.search_path(libcuda) | {"PATH": ""}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
