"""The draft model's caches. They are its own, so a sequence costs it nothing until it is drafted for."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field

from firstlight.config.engine_config import MOST_DRAFTING
from firstlight.config.memory_plan import MemoryPlan
from firstlight.plan import Job


@dataclass(eq=False)
class Lane:
    """What the draft model has read of one sequence."""

    slot: int  # of its state after `token_ids`. The next slot is for reading on into guesses
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    blocks: list[int] = field(default_factory=list)  # the same in every pool
    job_id: int | None = None
    cache_salt: str | None = None
    num_sure: int = 0  # so many of its tokens are known to be that job's


class Lanes:
    """A lane outlasts its job, so the next turn of a chat finds most of its tokens read."""

    def __init__(self, memory: MemoryPlan) -> None:
        self._lanes = [Lane(2 * index) for index in range(MOST_DRAFTING)]  # least recently used first
        self._block_size = memory.block_size
        self._free = list(reversed(range(-(-memory.max_model_len // memory.block_size))))
        self._is_recurrent = memory.states is not None

    def find(self, job: Job, token_ids: "array[int]", taken: list[Lane]) -> tuple[Lane, int]:
        """The best lane for a sequence, and how many of its tokens that has read. The last is always left to read."""
        others = [lane for lane in self._lanes if lane not in taken]
        if own := next((lane for lane in others if lane.job_id == job.id), None):
            return own, self._shared(own, token_ids, own.num_sure)
        idle = [lane for lane in others if lane.job_id is None] or others[:1]
        shared = [self._shared(lane, token_ids, 0) if lane.cache_salt == job.cache_salt else 0 for lane in idle]
        best = shared.index(max(shared))
        is_worth_cutting = 2 * shared[best] >= len(idle[best].token_ids)
        return (idle[best], shared[best]) if is_worth_cutting else (idle[0], shared[0])

    def take(self, lane: Lane, job: Job, num_read: int, num_tokens: int, taken: list[Lane]) -> bool:
        """Gives the lane to the job with blocks for so many tokens, unless the `taken` leave too few."""
        missing = -(-num_tokens // self._block_size) - len(lane.blocks)
        victims = [each for each in self._lanes if each is not lane and each not in taken]
        if missing > len(self._free) + sum(len(each.blocks) for each in victims):
            return False
        while missing > len(self._free):
            self._clear(victims.pop(0))
        while len(lane.blocks) * self._block_size >= num_tokens + self._block_size:
            self._free.append(lane.blocks.pop())
        lane.blocks += [self._free.pop() for _ in range(missing)]
        del lane.token_ids[num_read:]
        lane.job_id, lane.cache_salt, lane.num_sure = job.id, job.cache_salt, num_read
        self._lanes.remove(lane)
        self._lanes.append(lane)
        return True

    def release(self, job_id: int) -> None:
        for lane in self._lanes:
            if lane.job_id == job_id:
                lane.job_id = None

    def _clear(self, lane: Lane) -> None:
        self._free += lane.blocks
        lane.token_ids, lane.blocks, lane.job_id, lane.num_sure = array("i"), [], None, 0

    def _shared(self, lane: Lane, token_ids: "array[int]", known: int) -> int:
        ends = range(known + 1, min(len(lane.token_ids), len(token_ids) - 1) + 1)
        shared = known + bisect_left(ends, True, key=lambda end: lane.token_ids[known:end] != token_ids[known:end])
        shared = min(shared, len(token_ids) - 1)
        return 0 if self._is_recurrent and shared < len(lane.token_ids) else shared
