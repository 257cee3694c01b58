"""Decides what each step computes. Integers in, a plan out.

A device carries out plans in order, so to the next plan, one that has been started is as good as done. It can be
committed at once, and all that is then unknown is the tokens that it draws, for which the next has placeholders.

Where plans do not overlap, one in which every sequence decodes is a burst: each gets blocks for some more tokens, and
its update tells how far the worker went.
"""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from firstlight.plan import PLACEHOLDER, Advance, Job, Plan, Update
from firstlight.scheduler.adapter_slots import AdapterSlots
from firstlight.scheduler.cache_manager import CacheManager
from firstlight.scheduler.encoding_cache import EncodingCache
from firstlight.scheduler.media import Queue
from firstlight.scheduler.pacing import Pacer
from firstlight.scheduler.sequence import Sequence

_by_rank = attrgetter("rank")
_LOOK_UPS_AGAIN = 16  # in a step, of waiting prompts that have been looked up in the cache before


@dataclass
class Sketch:
    """A plan in the making, and what is left of its budget."""

    tokens: int
    work: float = 0.0
    multiplies_per_work: float = 1.0  # the rate at which an encoder spends it
    starts: dict[Sequence, int] = field(default_factory=dict)
    short_of_blocks: bool = False  # newcomers would take what an earlier sequence is waiting for
    queue: Queue = field(default_factory=Queue)


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        encodings: EncodingCache,
        pacer: Pacer,
        *,
        max_num_seqs: int,
        max_step_tokens: int,
        max_ahead: int = 0,
        num_adapter_slots: int = 0,
    ) -> None:
        self.cache = cache
        self.encodings = encodings
        self.adapter_slots = AdapterSlots(num_adapter_slots)
        self.waiting: list[Sequence] = []  # both in order of rank
        self.running: list[Sequence] = []
        self.num_preemptions = 0
        self._pacer = pacer
        self._max_num_seqs = max_num_seqs
        self._max_step_tokens = max_step_tokens
        self._max_ahead = max_ahead
        self._sequences: dict[int, Sequence] = {}
        self._retired: set[Sequence] = set()  # they have nothing more to compute, and await their last tokens
        self._found: dict[int, int] = {}  # the cached tokens of waiting jobs, the oldest figure first
        self._owes_turn = False  # a shorter prompt waits for the encoder, and goes before the first's next medium

    @property
    def has_work(self) -> bool:
        return bool(self._sequences) or self.encodings.has_dropped

    def add(self, job: Job) -> None:
        sequence = self._sequences[job.id] = Sequence(job, self.cache.block_size, len(self.cache.pools))
        insort(self.waiting, sequence, key=_by_rank)
        self.adapter_slots.add(job)

    def remove(self, job_id: int) -> None:
        """Ends a job for any reason. One that has already ended is left alone."""
        if (sequence := self._sequences.pop(job_id, None)) is None:
            return
        if sequence in self._retired:
            self._retired.remove(sequence)
        else:
            self._dismiss(sequence)

    def schedule(self) -> Plan:
        sketch = Sketch(tokens=self._max_step_tokens)
        self._advance_decoding(sketch)
        # The first prompt in line is sure of half the budget. The shortest take the other half,
        # so that a question is not kept waiting behind a book.
        if first := next((sequence for sequence in self.running if sequence.num_pending), None):
            self._advance_prompt(sketch, first, Queue(for_encoder=True) if self._owes_turn else sketch.queue, share=0.5)
            self._advance_prompts(sketch, self._allowed_to_pass(sketch, first))
            self._owes_turn = sketch.queue.for_encoder and first.media.is_under_way
        self._advance_prompts(sketch, self._prompts())
        dropped, encodes = self.encodings.take_work()
        loads = self.adapter_slots.take_loads() if sketch.starts else ()
        is_burst = self._max_ahead > 0 and not (dropped or encodes or loads) and self._only_decodes(sketch)
        advances = [
            _describe(each, start, self._reserve(each) if is_burst else 0) for each, start in sketch.starts.items()
        ]
        return Plan(self.cache.take_copies() if advances else [], advances, dropped, encodes, loads)

    def spoil(self, encoding_id: int) -> None:
        """An encoding of the plan to be committed has failed. Nothing made of it may outlast those who hold it."""
        self.encodings.spoil(encoding_id)
        for sequence in self.running:
            sequence.is_spoiled |= any(entry.id == encoding_id for _, entry in sequence.media.held)

    def commit(self, plan: Plan, updates: list[Update]) -> None:
        """Records that the plan has been started, and notes in each update how its job stands.

        The updates are this plan's or, where plans overlap, those of the one before. Each plan is committed before
        another is made or a job is removed.
        """
        failed = {update.job_id for update in updates if update.error is not None}
        beyond = {each.job_id: len(each.token_ids) - 1 - each.num_rolled_back for each in updates if each.token_ids}
        for update in updates:
            self._take(update)
        for advance in plan.advances:
            if advance.job_id not in failed:  # whose placeholder stood for no token
                self._commit(advance, beyond[advance.job_id] if advance.ahead else 0)
        for update in updates:
            if update.finish_reason:
                self.remove(update.job_id)

    def _take(self, update: Update) -> None:
        sequence = self._sequences[update.job_id]
        update.num_cached_tokens = sequence.num_cached or 0
        if update.error is not None:
            update.finish_reason = "error"
            self.cache.forget(sequence)
            sequence.media.forget(self.encodings)
        for count, token_id in enumerate(update.token_ids, 1):
            if reason := sequence.append(token_id):
                update.finish_reason = reason
                del update.token_ids[count:]

    def _commit(self, advance: Advance, num_beyond: int) -> None:
        sequence = self._sequences[advance.job_id]
        sequence.num_scheduled += num_beyond
        self.cache.commit(sequence, advance.start + len(advance.token_ids) + num_beyond)
        sequence.media.commit(self.encodings, sequence.num_committed)
        sequence.unscored = sequence.unscored[advance.num_scored :]
        if sequence.awaits_last_token:
            self._dismiss(sequence)
            self._retired.add(sequence)

    def _dismiss(self, sequence: Sequence) -> None:
        _take_out(self.running if sequence.is_running else self.waiting, sequence)
        self._release(sequence)
        self.adapter_slots.remove(sequence.job)

    def _release(self, sequence: Sequence, *, will_resume: bool = False) -> None:
        if sequence.is_spoiled:
            self.cache.forget(sequence)
        sequence.is_running = sequence.is_spoiled = False
        self.cache.release(sequence, will_resume=will_resume)
        sequence.media.release(self.encodings)
        self.adapter_slots.release(sequence.adapter_slot)
        sequence.adapter_slot = None

    def _advance_decoding(self, sketch: Sketch) -> None:
        for sequence in self.running.copy():
            if sequence.num_pending == 1 and sequence.is_running:  # unless just preempted
                self._advance(sketch, sequence, 1)
        decode_work = -sketch.work
        sketch.work = self._pacer.work_for_prompts(decode_work)
        sketch.multiplies_per_work = self._pacer.multiplies_for_prompts(decode_work) / sketch.work

    def _only_decodes(self, sketch: Sketch) -> bool:
        """Whether a burst would hold up nobody but those who wait for a sequence to end."""
        return all(each.is_decoding and sketch.starts.get(each) == each.num_scheduled - 1 for each in self.running)

    def _reserve(self, sequence: Sequence) -> int:
        """Blocks for a burst, if they are free. Returns how many more tokens they hold."""
        ahead = min(self._max_ahead, sequence.num_left - 1)
        return ahead if self.cache.grow(sequence, sequence.num_scheduled + ahead) else 0

    def _prompts(self) -> list[Sequence]:
        """Those with tokens to compute: the running, then the front of the queue."""
        queued = self.waiting[: self._max_num_seqs] if len(self.running) < self._max_num_seqs else []
        return [each for each in self.running + queued if each.num_pending and not each.is_following]

    def _allowed_to_pass(self, sketch: Sketch, first: Sequence) -> list[Sequence]:
        if not first.num_pending:
            return []
        left, prompts = {}, self._prompts()
        self._estimate([each for each in prompts if not each.is_running])
        for each in prompts:
            if (position := each.num_scheduled if each.is_running else self._found.get(each.job.id)) is not None:
                left[each] = _work_left(sketch, each, position)
        limit = _work_left(sketch, first, first.num_scheduled)
        passing = [each for each in left if each.rank < first.rank or left[each] < limit]
        return sorted(passing, key=lambda each: (each.job.priority, left[each]))

    def _estimate(self, queued: list[Sequence]) -> None:
        """Looks up the newcomers, and the others in turn. That only orders them: each is looked up to be admitted."""
        wanted = {each.job.id for each in queued}
        known = (item for item in self._found.items() if item[0] in wanted)
        self._found = dict(islice(known, _LOOK_UPS_AGAIN, None))
        for each in queued:
            if each.job.id not in self._found and (cached := self._look_up(each)) is not None:
                self._found[each.job.id] = cached

    def _advance_prompts(self, sketch: Sketch, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if not self._affordable(sketch, 0):
                return
            if sequence.is_running or self._admit(sketch, sequence):
                self._advance_prompt(sketch, sequence, sketch.queue)

    def _advance_prompt(self, sketch: Sketch, sequence: Sequence, queue: Queue, share: float = 1.0) -> None:
        """Spends this share of what is left: first on the media among its next tokens, then on the tokens."""
        start, work = sequence.num_scheduled, share * sketch.work
        count = self._affordable(sketch, start, share)
        most = math.ceil(work * sketch.multiplies_per_work)
        if multiplies := sequence.media.encode(self.encodings, queue, reach=start + count, most=most):
            spent = work * min(1.0, multiplies / most)
            sketch.work -= spent
            count = min(count, int((work - spent) / self._pacer.cost(start)))
        self._advance(sketch, sequence, count)

    def _admit(self, sketch: Sketch, sequence: Sequence) -> bool:
        if sketch.short_of_blocks or len(self.running) == self._max_num_seqs:
            return False
        if not self.adapter_slots.has_room_for(sequence.job):
            self.adapter_slots.wait(sequence.job)
            return False
        if (cached := self._look_up(sequence)) is None:
            return False
        if not self.cache.has_room_for(sequence, cached):
            sketch.short_of_blocks = True
            return False
        _take_out(self.waiting, sequence)
        insort(self.running, sequence, key=_by_rank)
        sequence.is_running = True
        sequence.adapter_slot = self.adapter_slots.hold(sequence.job)
        self.cache.attach(sequence, cached, self.running, self.waiting)
        sequence.media.start_at(cached)
        if sequence.num_cached is None:
            sequence.num_cached = min(cached, len(sequence.job.prompt))
        return True

    def _look_up(self, sequence: Sequence) -> int | None:
        """How much of it is cached; None if it should wait for more that another is computing."""
        cached = self.cache.find_cached(sequence)
        sequence.leader = self.cache.choose_leader(sequence, cached, self.running)
        return cached if sequence.leader is None else None

    def _affordable(self, sketch: Sketch, position: int, share: float = 1.0) -> int:
        if sketch.tokens == 0 or sketch.work <= 0:
            return 0
        return max(1, int(share * min(sketch.tokens, sketch.work / self._pacer.cost(position))))

    def _advance(self, sketch: Sketch, sequence: Sequence, most: int) -> None:
        """Plans up to `most` more of its tokens, preempting the last in line until they have room."""
        start, count = sequence.num_scheduled, min(most, sequence.num_ready)
        if count == 0:
            return
        if sequence.num_ready <= min(count + count // 8, sketch.tokens):  # a short tail would cost a step of its own
            count = sequence.num_ready
        while not self.cache.grow(sequence, start + count):
            if self._preempt_last(sketch) is sequence:
                return
        sketch.starts.setdefault(sequence, start)
        sequence.num_scheduled += count
        sketch.tokens -= count
        sketch.work -= count * self._pacer.cost(start)

    def _preempt_last(self, sketch: Sketch) -> Sequence:
        victim = self.running.pop()
        sketch.tokens += victim.num_scheduled - sketch.starts.pop(victim, victim.num_scheduled)
        sketch.short_of_blocks = True
        self._release(victim, will_resume=True)
        insort(self.waiting, victim, key=_by_rank)
        self.num_preemptions += 1
        return victim


def _take_out(ranked: list[Sequence], sequence: Sequence) -> None:
    removed = ranked.pop(bisect_left(ranked, sequence.rank, key=_by_rank))
    assert removed is sequence


def _work_left(sketch: Sketch, sequence: Sequence, position: int) -> float:
    return sequence.num_tokens - position + sequence.media.multiplies_from(position) / sketch.multiplies_per_work


def _describe(sequence: Sequence, start: int, ahead: int) -> Advance:
    end = sequence.num_scheduled
    scored = range(max(start, sequence.unscored.start), min(end, sequence.unscored.stop))
    return Advance(
        job_id=sequence.job.id,
        start=start,
        token_ids=[PLACEHOLDER] if sequence.awaits_token else sequence.token_ids[start:end].tolist(),
        block_tables=[table.copy() for table in sequence.block_tables],
        num_scored=len(scored),
        samples=end == sequence.num_tokens,
        state_slot=sequence.state_slot,
        spans=sequence.media.spans(end),
        rope_shift=sequence.media.rope_shift_at(start),
        ahead=ahead,
        adapter_slot=sequence.adapter_slot,
    )
