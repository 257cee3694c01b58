"""Which LoRA adapter is in which of the model's slots. A running sequence holds the slot of its own."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from firstlight.plan import Adapter, AdapterLoad, Job


@dataclass
class _Slot:
    index: int
    key: bytes | None = None
    num_holders: int = 0
    last_used: int = 0


class _Claim(NamedTuple):
    """A job has found every slot held. One is closed to later arrivals, or a busy adapter could keep it for ever.

    Those that had arrived by then may still use it, so a queue of mixed adapters runs in full batches.
    """

    job: Job
    slot: _Slot
    newest_id: int

    def keeps_out(self, job: Job) -> bool:
        return job.id > self.newest_id and job.priority >= self.job.priority and job.adapter_key != self.job.adapter_key


class AdapterSlots:
    """A job without an adapter needs nothing here, and is never held up."""

    def __init__(self, count: int) -> None:
        self._slots = [_Slot(index) for index in range(count)]
        self._by_key: dict[bytes | None, _Slot] = {}
        self._num_jobs: Counter[bytes] = Counter()  # running or waiting
        self._loads: dict[int, Adapter] = {}
        self._claim: _Claim | None = None
        self._newest_id = self._clock = 0

    @property
    def running(self) -> tuple[bytes, ...]:
        return tuple(key for key in self._num_jobs if self._num_holders(key))

    @property
    def waiting(self) -> tuple[bytes, ...]:
        return tuple(key for key, count in self._num_jobs.items() if count > self._num_holders(key))

    def add(self, job: Job) -> None:
        if job.adapter is not None:
            self._num_jobs[job.adapter.key] += 1
            self._newest_id = max(self._newest_id, job.id)

    def remove(self, job: Job) -> None:
        """After any `release`."""
        if job.adapter is not None:
            self._num_jobs -= Counter([job.adapter.key])
            self._end_claim(job)

    def has_room_for(self, job: Job) -> bool:
        return job.adapter is None or self._find(job) is not None

    def wait(self, job: Job) -> None:
        """For a job that has no room: sees to it that the first in line will get some."""
        claim = self._claim
        if claim is None or (job.priority, job.id) < (claim.job.priority, claim.job.id):
            emptiest = min(self._slots, key=lambda slot: (slot.num_holders, slot.last_used))
            self._claim = _Claim(job, emptiest, self._newest_id) if claim is None else claim._replace(job=job)

    def hold(self, job: Job) -> int | None:
        if job.adapter is None:
            return None
        slot = self._find(job)
        assert slot is not None
        if slot.key != job.adapter.key:
            self._by_key.pop(slot.key, None)
            slot.key, self._by_key[job.adapter.key], self._loads[slot.index] = job.adapter.key, slot, job.adapter
        slot.num_holders += 1
        self._end_claim(job)
        return slot.index

    def release(self, index: int | None) -> None:
        if index is not None:
            self._clock += 1
            self._slots[index].num_holders -= 1
            self._slots[index].last_used = self._clock

    def take_loads(self) -> tuple[AdapterLoad, ...]:
        """For the next step, to be made before it computes."""
        if not self._loads:
            return ()
        loads, self._loads = self._loads, {}
        return tuple(map(AdapterLoad, loads, loads.values()))

    def _find(self, job: Job) -> _Slot | None:
        """The slot that has its adapter or, if none has, the one that has been free for longest."""
        closed = self._claim.slot if self._claim and self._claim.keeps_out(job) else None
        if own := self._by_key.get(job.adapter_key):
            return None if own is closed else own
        free = (slot for slot in self._slots if not slot.num_holders and slot is not closed)
        return min(free, key=lambda slot: slot.last_used, default=None)

    def _num_holders(self, key: bytes) -> int:
        return self._by_key[key].num_holders if key in self._by_key else 0

    def _end_claim(self, job: Job) -> None:
        if self._claim and self._claim.job.id == job.id:
            self._claim = None
