"""A scheduler with a pretend worker, whose blocks and state slots record what was written to them."""

import random
from collections import Counter

from msgspec import structs

from firstlight.config.memory_plan import MemoryPlan, PoolSpec, StatePoolSpec
from firstlight.config.spec import KvSpec
from firstlight.plan import PLACEHOLDER, Update
from firstlight.scheduler.cache_manager import RELEASED, CacheManager
from firstlight.scheduler.encoding_cache import EncodingCache
from firstlight.scheduler.hybrid_cache import HybridCacheManager
from firstlight.scheduler.pacing import CPU_PACE, Pacer
from firstlight.scheduler.scheduler import Scheduler
from tests.scheduler.pretend_encoder import PretendEncoder
from tests.support.engine import job

STOP = 2


class Simulation:
    """With `saved`, a budget in states, the model is a hybrid. With `overlap`, a plan's tokens come a step late.

    With `ahead`, bursts go on for a random count of passes, and may end in a draft that misses.
    """

    def __init__(
        self,
        *,
        block_size=16,
        blocks=(1000,),
        windows=(None,),
        idle=1000,
        seqs=16,
        step=64,
        caching=True,
        saved=None,
        overlap=False,
        ahead=0,
        pace=CPU_PACE,
        encoding_bytes=1000,
        idle_encoding_bytes=1000,
        adapter_slots=0,
    ):
        pools = tuple(PoolSpec(KvSpec(1, 16, window), (0,), n, idle) for window, n in zip(windows, blocks, strict=True))
        states = None if saved is None else StatePoolSpec((1,), 1, seqs + saved, saved)
        memory = MemoryPlan(10**6, block_size, pools, 0, 0, seqs, states)
        self.cache = (HybridCacheManager if states else CacheManager)(memory, step, prefix_caching=caching)
        self.is_hybrid, self.states = states is not None, {}  # slot -> the same fingerprint, folded token by token
        self.pacer = Pacer(1e9, pace)
        self.encodings = EncodingCache(encoding_bytes, idle_encoding_bytes)
        self.encoder = PretendEncoder(encoding_bytes)
        limits = {"max_num_seqs": seqs, "num_adapter_slots": adapter_slots, "max_step_tokens": step, "max_ahead": ahead}
        self.scheduler = Scheduler(self.cache, self.encodings, self.pacer, **limits)
        self._rng = random.Random(0)
        self.block_size, self.seqs, self.step_tokens, self.tokens_per_s = block_size, seqs, step, 1e9
        self.slots = [{} for _ in pools]  # block -> {offset: fingerprint of the salt and all tokens up to there}
        self.jobs, self.fingerprints, self.outputs, self.scored = {}, {}, {}, Counter()
        self.finished, self.computed, self.poisoned = [], 0, set()
        self.num_steps = self.num_state_copies = self.most_running = 0
        self.overlap, self.in_flight, self.lengths, self.events = overlap, [], {}, Counter()
        self._sequences, self.adapters = [], [None] * adapter_slots

    def add(self, prompt, stops_after=None, **settings):
        each = job(prompt, len(self.jobs), stop_token_ids=frozenset({STOP}), **settings)
        self.lengths[each.id] = min(each.sampling.max_tokens, stops_after or 10**9)
        self.jobs[each.id], self.outputs[each.id], self.fingerprints[each.id] = each, [], []
        for token in prompt:
            self._extend(each.id, token)
        self.scheduler.add(each)
        self._sequences += [sequence for sequence in self.scheduler.waiting if sequence.job is each]
        return each.id

    def abort(self, job_id):
        self.events["aborted in flight"] += any(update.job_id == job_id for update in self.in_flight)
        self.in_flight = [update for update in self.in_flight if update.job_id != job_id]
        self.scheduler.remove(job_id)
        self.audit()

    def step(self):
        preemptions = self.scheduler.num_preemptions
        plan = self.scheduler.schedule()
        waiting = {sequence.job.id for sequence in self.scheduler.waiting}
        self.events["preempted in flight"] += any(update.job_id in waiting for update in self.in_flight)
        running = len(self.scheduler.running) + self.scheduler.num_preemptions - preemptions
        self.most_running = max(self.most_running, min(running, self.seqs))
        size = sum(len(advance.token_ids) for advance in plan.advances)
        assert size <= self.step_tokens
        assert not plan.is_empty or self.in_flight
        assert len(self.scheduler.running) <= self.seqs
        self.audit()
        for copy in plan.copies:
            if copy.pool is None:
                self.states[copy.target] = self.states[copy.source]
                self.num_state_copies += 1
            else:
                self.slots[copy.pool][copy.target] = dict(self.slots[copy.pool][copy.source])
        self.pacer.observe_encoder(self.encoder.work(plan))
        for load in plan.adapter_loads:
            self.adapters[load.slot] = load.adapter
            self.events["adapter loads"] += 1
        for advance in plan.advances:
            slot = advance.adapter_slot
            assert (None if slot is None else self.adapters[slot]) == self.jobs[advance.job_id].adapter
            self.encoder.check(advance, self.jobs[advance.job_id])
        advances = [filled for advance in plan.advances if (filled := self._fill_in(advance))]
        if plan.is_burst:
            updates = [update for advance in advances for update in self._burst(advance)]
        else:
            for advance in advances:
                self._write(advance)
                self._fold(advance)
            updates = [update for advance in advances for update in self._read(advance)]
        if self.overlap:
            updates, self.in_flight = self.in_flight, updates
        if size:
            self.pacer.observe(plan, size / self.tokens_per_s)
        self.scheduler.commit(plan, updates)
        self.audit()
        self.computed += size
        self.num_steps += size > 0
        self.finished += [update.job_id for update in updates if update.finish_reason]
        return plan

    def drain(self):
        while self.scheduler.has_work:
            self.step()

    def serve(self, prompt, **settings):
        """Runs one job to its end. Returns how many of its prompt's tokens were computed, and its output."""
        before, job_id = self.computed, self.add(prompt, **settings)
        self.drain()
        return self.computed - before - len(self.outputs[job_id]) + 1, self.outputs[job_id]

    def audit(self):
        """Each block is in exactly one state, and has exactly the holders that the tables give it."""
        assert not any(table for sequence in self.scheduler.waiting for table in sequence.block_tables)
        for number, pool in enumerate(self.cache.pools):
            tables = [sequence.block_tables[number] for sequence in self.scheduler.running]
            assert dict(pool.holders) == Counter(block for table in tables for block in table if block != RELEASED)
            assert sorted([*pool.holders, *pool.idle, *pool.empty]) == list(range(pool.num_touched))
            assert pool.num_touched <= pool.num_blocks
            assert set(pool.idle) <= set(pool.by_hash.values()) <= {*pool.idle, *pool.holders}
        assert not any(sequence.media.held for sequence in self.scheduler.waiting)
        holders = Counter(entry for sequence in self.scheduler.running for _, entry in sequence.media.held)
        assert all(entry.num_holders == count for entry, count in holders.items())
        assert self.encodings.held_bytes == sum(entry.nbytes for entry in holders)
        if self.is_hybrid:
            self._audit_states()

    def _audit_states(self):
        """Each slot has exactly one owner, and no more are touched than the running and the budget call for."""
        pool, running = self.cache.states, self.scheduler.running
        assert all(sequence.state_slot is None and not sequence.stops for sequence in self.scheduler.waiting)
        owned = [sequence.state_slot for sequence in running] + [saved.slot for saved in pool.by_hash.values()]
        assert sorted(owned + pool.empty) == list(range(pool.num_touched))
        assert pool.num_touched <= self.most_running + pool.max_saved <= pool.num_slots
        assert all(stop >= sequence.num_scheduled for sequence in running for stop in sequence.stops)
        full = {block_hash for each in self._sequences for block_hash in each.block_hashes()}
        for blocks in self.cache.pools:  # no block is kept for a state that has gone
            assert blocks.by_hash.keys() <= full | pool.by_hash.keys()

    def _burst(self, advance):
        job_id, update, states = advance.job_id, Update(advance.job_id, []), []
        assert len(self.outputs[job_id]) + advance.ahead < self.jobs[job_id].sampling.max_tokens
        for done in range(self._rng.randint(1, advance.ahead + 1)):
            if done and self._rng.random() < 0.01:
                self.poisoned.add(job_id)
                self.events["failed in a burst"] += 1
            one = structs.replace(advance, start=advance.start + done, token_ids=self.outputs[job_id][-1:])
            states.append(self.states.get(advance.state_slot))
            self._write(one)
            self._fold(one)
            (drawn,) = self._read(one)
            if drawn.error:
                return [update, drawn] if done else [drawn]
            update.token_ids += drawn.token_ids
            if drawn.token_ids == [STOP]:
                self.events["stopped in a burst"] += 1
                break
        for position in range(one.start + 1, advance.start + advance.ahead + 1):
            self._spoil(advance, position)
        if self.is_hybrid and advance.ahead and self._rng.random() < 0.5:
            update.num_rolled_back = self._rng.randint(1, len(states))
            self.states[advance.state_slot] = states[-update.num_rolled_back]
            self.events["rolled back in a burst"] += 1
        return [update]

    def _spoil(self, advance, position):
        index, offset = divmod(position, self.block_size)
        for pool, slots, table in zip(self.cache.pools, self.slots, advance.block_tables, strict=True):
            assert pool.holders[table[index]] == 1
            slots.setdefault(table[index], {})[offset] = "garbage"

    def _fill_in(self, advance):
        """None if its placeholder stands for a draw that failed. What that row writes must never be read."""
        if advance.token_ids != [PLACEHOLDER]:
            return advance
        (update,) = (update for update in self.in_flight if update.job_id == advance.job_id)
        if update.error is None:
            self.events["stopped in flight"] += update.token_ids == [STOP]
            return structs.replace(advance, token_ids=update.token_ids, samples=update.token_ids != [STOP])
        self.events["failed in flight"] += 1
        self.states[advance.state_slot] = "garbage"
        self._spoil(advance, advance.start)
        return None

    def _fold(self, advance):
        if not self.is_hybrid:
            assert advance.state_slot is None
            return
        state = self.states[advance.state_slot] if advance.start else self._root(advance.job_id)
        for position, token in enumerate(advance.token_ids, advance.start):
            state = self._after(state, advance.job_id, position, token)
        self.states[advance.state_slot] = state
        assert state == self.fingerprints[advance.job_id][advance.start + len(advance.token_ids) - 1]

    def _extend(self, job_id, token):
        prints = self.fingerprints[job_id]
        prints.append(self._after(prints[-1] if prints else self._root(job_id), job_id, len(prints), token))

    def _root(self, job_id):
        return self.jobs[job_id].cache_salt, self.jobs[job_id].adapter_key

    def _after(self, fingerprint, job_id, position, token):
        return hash((fingerprint, token, *(each.key for each in self.jobs[job_id].media if each.start == position)))

    def _write(self, advance):
        positions = range(advance.start, advance.start + len(advance.token_ids))
        tokens = [*self.jobs[advance.job_id].prompt, *self.outputs[advance.job_id]]
        assert advance.token_ids == tokens[positions.start : positions.stop]
        for pool, slots, table in zip(self.cache.pools, self.slots, advance.block_tables, strict=True):
            for index, offset in (divmod(position, self.block_size) for position in positions):
                assert pool.holders[table[index]] == 1  # nobody writes to a shared block
                fingerprint = self.fingerprints[advance.job_id][index * self.block_size + offset]
                slots.setdefault(table[index], {})[offset] = fingerprint

    def _read(self, advance):
        job_id, end = advance.job_id, advance.start + len(advance.token_ids)
        for pool, slots, table in zip(self.cache.pools, self.slots, advance.block_tables, strict=True):
            seen = range(max(0, advance.start - (pool.window or end) + 1), end)
            found = [slots[table[position // self.block_size]][position % self.block_size] for position in seen]
            assert found == self.fingerprints[job_id][seen.start : end]
        if advance.num_scored:
            assert self.scored[job_id] == end - advance.samples - advance.num_scored  # none skipped, none twice
            self.scored[job_id] += advance.num_scored
        if advance.samples and job_id in self.poisoned:
            yield Update(job_id, error="NaN")
        elif advance.samples:
            stops = len(self.outputs[job_id]) + 1 == self.lengths[job_id] < self.jobs[job_id].sampling.max_tokens
            token = STOP if stops else end % 2
            self.outputs[job_id].append(token)
            self._extend(job_id, token)
            yield Update(job_id, [token])
