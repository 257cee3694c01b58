import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from firstlight import LLM
from firstlight.kernels.cpu.library import Library, load_library
from firstlight.kernels.cpu.native import NativeKernels
from tests.kernels.rungs import HERE, SAME_BITS_AS, STAND_IN_OPTION, STAND_INS, build_library
from tests.support.checkpoints import SMOL_135M, write_checkpoint
from tests.support.server import serve
from tests.support.whisper import write_whisper

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

collect_ignore = ["gpu"]  # `make test-gpu` runs those


def pytest_configure():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # `make test-gpu` is for the GPU, and does without this file
    if os.environ.get("PYTEST_XDIST_WORKER"):  # each worker has one core, and threads that spin would waste it
        os.environ.setdefault("FIRSTLIGHT_NUM_THREADS", "1")
        torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Every rung's operations are always tested. Whole models run on the slower rungs only in the full suite."""
    repeats = []
    for item in items:
        rung = getattr(item, "callspec", None) and item.callspec.params.get("open_rung")
        if rung not in (None, HERE[0]) and item.path.parent.name != "kernels":
            item.add_marker(pytest.mark.full)
        if rung in SAME_BITS_AS and rung != HERE[0] and item.path.name != "test_integer.py":
            repeats.append(item)
    config.hook.pytest_deselected(items=repeats)
    items[:] = [item for item in items if item not in repeats]


@pytest.fixture(scope="session", autouse=True)
def _keep_reports_out_of_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    return Library(str(build_library(tmp_path_factory.mktemp("stand_in"), STAND_IN_OPTION)))


@pytest.fixture(
    scope="session",
    params=[*HERE, *(pytest.param(rung, marks=pytest.mark.full, id=f"{rung}-stand-in") for rung in STAND_INS)],
)
def open_rung(request):
    """For each C++ rung, a function from a thread count to its kernels."""
    library = load_library() if request.param in HERE else request.getfixturevalue("stand_in_library")
    return functools.cache(functools.partial(NativeKernels, library, request.param))


@pytest.fixture(scope="session")
def kernels(open_rung):
    return open_rung(2)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder with a random float32 Llama and a SentencePiece-style tokenizer."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny_llama"), "Llama", tokenizer=True)


@pytest.fixture(scope="session")
def tiny_whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("tiny_whisper"))


@pytest.fixture(scope="session")
def smol():
    with LLM(SMOL_135M, max_model_len=2048) as llm:
        yield llm


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    flags = ["--served-model-name", "smol", "alias", "--max-model-len", "2K", "--enable-prompt-tokens-details"]
    with serve(tmp_path_factory.mktemp("server"), SMOL_135M, *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture
def client(server):
    return server.client
