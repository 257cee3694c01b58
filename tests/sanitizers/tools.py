"""Builds and runs C++ under GCC's sanitizers."""

import json
import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.kernels.rungs import CMAKE, HERE

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "csrc"
COMPILER = "g++"

# Unrolled and inlined by force, a sanitized rung takes twice as long to compile.
_QUICKLY = "-O1 -g1 -Dalways_inline=unused -fdisable-tree-cunroll -fdisable-tree-cunrolli -fdisable-rtl-loop2_unroll"
_PYTHONS_FRAMES = re.compile(r"^ +#\d+ .*(Include|Modules|Objects|Python|libpython).*\n", re.MULTILINE)
_OPTIONS = {
    # New memory is all NaN, so reading it before writing it spoils a result. Python itself leaks.
    "ASAN_OPTIONS": "redzone=128:malloc_fill_byte=255:max_malloc_fill_size=1073741824:malloc_context_size=2"
    ":quarantine_size_mb=64:detect_leaks=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0",
}


class Sanitizer(NamedTuple):
    name: str
    runtime: str
    flags: str


# With UBSan. The checks left out cost much compile time, and their faults are fatal to AddressSanitizer too.
ADDRESS = Sanitizer(
    "address",
    "libasan.so",
    "-fsanitize=address,undefined,float-cast-overflow,bounds-strict -fno-sanitize-recover=all"
    " -fno-sanitize=null,object-size,pointer-overflow,vptr -fno-sanitize-address-use-after-scope",
)
THREAD = Sanitizer("thread", "libtsan.so", "-fsanitize=thread")


def build_program(sanitizer, source, folder):
    program = folder / source.stem
    _check([COMPILER, "-std=c++17", "-pthread", *_flags(sanitizer), "-I", SOURCES, source, "-o", program])
    return program


def build_library(sanitizer, rungs, folder):
    """With CMake's own commands. Rungs that are not asked for are left out, and must not be opened."""
    settings = f"-DCMAKE_CXX_COMPILER={COMPILER}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
    _check([CMAKE, "-S", SOURCES, "-B", folder, *settings])
    needed = {name for rung in rungs for name in _built_on(rung)}
    commands = {
        folder / f"{source.stem}.o": shlex.split(entry["command"])
        for entry in json.loads((folder / "compile_commands.json").read_text())
        if (source := Path(entry["file"])).parent.name != "rungs" or source.stem in needed
    }

    def compile_to(output):
        command = commands[output]
        command[command.index("-o") + 1] = output
        _check([*command, *_flags(sanitizer)])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_to, commands))
    _check(["objcopy", "--wildcard", "--weaken-symbol=_ZN10firstlight*", folder / "api.o"])  # it names every rung
    _check([COMPILER, "-shared", "-pthread", *_flags(sanitizer), *commands, "-o", folder / "kernels.so"])
    return folder / "kernels.so"


def preloading(sanitizer):
    """For a program that was built without it. The runtime must find C++'s `throw` as it starts."""
    paths = (_check([COMPILER, f"-print-file-name={name}"]).strip() for name in (sanitizer.runtime, "libstdc++.so"))
    return {"LD_PRELOAD": " ".join(paths)}


def run(command, **variables):
    """Fails with the end of the output, where a sanitizer's report is."""
    # GCC 12's runtimes cannot start where addresses have 32 random bits. A container may forbid turning that off.
    fixed = ["setarch", "--addr-no-randomize"]
    prefix = [] if subprocess.run([*fixed, "true"], capture_output=True).returncode else fixed
    return _check([*prefix, *command], cwd=ROOT, env=os.environ | _OPTIONS | variables)


def _built_on(rung):
    """A rung that lacks the operations adds to the one below it."""
    for name in HERE[HERE.index(rung) :]:
        yield name
        if '"ops/run.h"' in (SOURCES / "rungs" / f"{name}.cpp").read_text():
            return


def _flags(sanitizer):
    return f"{_QUICKLY} {sanitizer.flags}".split()


def _check(command, **how):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **how)
    assert done.returncode == 0, _PYTHONS_FRAMES.sub("", done.stdout)[-20_000:]
    return done.stdout
