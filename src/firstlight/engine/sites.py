"""Where a run's ranks live: on this machine, or on a Ray cluster."""

from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Protocol

from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Seat, Split
from firstlight.config.source import Source
from firstlight.engine.launcher import Launcher, LocalLauncher
from firstlight.exceptions import InstallationError
from firstlight.extras import how_to_install

_MAX_EARLY_RANKS = 16  # more could fill the memory with torch before the plan has refused them


class Site(Protocol):
    def launcher(self, replica: int) -> Launcher: ...

    def claim_seats(self, sources: Sequence[Source]) -> list[Seat]:
        """For every rank, replica after replica. The ranks will read the files of `sources`."""

    def clock_lag_s(self, replica: int) -> float:
        """What to add to the replica's `time.monotonic` to get ours."""

    def close(self) -> None: ...


class ThisMachine:
    def __init__(self, options: EngineOptions) -> None:
        self._options = options

    def launcher(self, replica: int) -> Launcher:
        launcher = LocalLauncher(self._options.split.num_ranks)
        launcher.head_start = launcher.num_ranks * self._options.data_parallel_size <= _MAX_EARLY_RANKS
        return launcher

    def claim_seats(self, sources: Sequence[Source]) -> list[Seat]:
        from firstlight.engine.seats import find_seats  # only now, while the ranks import torch

        return find_seats(self._options)

    def clock_lag_s(self, replica: int) -> float:
        return 0

    def close(self) -> None:
        pass


def open_site(options: EngineOptions) -> Site:
    """Returns at once."""
    if options.distributed_executor_backend != "ray":
        return ThisMachine(options)
    if find_spec("ray") is None:
        raise InstallationError("`--distributed-executor-backend ray` needs Ray", hint=how_to_install("ray"))
    from firstlight.engine.ray.cluster import Cluster

    return Cluster(options)


def describe_seats(seats: Sequence[Seat], split: Split) -> str:
    """Such as "4 x NVIDIA H100 of 2 nodes, as 2 stages of 2 shards"."""
    cards = Counter(seat.gpu.name for seat in seats if seat.gpu)
    threads = sum(seat.num_threads for seat in seats)
    text = " and ".join(f"{count} x {name}" for name, count in cards.items()) or _count(threads, "thread")
    if nodes := {seat.node for seat in seats if seat.node}:
        text += f" of {_count(len(nodes), 'node')}"
    sizes = {"replica": len(seats) // split.num_ranks, "stage": split.stages, "shard": split.shards}
    layout = " of ".join(_count(size, noun) for noun, size in sizes.items() if size > 1)
    return f"{text}, as {layout}" if layout else text


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
