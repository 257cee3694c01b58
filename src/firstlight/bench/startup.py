"""firstlight bench startup: from the launch of Python to a model that has generated a token.

Each start is this module, run in a process of its own, so that imports are paid for every time.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from firstlight.bench.options import StartupOptions
from firstlight.bench.output import Figures, ResultFile, Row, print_table, usual_percentiles
from firstlight.config.catalogue import for_llm
from firstlight.config.resolve import Model
from firstlight.config.source import Source
from firstlight.exceptions import FirstlightError, OptionError
from firstlight.llm import LLM
from firstlight.log import logger


class _Start(msgspec.Struct):
    ready_at: float  # by time.monotonic, which all processes share
    phases: dict[str, float]


class _Engine(LLM):
    def phases(self) -> dict[str, float]:
        return {str(phase): seconds for phase, seconds in self._frontend.engine.startup.seconds.items()}


def run(options: StartupOptions, engine_options: Mapping[str, Any]) -> None:
    if not options.num_iters_cold + options.num_iters_warm:
        raise OptionError("`--num-iters-cold` and `--num-iters-warm` are both 0, so there is nothing to measure")
    file, source = ResultFile(options.output_json), Model(for_llm(engine_options)).source
    starts: dict[str, list[tuple[float, dict[str, float]]]] = {"cold": [], "warmup": [], "warm": []}
    for kind, done in starts.items():
        for _ in range(getattr(options, f"num_iters_{kind}")):
            if kind == "cold":
                _drop_from_file_cache(source)
            done.append(_start(engine_options))
    figures: Figures = {"model_id": engine_options["model"]}
    rows: list[Row] = []
    for kind in (each for each in ("cold", "warm") if starts[each]):
        seconds, phases = zip(*starts[kind], strict=True)
        mean, names = statistics.fmean(seconds), dict.fromkeys(name for each in phases for name in each)
        by_phase = {name: statistics.fmean(each.get(name, 0) for each in phases) for name in names}
        figures |= {
            f"avg_{kind}_startup_time": mean,
            f"{kind}_startup_times": seconds,
            f"{kind}_startup_percentiles": usual_percentiles(seconds),
            f"avg_{kind}_phase_times": by_phase,
        }
        rows += [f"{kind.capitalize()} Startup", ("Avg startup time (s)", mean)]
        rows += [("Fastest (s)", min(seconds)), ("Slowest (s)", max(seconds))]
        rows += [(f"Avg {name} (s)", each) for name, each in by_phase.items()]
    print_table("Startup Benchmark Result", rows)
    file.save(figures)


def _drop_from_file_cache(source: Source) -> None:
    """Pages that a running process has mapped stay."""
    paths = [source.folder / name for name in source.gguf.headers] if source.gguf else source.folder.iterdir()
    for path in filter(Path.is_file, paths if hasattr(os, "posix_fadvise") else ()):
        with suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _start(engine_options: Mapping[str, Any]) -> tuple[float, dict[str, float]]:
    launched_at, command = time.monotonic(), [sys.executable, "-P", "-m", __spec__.name]
    child = subprocess.run(command, input=msgspec.json.encode(engine_options), stdout=subprocess.PIPE)
    if child.returncode:
        error = FirstlightError("the model did not start")
        error.exit_status = max(1, child.returncode)
        raise error
    start = msgspec.json.decode(child.stdout.splitlines()[-1], type=_Start)
    return start.ready_at - launched_at, start.phases


if __name__ == "__main__":
    try:
        with _Engine(**msgspec.json.decode(sys.stdin.buffer.read())) as engine:
            print(f"\n{msgspec.json.encode(_Start(time.monotonic(), engine.phases())).decode()}")
    except FirstlightError as failure:
        logger.critical("%s", failure)
        sys.exit(failure.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
