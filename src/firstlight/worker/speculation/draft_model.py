"""Guesses by greedy decoding with a small model, which the leader holds whole."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from firstlight.config.engine_config import MOST_DRAFTING, EngineConfig
from firstlight.kernels.interface import Draw, Kernels
from firstlight.parallel.group import Group
from firstlight.plan import Advance, Copy, Plan
from firstlight.worker.runner import Runner
from firstlight.worker.speculation.lanes import Lane, Lanes
from firstlight.worker.speculation.ledger import Cost, Ledger, Odds, Offer
from firstlight.worker.speculation.speculator import Speculator, Track

_READING_S = 0.25  # of a backlog before one pass, so that streams keep moving
_LEAST_READ = 16  # tokens, or as many as the longest draft leaves behind
_HORIZON = 256  # tokens that a sequence is expected to go on for, at most


class _Reader(NamedTuple):
    """A sequence that has a lane for the coming pass."""

    track: Track
    lane: Lane
    length: int  # of its draft


class DraftModelSpeculator(Speculator):
    def __init__(self, config: EngineConfig, kernels: Kernels) -> None:
        assert config.speculation is not None
        draft = config.speculation.draft
        assert draft is not None
        super().__init__(config, Ledger(first_credit=128))
        self._most_drafting = MOST_DRAFTING
        self._kernels = kernels
        self._runner = Runner(draft, kernels, Group())
        self._lanes = Lanes(draft.memory)
        self._memory, self._most_read = draft.memory, draft.max_num_batched_tokens
        self._num_token_ids = min(draft.spec.vocab_size, config.vocabulary.size)
        self._odds = Odds(0.8, weight=8, memory=64)  # over all sequences
        # Timed here, since reading a long prompt is too dear to try blindly.
        trial = Lane(0, blocks=list(range(-(-_LEAST_READ // draft.memory.block_size))))
        self._pass_s = Cost(min(self._time(trial, 1) for _ in range(3)))
        self._token_s = Cost(self._time(trial, _LEAST_READ) / _LEAST_READ)

    def forget(self, job_id: int) -> None:
        super().forget(job_id)
        self._lanes.release(job_id)

    def _new_odds(self) -> Odds:
        return Odds(self._odds.chance, weight=6, memory=24)

    def _learn(self, track: Track, drawn: list[int]) -> None:
        super()._learn(track, drawn)
        self._odds.learn(track.guess, drawn)

    def _draft(self, tracks: list[Track], limits: list[int], *, is_allowed: bool) -> list[list[int]]:
        if readers := self._choose_readers(tracks, limits) if is_allowed else []:
            began = time.perf_counter()
            self._guess(self._catch_up(readers))
            self._guessing_s = time.perf_counter() - began
        else:
            self._guessing_s = 0.0
            self._pass_s.fade()
            self._token_s.fade()
            for odds in (self._odds, *(track.odds for track in tracks)):
                odds.fade()
        return [track.guess for track in tracks]

    def _choose_readers(self, tracks: list[Track], limits: list[int]) -> list[_Reader]:
        """Those whose drafts would pay, also for reading what the draft model has not seen of them."""
        context = self._memory.max_model_len
        limits = [max(0, min(most, context - len(each.token_ids))) for each, most in zip(tracks, limits, strict=True)]
        offers = self._offers(tracks, limits)
        counts, saving_s = self._ledger.choose(offers, self._most_rows, self._pass_s.value)
        credit_s, lanes = self._ledger.credit_s, dict[int, Lane]()
        for index in (index for index, count in enumerate(counts) if count):
            track, taken = tracks[index], list(lanes.values())
            lane, num_read = self._lanes.find(track.job, track.token_ids, taken)
            backlog_s = max(0, len(track.token_ids) - num_read - _LEAST_READ) * self._token_s.value
            pays = backlog_s <= min(credit_s, saving_s * len(tracks) * min(track.num_left, _HORIZON))
            if pays and self._lanes.take(lane, track.job, num_read, len(track.token_ids) + counts[index], taken):
                lanes[index], credit_s = lane, credit_s - backlog_s
        if 0 < len(lanes) < sum(map(bool, counts)):  # fewer now share the draft model's passes
            offers = [Offer(offer.chance, counts[i] if i in lanes else 0) for i, offer in enumerate(offers)]
            counts = self._ledger.choose(offers, self._most_rows, self._pass_s.value).counts
        return [_Reader(tracks[index], lane, counts[index]) for index, lane in lanes.items() if counts[index]]

    def _catch_up(self, readers: list[_Reader]) -> list[_Reader]:
        """Reads some of the first long backlog. Returns those with little left to read."""
        ready, behind = list[_Reader](), list[_Reader]()
        short = max(_LEAST_READ, self._longest + 1)
        for reader in readers:
            (ready if len(reader.track.token_ids) - len(reader.lane.token_ids) <= short else behind).append(reader)
        for track, lane, _ in behind[:1]:
            most = min(self._most_read, max(_LEAST_READ, int(_READING_S / self._token_s.value)))
            began, unread = time.perf_counter(), track.token_ids[len(lane.token_ids) : -1][:most]
            self._run([self._advance(lane, len(lane.token_ids), unread, samples=False)])
            self._token_s.learn((time.perf_counter() - began) / len(unread))
            lane.token_ids += unread
        return ready

    def _guess(self, readers: list[_Reader]) -> None:
        is_recurrent, began, depth = self._memory.states is not None, time.perf_counter(), 0
        while readers:
            advances, copies = [], []
            for track, lane, _ in readers:
                if depth == 0:
                    advances.append(self._advance(lane, len(lane.token_ids), track.token_ids[len(lane.token_ids) :]))
                    lane.token_ids += track.token_ids[len(lane.token_ids) :]
                    continue
                advances.append(self._advance(lane, len(track.token_ids) + depth - 1, track.guess[-1:], is_guess=True))
                if not is_recurrent:
                    lane.token_ids.append(track.guess[-1])
                elif depth == 1:
                    copies.append(Copy(None, lane.slot, lane.slot + 1))
            for reader, token_id in zip(readers, self._run(advances, copies), strict=True):
                reader.track.guess.append(token_id)
            depth += 1
            readers = [reader for reader in readers if reader.length > depth]
        if depth:
            self._pass_s.learn((time.perf_counter() - began) / depth)

    def _advance(
        self, lane: Lane, start: int, token_ids: Sequence[int], *, samples: bool = True, is_guess: bool = False
    ) -> Advance:
        slot = lane.slot + is_guess if self._memory.states else None
        return Advance(0, start, self._known(token_ids), [lane.blocks] * len(self._memory.pools), 0, samples, slot)

    def _run(self, advances: list[Advance], copies: list[Copy] | None = None) -> list[int]:
        self._runner.run(Plan(copies or [], advances))
        draws = (self._kernels.sample(logits, [Draw(0.0)] * len(logits)) for _, logits in self._runner.logits())
        return self._known([token_id for each in draws for token_id in each])

    def _known(self, token_ids: Sequence[int]) -> list[int]:
        """Any token will do for one that either model lacks, or for a draw that failed: it is only a guess."""
        return [token_id if 0 <= token_id < self._num_token_ids else 0 for token_id in token_ids]

    def _time(self, lane: Lane, num_tokens: int) -> float:
        began = time.perf_counter()
        self._run([self._advance(lane, 0, [0] * num_tokens)])
        return time.perf_counter() - began
