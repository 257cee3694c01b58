"""Seats on machines composed of /sys files."""

import os

import pytest

from firstlight.config.cpu_seats import cpu_seats
from firstlight.config.host import THREADS_VARIABLE, Memory
from firstlight.config.options import EngineOptions
from firstlight.engine.seats import find_seats
from firstlight.exceptions import OptionError

MIB = 2**20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Core n is CPUs n and n + 100. The nodes' cores are numbered one node after another."""
    monkeypatch.delenv(THREADS_VARIABLE, raising=False)

    def compose(*cores_by_node, allowed=None, quota=None):
        files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 120 * MIB}
        files["sys/fs/cgroup/cpu.max"] = f"{quota * 1000 if quota else 'max'} 1000"
        first = 0
        for node, count in enumerate(cores_by_node):
            last = first + count - 1
            cpus = f"{first}-{last},{first + 100}-{last + 100}" if count else ""
            files[f"sys/devices/system/node/node{node}/cpulist"] = cpus
            first += count
        everything = {cpu for core in range(first) for cpu in (core, core + 100)}
        for cpu in everything:
            files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 100},{cpu % 100 + 100}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: allowed or everything)
        return tmp_path

    return compose


@pytest.mark.parametrize(
    ("nodes", "cores"),
    [
        ([6], [[0, 1], [2, 3], [4, 5]]),
        ([5], [[0, 1], [2, 3, 4]]),
        ([4, 4], [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ([4, 4], [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ([4, 4], [[0, 1], [2, 3], [4, 5, 6, 7]]),
        ([2, 6], [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ([2, 0, 2], [[0, 1], [2, 3]]),
        ([1, 1, 1, 1], [[0, 1], [2, 3]]),
        ([1] * 11, [[core] for core in range(11)]),
    ],
)
def test_ranks_get_whole_cores_of_their_own_by_node(machine, caplog, nodes, cores):
    seats = cpu_seats(len(cores), machine(*nodes))
    assert [seat.cpus for seat in seats] == [(*own, *(core + 100 for core in own)) for own in cores]
    assert [seat.num_threads for seat in seats] == [len(own) for own in cores]
    assert {seat.memory for seat in seats} == {Memory(120 * MIB // len(cores), 120 * MIB // len(cores))}
    assert not caplog.text


def test_a_lone_rank_has_the_whole_machine_and_is_not_pinned(machine):
    (seat,) = cpu_seats(1, machine(4, 4))
    assert (seat.num_threads, seat.cpus, seat.memory.total_bytes) == (8, (), 120 * MIB)


def test_more_ranks_than_any_machine_runs_are_refused_before_they_are_counted_out():
    with pytest.raises(OptionError, match="the parallel sizes make 2048 ranks") as refusal:
        find_seats(EngineOptions(model="m", device="cpu", pipeline_parallel_size=2, data_parallel_size=1024))
    assert refusal.value.kind == "bad-parallel-size"


def test_only_allowed_cpus_are_used(machine):
    assert [seat.cpus for seat in cpu_seats(2, machine(4, 4, allowed={1, 2, 102}))] == [(1,), (2, 102)]


def test_ranks_divide_the_quota(machine):
    assert [(seat.num_threads, len(seat.cpus)) for seat in cpu_seats(2, machine(8, 8, quota=5))] == [(2, 16)] * 2


@pytest.mark.parametrize(("cores", "quota"), [(2, None), (8, 2)])
def test_with_too_few_cores_no_rank_has_threads_that_would_spin(machine, caplog, cores, quota):
    assert [seat.num_threads for seat in cpu_seats(3, machine(cores, quota=quota))] == [1] * 3
    assert caplog.text.count("3 ranks take turns on 2 cores") == 1


@pytest.mark.parametrize(("asked", "num_cpus"), [(4, 4), (5, 0)])
def test_threads_that_are_asked_for_are_each_ranks_and_never_pinned_to_fewer_cpus(
    machine, monkeypatch, asked, num_cpus
):
    root = machine(4)
    monkeypatch.setenv(THREADS_VARIABLE, str(asked))
    assert [(seat.num_threads, len(seat.cpus)) for seat in cpu_seats(2, root)] == [(asked, num_cpus)] * 2
