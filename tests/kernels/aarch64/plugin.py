"""Makes the bridge the library of a pytest run, before any test or conftest.py has loaded the real one."""

import os
from unittest import mock

from firstlight.kernels.cpu import library

bridge = library.Library(os.environ.pop("LD_PRELOAD"))  # no child process may share the heap
with mock.patch.object(library, "Library", return_value=bridge):
    library.load_library()  # which keeps it


def pytest_report_header():
    from tests.kernels.rungs import HERE

    return f"emulated rungs: {', '.join(HERE)}."
