"""What the ways of guessing have in common: they ask the ledger before a pass, and tell it afterwards."""

import time
from abc import ABC, abstractmethod
from array import array

from firstlight.config.engine_config import MOST_DRAFTING, EngineConfig
from firstlight.config.memory_plan import LOGIT_ROWS
from firstlight.plan import DraftCounts
from firstlight.worker.speculation.ledger import Ledger, Odds, Offer
from firstlight.worker.strand import Strand

_REST = 8  # passes, which are quick if a burst has so many, and then a look at each would cost some percent


class Track:
    """What is kept of a job between its passes."""

    def __init__(self, strand: Strand, odds: Odds) -> None:
        self.odds = odds
        self.job = strand.state.job
        self.guess: list[int] = []  # for the coming pass, whether or not that checks it
        self.source = 0  # where in its tokens the guess was found, if it was looked up
        self._output = strand.state.output
        self._num_prompt_tokens = len(self.job.prompt)
        self._token_ids = array("i", self.job.packed_prompt)

    @property
    def token_ids(self) -> "array[int]":
        self._token_ids.extend(self._output[len(self._token_ids) - self._num_prompt_tokens :])
        return self._token_ids

    @property
    def num_left(self) -> int:
        return self.job.sampling.max_tokens - len(self._output)


class Speculator(ABC):
    def __init__(self, config: EngineConfig, ledger: Ledger) -> None:
        assert config.speculation is not None
        self.counts = DraftCounts(0, 0, [0] * config.speculation.num_tokens)
        self.rest = 1  # so many passes may go by before it is asked again, if it has proposed no draft
        self._ledger = ledger
        self._longest = config.speculation.num_tokens
        self._most_rows = min(LOGIT_ROWS, config.max_num_batched_tokens)
        self._most_drafting = MOST_DRAFTING if config.memory.states else LOGIT_ROWS  # each needs a slot to go back to
        self._tracks: dict[int, Track] = {}
        # Of the pass under way:
        self._batch: list[Track] = []
        self._before: list[int] = []  # each strand's count of tokens
        self._began_at = 0.0
        self._guessing_s = 0.0  # if that takes a model

    @abstractmethod
    def _new_odds(self) -> Odds: ...

    @abstractmethod
    def _draft(self, tracks: list[Track], limits: list[int], *, is_allowed: bool) -> list[list[int]]:
        """A draft for each, within its limit. It sets each `guess` that there is."""

    def _learn(self, track: Track, drawn: list[int]) -> None:
        track.odds.learn(track.guess, drawn)

    def forget(self, job_id: int) -> None:
        self._tracks.pop(job_id, None)

    def has_rows_for(self, strands: list[Strand]) -> bool:
        return 2 * len(strands) <= self._most_rows

    def propose(self, strands: list[Strand]) -> list[list[int]]:
        """For a pass that starts at once, and is then observed."""
        self._batch = tracks = [self._tracks.get(each.update.job_id) or self._follow(each) for each in strands]
        self._before = [len(strand.update.token_ids) for strand in strands]
        limits = [min(self._longest, strand.room) for strand in strands]
        drafts = self._draft(tracks, limits, is_allowed=self._ledger.allows_drafts(self._batch_key))
        self._began_at = time.perf_counter()
        return drafts

    def observe(self, strands: list[Strand], drafts: list[list[int]], num_passes: int) -> None:
        seconds, guessing_s = time.perf_counter() - self._began_at, self._guessing_s
        drafted = accepted = rolled_back = 0
        self.rest = _REST
        for strand, track, before, draft in zip(strands, self._batch, self._before, drafts, strict=True):
            drawn = strand.update.token_ids[before:]
            if track.guess:
                self.rest = 1 if track.guess[:1] == drawn[:1] else self.rest
                self._learn(track, drawn)
                track.guess = []
            if draft:
                held = max(0, len(drawn) - 1)
                self.counts.add(len(draft), held)
                drafted, accepted = drafted + len(draft), accepted + held
                rolled_back += strand.update.num_rolled_back
        if drafted:
            tally = {"drafted": drafted, "accepted": accepted, "rolled_back": rolled_back}
            self._ledger.note_drafted(len(strands), seconds, guessing_s, **tally)
        else:
            self._ledger.note_plain(self._batch_key, len(strands), seconds / num_passes, guessing_s, passes=num_passes)

    @property
    def _batch_key(self) -> tuple[int, ...]:
        return tuple(track.job.id for track in self._batch)

    def _follow(self, strand: Strand) -> Track:
        track = self._tracks[strand.update.job_id] = Track(strand, self._new_odds())
        return track

    def _offers(self, tracks: list[Track], limits: list[int]) -> list[Offer]:
        """Only the likeliest make one, if not all may draft at once."""
        offers = [Offer(track.odds.chance, limit) for track, limit in zip(tracks, limits, strict=True)]
        able = sorted((index for index, limit in enumerate(limits) if limit), key=lambda index: -offers[index].chance)
        for index in able[self._most_drafting :]:
            offers[index] = Offer(0.0, 0)
        return offers
