"""Runs one target in a process of its own, and gathers what it found.

A target is a module in `targets/` with:

    COVERS     the modules, by prefix, whose branches guide the fuzzer
    RUNS       how many inputs `make test-full` tries
    seeds()    takes an empty folder, and gives inputs to start from. Only it may import torch
    check()    takes an input, may write in the current folder, and raises if a property does not hold
    WORDS      a dictionary for libFuzzer's own mutations, or
    mutate()   takes an input and a `Random`, and gives another
"""

import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

_HERE = Path(__file__).parent
NAMES = sorted(path.stem for path in _HERE.glob("targets/*.py"))


class Outcome(NamedTuple):
    runs: int
    edges: int
    findings: list[str]  # for each: the file that holds its input, and the traceback


def fuzz(name, folder, *flags, cpu_s=math.inf):
    """`flags` are libFuzzer's. A corpus that is already in `folder` is built on."""
    target, folder = import_module(f"tests.fuzz.targets.{name}"), folder.absolute()
    corpus, findings = folder / "corpus", folder / "findings"
    shutil.rmtree(findings, ignore_errors=True)
    findings.mkdir(parents=True)
    corpus.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        seeds = [seed.encode() if isinstance(seed, str) else seed for seed in target.seeds(Path(scratch))]
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    words = [word.encode() if isinstance(word, str) else word for word in getattr(target, "WORDS", ["{}"])]
    (folder / "words").write_text("".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in words))
    room = 2**14 if hasattr(target, "mutate") else 2**10
    flags = [
        *(f"-dict={folder}/words", f"-artifact_prefix={findings}/", f"-max_len={max(map(len, seeds)) + room}"),
        *("-len_control=0", "-reload=0", "-rss_limit_mb=0", "-timeout=300", "-print_final_stats=1", *flags),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        paths = os.pathsep.join(filter(None, [str(_HERE.parent.parent), os.environ.get("PYTHONPATH")]))
        # No input may reach the hub, or find the user's own files there.
        own = {"PYTHONPATH": paths, "PYTHONHASHSEED": "0", "HF_HUB_OFFLINE": "1", "HF_HOME": scratch, "HOME": scratch}
        command = [sys.executable, "-m", "tests.fuzz.child", name, findings, str(cpu_s), corpus, *flags]
        child = subprocess.run(command, cwd=scratch, env=os.environ | own, capture_output=True)
    log = child.stderr.decode(errors="replace")
    found = [f"{path.with_suffix('')}\n{path.read_text()}" for path in sorted(findings.glob("*.txt"))]
    if child.returncode or not (runs := re.search(r"number_of_executed_units: (\d+)", log)):
        return Outcome(0, 0, [*found, f"the fuzzer ended with status {child.returncode}:\n{log[-3000:]}"])
    return Outcome(int(runs[1]), max(map(int, re.findall(r" cov: (\d+)", log)), default=0), found)
