"""Chooses a replica for each request, by load and cached prefix. Integers in, a replica out.

A replica's cost is the work that stands between the request and its answer, in prompt tokens: the part of the prompt
that it would have to compute, the prompts that it has yet to compute, and a charge for each sequence that it holds.
"""

import itertools
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from firstlight.plan import Job

CHUNK_TOKENS = 32
SEQUENCE_COST = 256  # so a cached prefix of 2,048 tokens is worth eight more neighbours
_MAX_CHUNKS = 2**16  # per replica, at about 130 bytes each


@dataclass
class _Replica:
    load: int = 0
    last_turn: int = -1
    chunks: OrderedDict[int, None] = field(default_factory=OrderedDict)  # what it probably has cached, oldest first

    def num_cached(self, chunks: Sequence[int]) -> int:
        return CHUNK_TOKENS * sum(1 for _ in itertools.takewhile(self.chunks.__contains__, chunks))


class Router:
    """It guesses at caches from what it has routed. A wrong guess costs time, and never changes an answer."""

    def __init__(self, num_replicas: int, cache_tokens: int) -> None:
        """`cache_tokens` is how much one replica keeps cached."""
        self._replicas = [_Replica() for _ in range(num_replicas)]
        self._max_chunks = min(cache_tokens // CHUNK_TOKENS, _MAX_CHUNKS) if num_replicas > 1 else 0
        self._homes: dict[int, int] = {}
        self._uncomputed: dict[int, int] = {}  # prompt tokens, of the jobs that have made no token yet
        self._turns = itertools.count()

    def replica_of(self, job_id: int) -> int | None:
        return self._homes.get(job_id)

    def route(self, jobs: Sequence[Job], among: Collection[int]) -> int:
        """Gives the jobs, which share a prompt, to one replica. Those that had another are taken from it."""
        for job in jobs:
            self.finished(job.id)
        first, chunks = jobs[0], self._chunks(jobs[0])
        readable = chunks if first.sampling.prompt_logprobs is None else []

        def cost(index: int) -> tuple[int, int]:
            replica = self._replicas[index]
            return replica.load - replica.num_cached(readable), replica.last_turn

        chosen = min(among, key=cost)
        replica = self._replicas[chosen]
        self._homes |= {job.id: chosen for job in jobs}
        self._uncomputed[first.id] = len(first.prompt) - replica.num_cached(readable)
        replica.load += self._uncomputed[first.id] + SEQUENCE_COST * len(jobs)
        replica.last_turn = next(self._turns)
        for chunk in reversed(chunks):  # as in the engine, a prefix outlasts what follows it
            replica.chunks[chunk] = None
            replica.chunks.move_to_end(chunk)
        while len(replica.chunks) > self._max_chunks:
            replica.chunks.popitem(last=False)
        return chosen

    def made_token(self, job_id: int) -> None:
        if num_tokens := self._uncomputed.pop(job_id, 0):
            self._replicas[self._homes[job_id]].load -= num_tokens

    def finished(self, job_id: int) -> int | None:
        """However it ended. Returns the replica that had it, if one did."""
        self.made_token(job_id)
        if (home := self._homes.pop(job_id, None)) is not None:
            self._replicas[home].load -= SEQUENCE_COST
        return home

    def lost_cache(self, replica: int) -> None:
        self._replicas[replica].chunks.clear()

    def _chunks(self, job: Job) -> list[int]:
        """A hash for each whole chunk of the prompt: of the salt, the adapter, and all up to its end."""
        size, hashes = 4 * CHUNK_TOKENS, []
        chain = hash((job.cache_salt is None, job.cache_salt or "", job.adapter_key or b""))
        keys: dict[int, bytes] = {}  # of the media that start in each chunk
        for medium in job.media:
            keys[medium.start // CHUNK_TOKENS] = keys.get(medium.start // CHUNK_TOKENS, b"") + medium.key
        for index in range(min(len(job.prompt) // CHUNK_TOKENS, self._max_chunks)):
            chain = hash((chain, job.packed_prompt[index * size : (index + 1) * size], keys.get(index, b"")))
            hashes.append(chain)
        return hashes
