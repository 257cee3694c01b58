"""The fuzzer's process. It goes on after a failure, and keeps the shortest input for each place that fails."""

import gc
import logging
import math
import resource
import signal
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path
from random import Random
from types import FunctionType

import atheris

from tests.fuzz import properties

MAX_DATA_BYTES = 2**30
MAX_CPU_S = 5  # for one input, which takes some milliseconds. By the CPU's clock, so that a busy machine fails nothing


class TooSlow(BaseException):
    """No `except Exception` of the code under test hides it."""


def _interrupt(*_):
    raise TooSlow


def main(name, findings, cpu_s, corpus, *flags):
    target, shortest = import_module(f"tests.fuzz.targets.{name}"), {}
    deadline = math.inf

    def try_input(data):
        if time.process_time() > deadline:
            signal.raise_signal(signal.SIGUSR1)  # on which libFuzzer prints its figures and ends
        try:
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
            try:
                target.check(data)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except (Exception, TooSlow) as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [each for each in frames if "/firstlight/" in each.filename and "/tests/" not in each.filename]
            frame = (ours or frames)[-1]
            place = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if len(data) < shortest.get(place, sys.maxsize):
                shortest[place] = len(data)
                Path(findings, place).write_bytes(data)
                story = "".join(traceback.format_exception(error, limit=-6, chain=False))
                Path(findings, f"{place}.txt").write_text(story[-3000:], errors="backslashreplace")

    def mutate(data, max_size, seed):
        changed = target.mutate(data, Random(seed))
        return changed if len(changed) <= max_size else data

    logging.disable()
    signal.signal(signal.SIGPROF, _interrupt)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))
    properties.may_refuse = False
    for seed in Path(corpus).glob("seed-*"):  # which also imports what is imported late
        try_input(seed.read_bytes())
    properties.may_refuse = True
    for each in gc.get_objects():
        if type(each) is FunctionType and str(each.__module__).startswith(target.COVERS):
            atheris.instrument_func(each)
    deadline = time.process_time() + float(cpu_s)
    atheris.Setup(
        [name, corpus, *flags], try_input, **({"custom_mutator": mutate} if hasattr(target, "mutate") else {})
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
