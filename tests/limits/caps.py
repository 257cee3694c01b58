"""Caps on a process's memory and CPU time, and what it has used of them. The wall clock is the machine's, not ours."""

import math
import re
import resource
from contextlib import contextmanager
from pathlib import Path

import psutil

MAX_DATA_BYTES = 3 * 2**30
CPU_S = {"at": 30, "past": 10}


@contextmanager
def capped(name, side, *processes):
    """A process that passes its time is killed, and one that passes its memory is refused more."""
    before = [_cpu_s(process) for process in processes]
    for process, used_s in zip(processes, before, strict=True):
        process.rlimit(resource.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))
        process.rlimit(resource.RLIMIT_CORE, (0, 0))
        process.rlimit(resource.RLIMIT_CPU, (math.ceil(used_s) + CPU_S[side], resource.RLIM_INFINITY))
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # its peak starts afresh
    yield
    costs = (
        f"{_cpu_s(process) - used_s:.1f} s, {_peak_bytes(process) >> 20} MiB"
        for process, used_s in zip(processes, before, strict=True)
    )
    print(f"\ncost {side} the limit of {name}: {' + '.join(costs)}")


def _cpu_s(process: psutil.Process):
    return sum(process.cpu_times()[:2])


def _peak_bytes(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10
