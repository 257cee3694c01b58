"""The cores and memory that this process may really use, under cgroup v1 or v2."""

import os
import re
import resource
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from firstlight.exceptions import OptionError
from firstlight.log import quote

THREADS_VARIABLE = "FIRSTLIGHT_NUM_THREADS"
KERNELS_VARIABLE = "FIRSTLIGHT_KERNELS"

Core = tuple[int, ...]  # its logical CPUs


@dataclass(frozen=True)
class Memory:
    total_bytes: int
    free_bytes: int


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, UnicodeDecodeError):
        return []


def _numbers(*paths: Path) -> list[int]:
    """The non-negative numbers in these files. "max" and -1, which mean no limit, are left out."""
    return [int(word) for path in paths for word in _words(path) if word.isdigit()]


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of our cgroup and of those above it, since a limit on any of them binds."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        relative = Path(path.lstrip("/"))
        # In a container the path can be the host's, with only its end mounted: the top folder.
        yield from (mount / folder for folder in (relative, *relative.parents))


def find_memory(root: Path = Path("/")) -> Memory:
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for folder in _cgroups("memory", root):
        limits = _numbers(*(folder / f"memory.{name}" for name in ("max", "high", "limit_in_bytes")))
        if not limits:
            continue
        used = sum(_numbers(folder / "memory.current", folder / "memory.usage_in_bytes"))
        words = _words(folder / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        # Cached files count as used, but the kernel drops them before it kills anything.
        cached = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
        total = min(total, *limits)
        free = min(free, max(0, min(limits) - max(0, used - cached)))
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free = min(free, address_space // 2)  # under `ulimit -v`, libraries and stacks count too
    return Memory(total, free)


def allow_many_open_files() -> None:
    """Each stream takes a descriptor, and the usual limit is 1,024."""
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def give_back_freed_memory() -> None:
    """glibc keeps freed memory that has later allocations beyond it. Other C libraries lack the call."""
    import ctypes

    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def keep_heaps_short() -> None:
    """Left alone, glibc comes to keep up to 64 MiB at the end of each thread's heap, which no trim gives back."""
    import ctypes

    m_trim_threshold, m_mmap_threshold = -1, -3
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(m_trim_threshold, 128 * 2**10)
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**20)


def count_oom_kills(root: Path = Path("/")) -> int:
    """A number that grows when the kernel kills a process for want of memory, in our cgroup or on the machine."""
    files = [folder / name for folder in _cgroups("memory", root) for name in ("memory.events", "memory.oom_control")]
    for path in (*files, root / "proc/vmstat"):
        if "oom_kill" in (words := _words(path)):
            return int(words[words.index("oom_kill") + 1])
    return 0


def threads_asked_for() -> int | None:
    """For each rank."""
    if not (text := os.environ.get(THREADS_VARIABLE)):
        return None
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise OptionError(f"{THREADS_VARIABLE} must be an integer from 1 to 1024, not {quote(text)}")
    return int(text)


def count_threads(root: Path = Path("/")) -> int:
    """For a rank that has the machine to itself."""
    return threads_asked_for() or count_cores(root)


def count_cores(root: Path = Path("/")) -> int:
    """The physical cores that we may run on, and no more than the CPU quota."""
    count = sum(map(len, find_cores(root)))
    for folder in _cgroups("cpu", root):
        quota = _numbers(*(folder / f"cpu.{name}" for name in ("max", "cfs_quota_us", "cfs_period_us")))
        if len(quota) == 2:
            count = min(count, quota[0] // quota[1])
    return max(1, count)


def find_cores(root: Path = Path("/")) -> list[list[Core]]:
    """The physical cores that we may run on, for each NUMA node that has any."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    lists = root.glob("sys/devices/system/node/node[0-9]*/cpulist")
    node_of = {cpu: int(path.parent.name.removeprefix("node")) for path in lists for cpu in _cpu_list(path)}
    nodes: dict[int, dict[Core, list[int]]] = {}
    for cpu in sorted(cpus):
        siblings = _cpu_list(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or (cpu,)
        nodes.setdefault(node_of.get(cpu, 0), {}).setdefault(siblings, []).append(cpu)
    return [[tuple(core) for core in nodes[node].values()] for node in sorted(nodes)]


def _cpu_list(path: Path) -> tuple[int, ...]:
    """From a text such as "0-3,8"."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", " ".join(_words(path)))
    return tuple(cpu for first, last in runs for cpu in range(int(first), int(last or first) + 1))


def pin_to(cpus: Collection[int]) -> None:
    """Every thread of this process, and so all that they start. Linux then gives it memory from these CPUs' node."""
    if cpus and hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):  # it has just ended
                os.sched_setaffinity(thread.id, cpus)
