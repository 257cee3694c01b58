"""Gives sequences their blocks in every pool, from the prefix cache where it can."""

from collections.abc import Iterable, Iterator
from operator import eq

from firstlight.config.memory_plan import MemoryPlan, peak_blocks
from firstlight.plan import Copy
from firstlight.scheduler.block_pool import BlockPool
from firstlight.scheduler.sequence import Sequence

RELEASED = -1


class CacheManager:
    def __init__(self, memory: MemoryPlan, max_step_tokens: int, *, prefix_caching: bool) -> None:
        self.pools = [BlockPool(spec) for spec in memory.pools]
        self.block_size = memory.block_size
        self._max_step_tokens = max_step_tokens
        self._prefix_caching = prefix_caching
        self._copies: list[Copy] = []

    @property
    def usage(self) -> float:
        return max((len(pool.holders) / pool.num_blocks for pool in self.pools), default=0.0)

    def take_copies(self) -> list[Copy]:
        """For the next step. They are made in order before it computes, so neither end of one needs a holder."""
        copies, self._copies = self._copies, []
        return copies

    def find_cached(self, sequence: Sequence) -> int:
        """The furthest position from which every pool has what the sequence needs to go on."""
        if not self.pools:
            return 0
        hashes = self._hashes(sequence)
        count = min(len(hashes), self._blocks_for(sequence.num_reusable))
        while True:
            position = min(count * self.block_size, sequence.num_reusable)
            first_gap = min(
                next(
                    (i for i in range(self._first_needed(pool, position), count) if hashes[i] not in pool.by_hash),
                    count,
                )
                for pool in self.pools
            )
            if first_gap == count:
                return position
            count = first_gap  # any position in between needs the missing block too

    def choose_leader(
        self, sequence: Sequence, cached: int, running: Iterable[Sequence]
    ) -> tuple[Sequence, int] | None:
        """A sequence that is about to cache the first block that this one lacks, and how many tokens they share."""
        index, hashes = cached // self.block_size, self._hashes(sequence)
        if cached == sequence.num_reusable or index >= len(hashes):
            return None
        for other in running:
            theirs = self._hashes(other) if other.num_committed // self.block_size <= index else []
            if hashes[index] in theirs[index : index + 1]:
                return other, self.block_size * sum(map(eq, hashes, theirs))
        return None

    def has_room_for(self, sequence: Sequence, cached: int) -> bool:
        """Whether all its present tokens fit. A prompt that is started without that would be preempted."""
        for pool in self.pools:
            shared = sum(block in pool.holders for block in self._cached_blocks(pool, sequence, cached))
            need = peak_blocks(len(sequence.token_ids), pool.window, self.block_size, self._max_step_tokens)
            if need - shared > pool.num_free:
                return False
        return True

    def attach(self, sequence: Sequence, cached: int, running: list[Sequence], waiting: list[Sequence]) -> None:
        """Starts a sequence at `cached`. If that is inside a block, it gets a copy of the block."""
        index = cached // self.block_size
        for number, (pool, table) in enumerate(self._tables(sequence)):
            blocks = self._cached_blocks(pool, sequence, cached)
            for block in blocks:
                pool.hold(block)
            table += [RELEASED] * (index - len(blocks)) + blocks
            if cached % self.block_size:
                source = pool.by_hash[self._hash_to_copy(sequence, cached)]
                table.append(pool.allocate())
                self._copies.append(Copy(number, source, table[-1]))
        sequence.num_scheduled = sequence.num_committed = cached

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Makes room for this many tokens in all, or changes nothing and returns False."""
        missing = self._blocks_for(num_tokens) - len(sequence.block_tables[0]) if self.pools else 0
        if missing <= 0:
            return True
        if any(pool.num_free < missing for pool in self.pools):
            return False
        for pool, table in self._tables(sequence):
            table += [pool.allocate() for _ in range(missing)]
        return True

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        """Indexes the blocks that are now full, and lets go of those that have left a window."""
        before, sequence.num_committed = sequence.num_committed, num_tokens
        filled = range(before // self.block_size, num_tokens // self.block_size)
        for pool, table in self._tables(sequence):
            for index in filled if self._prefix_caching else ():
                pool.remember(table[index], sequence.block_hashes()[index])
            for index in range(self._first_needed(pool, before), self._first_needed(pool, num_tokens)):
                pool.release(table[index])
                table[index] = RELEASED

    def release(self, sequence: Sequence, *, will_resume: bool = False) -> None:
        for pool, table in self._tables(sequence):
            for block in reversed(table):  # a prefix is worth more than what follows it, so it stays longer
                if block != RELEASED:
                    pool.release(block)
            table.clear()
        sequence.num_scheduled = sequence.num_committed = 0

    def forget(self, sequence: Sequence) -> None:
        """Takes the sequence's blocks out of the index, when what they hold is in doubt."""
        for pool in self.pools:
            for block_hash in self._hashes(sequence):
                pool.forget(block_hash)

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        return sequence.block_hashes() if self._prefix_caching else []

    def _hash_to_copy(self, sequence: Sequence, cached: int) -> bytes:
        return sequence.block_hashes()[cached // self.block_size]

    def _tables(self, sequence: Sequence) -> Iterator[tuple[BlockPool, list[int]]]:
        return zip(self.pools, sequence.block_tables, strict=True)

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _first_needed(self, pool: BlockPool, position: int) -> int:
        """The index of the first block that the token at `position` reads."""
        return 0 if pool.window is None else max(0, position - pool.window + 1) // self.block_size

    def _cached_blocks(self, pool: BlockPool, sequence: Sequence, cached: int) -> list[int]:
        hashes = self._hashes(sequence)[self._first_needed(pool, cached) : cached // self.block_size]
        return [pool.by_hash[block_hash] for block_hash in hashes]
