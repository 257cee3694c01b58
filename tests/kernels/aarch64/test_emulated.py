"""The library for 64-bit ARM, cross-compiled, under the same tests as this machine's own.

Only the library is emulated. A second pytest runs natively, torch and all, and a bridge hands each call to a process
under qemu-user. The two share Python's heap, so the bridge knows nothing of the operations.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.rungs import build_library

pytestmark = pytest.mark.full

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[2]
COMPILER, SYSTEM = "aarch64-linux-gnu-g++", "/usr/aarch64-linux-gnu"
HEAP_BYTES = 16 * 2**30  # few are touched
# These repeat the others' code at larger sizes, or test Python.
TOO_SLOW = ["600-1001", "in_any_batch_on_any_threads", "attention_has_the_same_bits", "test_a_wrong"]


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    """Its two ends."""
    folder = tmp_path_factory.mktemp("aarch64")
    target = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_CXX_COMPILER={COMPILER}"
    library, host, guest = build_library(folder, *target), folder / "host.so", folder / "guest"
    flags = "-std=c++17", "-O2", "-fno-builtin", "-Wall", "-Wextra", f"-I{ROOT}/csrc"
    subprocess.run(["g++", *flags, "-shared", "-fPIC", "host.cpp", "heap.cpp", "-o", host], cwd=FOLDER, check=True)
    subprocess.run([COMPILER, *flags, "guest.cpp", library, "-o", guest], cwd=FOLDER, check=True)
    return host, guest


def run_tests(bridge, cpu, *selection):
    """What pytest printed. It must pass."""
    (host, guest), (near, far) = bridge, socket.socketpair(type=socket.SOCK_SEQPACKET)
    with open(os.memfd_create("heap"), "wb") as heap:
        heap.truncate(HEAP_BYTES)

        def start(command, end, stdout=None, **variables):
            variables |= {"BRIDGE_HEAP": str(heap.fileno()), "BRIDGE_SOCKET": str(end.fileno())}
            with end:
                shared = heap.fileno(), end.fileno()
                return subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, pass_fds=shared, stdout=stdout)

        emulator = start(["qemu-aarch64", "-L", SYSTEM, "-cpu", cpu, guest], far)
        command = [sys.executable, "-m", "pytest", "-p", "tests.kernels.aarch64.plugin", "-p", "no:cacheprovider"]
        tests = start([*command, *selection], near, subprocess.PIPE, LD_PRELOAD=str(host), PYTHONMALLOC="malloc")
    try:
        output = tests.communicate()[0].decode()
    finally:
        for process in (tests, emulator):
            process.kill()
            process.wait()
    print(output)
    assert tests.returncode == pytest.ExitCode.OK
    return output


def test_a_cpu_without_dot_products_passes_the_tests_of_a_rung(bridge):
    files = *sorted(FOLDER.parent.glob("test_*.py")), "tests/models/test_families.py"
    chosen = f"neon and (llama-biased-tied or not test_families) and not ({' or '.join(TOO_SLOW)})"
    assert "emulated rungs: neon.\n" in run_tests(bridge, "cortex-a53", *files, "-k", chosen)


def test_a_cpu_with_dot_products_passes_the_tests_of_integers(bridge):
    files = "tests/kernels/test_integer.py", "tests/kernels/test_ladder.py", "tests/quantization/test_integers.py"
    chosen = "(neondot and not real_shape) or test_rounding_the_inputs"
    assert "emulated rungs: neondot, neon.\n" in run_tests(bridge, "neoverse-n1", *files, "-k", chosen)
