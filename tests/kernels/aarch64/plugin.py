"""Makes the bridge the library of a pytest run, before any test or conftest.py has loaded the real one."""

import os

from firstlight.kernels.cpu import library

library._FILE = os.environ.pop("LD_PRELOAD")  # no child process may share the heap


def pytest_report_header():
    from tests.kernels.rungs import HERE

    return f"emulated rungs: {', '.join(HERE)}."
