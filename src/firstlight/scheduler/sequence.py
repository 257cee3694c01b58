"""A job's progress through the engine."""

import hashlib
from array import array
from bisect import bisect_left
from enum import Enum, auto
from typing import NamedTuple

from firstlight.plan import FinishReason, Job
from firstlight.scheduler.media import Media


class Reason(Enum):
    """Why a recurrent state is saved."""

    FORK = auto()  # different prompts may go on from here
    TURN = auto()  # the next turn may, or the same prompt again
    END = auto()  # its sequence left it behind


class Origin(NamedTuple):
    """All but its tokens on which a sequence's cache depends."""

    root_hash: bytes  # of the salt and the adapter
    marks: tuple[tuple[int, bytes], ...]  # each medium's start and key


class Sequence:
    def __init__(self, job: Job, block_size: int, num_pools: int) -> None:
        self.job = job
        self.token_ids = array("i", job.packed_prompt) + array("i", job.output)
        self.origin = Origin(_root_hash(job), tuple((medium.start, medium.key) for medium in job.media))
        self.media = Media(job)
        self.is_running = False
        self.is_spoiled = False  # by an encoding that failed
        self.num_scheduled = 0  # tokens that are in the cache, or in a plan
        self.num_committed = 0  # tokens that are in the cache, by the time that the next plan runs
        self.num_cached: int | None = None  # prompt tokens found in the cache when first admitted
        self.block_tables: list[list[int]] = [[] for _ in range(num_pools)]
        self.state_slot: int | None = None
        self.adapter_slot: int | None = None
        self.stops: dict[int, Reason] = {}  # positions ahead at which a step must end, to save the state
        self.leader: tuple[Sequence, int] | None = None  # waits until that one has committed so many tokens
        self._block_size = block_size
        self._hashes: list[bytes] = []
        # Position p scores prompt token p + 1. The scores went out with the first token, if it has.
        wants_scores = job.sampling.prompt_logprobs is not None and not job.output
        self.unscored = range(len(job.prompt) - 1 if wants_scores else 0)

    @property
    def rank(self) -> tuple[int, int]:
        """Lower runs first. Ids grow in order of arrival."""
        return self.job.priority, self.job.id

    @property
    def is_following(self) -> bool:
        return self.leader is not None and self.leader[0].is_running and self.leader[0].num_committed < self.leader[1]

    @property
    def awaits_token(self) -> bool:
        """Its next token is being drawn, by a plan that is committed and has not been heard from."""
        return self.num_committed == len(self.token_ids)

    @property
    def num_tokens(self) -> int:
        """With the one that it awaits."""
        return max(len(self.token_ids), self.num_committed + 1)

    @property
    def num_pending(self) -> int:
        return self.num_tokens - self.num_scheduled

    @property
    def num_ready(self) -> int:
        """How many more tokens this step may take."""
        end = min(self.stops) if self.stops else self.num_tokens
        return max(0, min(end, self.media.barrier) - self.num_scheduled)

    @property
    def awaits_last_token(self) -> bool:
        return self.awaits_token and self.num_tokens - len(self.job.prompt) >= self.job.sampling.max_tokens

    @property
    def num_left(self) -> int:
        """How many more tokens it may draw."""
        return len(self.job.prompt) + self.job.sampling.max_tokens - len(self.token_ids)

    @property
    def is_decoding(self) -> bool:
        """It is past its prompt, and all of it is in a plan."""
        return self.num_scheduled == len(self.token_ids) > len(self.job.prompt)

    @property
    def num_reusable(self) -> int:
        """How many tokens may come from the cache: those before the first whose logits are needed."""
        return self.unscored.start if self.unscored else len(self.token_ids) - 1

    def block_hashes(self) -> list[bytes]:
        """One per full block. Each covers the salt, the adapter, and every token and medium up to its end."""
        size, hashes = self._block_size, self._hashes
        for start in range(len(hashes) * size, len(self.token_ids) - size + 1, size):
            parent = self._with_media(hashes[-1] if hashes else self.origin.root_hash, start, start + size)
            tokens = self.token_ids[start : start + size].tobytes()
            hashes.append(hashlib.sha256(b"block:" + parent + tokens).digest())
        return hashes

    def prefix_hash(self, position: int) -> bytes:
        """Covers the salt, the adapter and all before `position`. At the end of a block, it is that block's hash."""
        index, rest = divmod(position, self._block_size)
        parent = self.block_hashes()[index - 1] if index else self.origin.root_hash
        if rest == 0:
            return parent
        parent = self._with_media(parent, position - rest, position)
        return hashlib.sha256(b"part:" + parent + self.token_ids[position - rest : position].tobytes()).digest()

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        if token_id in self.job.sampling.stop_token_ids:
            return "stop"
        return "length" if self.num_left <= 0 else None

    def _with_media(self, parent: bytes, start: int, end: int) -> bytes:
        """Adds to a hash the media that start between these positions."""
        marks = self.origin.marks
        for position, key in marks[bisect_left(marks, (start,)) : bisect_left(marks, (end,))] if marks else ():
            parent = hashlib.sha256(b"medium:" + parent + position.to_bytes(8) + key).digest()
        return parent


def _root_hash(job: Job) -> bytes:
    salted = hashlib.sha256(b"unsalted" if job.cache_salt is None else b"salt:" + job.cache_salt.encode()).digest()
    return salted if job.adapter is None else hashlib.sha256(b"adapter:" + salted + job.adapter.key).digest()
