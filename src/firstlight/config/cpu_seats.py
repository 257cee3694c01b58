"""Shares this machine's cores and memory out between ranks."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from firstlight.config.host import Core, Memory, count_cores, find_cores, find_memory, threads_asked_for
from firstlight.config.parallel import Seat
from firstlight.log import logger

T = TypeVar("T")


def cpu_seats(count: int, root: Path = Path("/")) -> list[Seat]:
    """Each has physical cores of its own, and neighbours in the list share a NUMA node. A lone rank is not pinned."""
    machine, usable, asked = find_memory(root), count_cores(root), threads_asked_for()
    memory = Memory(machine.total_bytes // count, machine.free_bytes // count)
    if count == 1:
        return [Seat(memory, asked or usable)]
    if usable < count:
        logger.warning("%d ranks take turns on %d cores, which is slower than %d would be", count, usable, usable)
    nodes = find_cores(root)
    if sum(map(len, nodes)) < count:
        return [Seat(memory, asked or 1)] * count
    seats = []
    for cores in _share_out(nodes, count):
        cpus = tuple(sorted(itertools.chain(*cores)))
        quota = len(cores) if usable == sum(map(len, nodes)) else max(1, usable // count)
        threads = asked or min(len(cores), quota)
        seats.append(Seat(memory, threads, cpus if threads <= len(cpus) else ()))
    return seats


def _share_out(nodes: list[list[Core]], count: int) -> list[Sequence[Core]]:
    """A rank has part of one node, or whole nodes."""
    if count < len(nodes):
        return [list(itertools.chain(*several)) for several in _cut(nodes, count)]
    num_ranks = [0] * len(nodes)
    for _ in range(count):  # to the node where it gets the most cores
        num_ranks[max(range(len(nodes)), key=lambda node: len(nodes[node]) / (num_ranks[node] + 1))] += 1
    return [cores for node, ranks in zip(nodes, num_ranks, strict=True) for cores in _cut(node, ranks)]


def _cut(items: Sequence[T], count: int) -> list[Sequence[T]]:
    return [items[len(items) * index // count : len(items) * (index + 1) // count] for index in range(count)]
