"""The kernels' own tests, and tiny models, in a Python that has a sanitizer's runtime and a library built for it."""

import os
import sys

import pytest

from tests.kernels.rungs import HERE
from tests.sanitizers import tools

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

TOPICS = "adapters attention encoders integer moe operations quantized recurrent sampling tape texts"
OPERATIONS = [f"tests/kernels/test_{topic}.py" for topic in TOPICS.split()]
# Both kinds of recurrent layer, latent attention and experts. test_tape.py has a Llama.
MODELS = [
    f"tests/models/test_published.py::test_the_fastest_rung_matches_the_oracle[{name}]" for name in ("ling", "qwen3.5")
]


def run_tests(sanitizer, rungs, folder, *selection, **variables):
    rungs = os.environ.get("SANITIZED_RUNGS", "").split() or list(dict.fromkeys(rungs))
    library = tools.build_library(sanitizer, rungs, folder)
    variables |= {"SANITIZER": sanitizer.name, "SANITIZED_RUNGS": " ".join(rungs), "SANITIZED_LIBRARY": str(library)}
    variables |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # a sanitizer cannot see how those synchronize
    # A report goes straight to the file descriptor, and the process ends before pytest could show what it caught there.
    options = "--capture=sys", "-v", "-p", "no:faulthandler", "-p", "tests.sanitizers.plugin", f"--basetemp={folder}/t"
    command = [sys.executable, "-m", "pytest", *options, f"tests/sanitizers/planted_{sanitizer.name}.py", *selection]
    print(tools.run(command, **variables, **tools.preloading(sanitizer)))


def test_no_overrun_and_no_undefined_behaviour(tmp_path):
    rungs = [HERE[0], "avx2" if "avx2" in HERE else HERE[-1]]
    # Python's own allocator would hide the bounds and the lives of arrays and of the calls' arguments.
    run_tests(tools.ADDRESS, rungs, tmp_path, *OPERATIONS, *MODELS, "-m", "full or not full", PYTHONMALLOC="malloc")


def test_no_data_race(tmp_path):
    run_tests(tools.THREAD, HERE[:1], tmp_path, *OPERATIONS, *MODELS)
