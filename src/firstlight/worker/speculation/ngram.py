"""Guesses that a sequence goes on as it did where its last few tokens came before."""

from array import array
from itertools import cycle, islice

from firstlight.config.engine_config import EngineConfig
from firstlight.worker.speculation.ledger import Ledger, Odds
from firstlight.worker.speculation.speculator import Speculator, Track

_WIDTH = array("i").itemsize


def find_source(token_ids: "array[int]", least: int, most: int, near: int) -> int | None:
    """Where an earlier occurrence of the longest suffix ends: the first at `near` or later, or else the latest.

    A search of the bytes takes microseconds for each thousand tokens, far less than attending to them.
    """
    count = len(token_ids)
    if most <= near < count and token_ids[near - most : near] == token_ids[-most:]:
        return near
    data, found, size = token_ids.tobytes(), None, least
    while size <= min(most, count - 1) and (end := _find(data, _WIDTH * size, _WIDTH * near)) is not None:
        found, size = end // _WIDTH, size + 1
    return found


def _find(data: bytes, size: int, near: int) -> int | None:
    suffix, last = data[-size:], len(data) - _WIDTH
    start = data.find(suffix, max(0, near - size), last) if near else -1
    while start > 0 and start % _WIDTH:  # bytes can match across tokens
        start = data.find(suffix, start + 1, last)
    if start < 0:
        start = data.rfind(suffix, 0, last)
        while start > 0 and start % _WIDTH:
            start = data.rfind(suffix, 0, start + size - 1)
    return start + size if start >= 0 else None


class NgramSpeculator(Speculator):
    """Its guesses cost nothing until they are checked, so it makes them all, and knows its odds without drafting."""

    def __init__(self, config: EngineConfig) -> None:
        assert config.speculation is not None
        super().__init__(config, Ledger(first_credit=2))
        self._sizes = config.speculation.least_lookup, config.speculation.most_lookup

    def _new_odds(self) -> Odds:
        return Odds(0.4, weight=1, memory=10)

    def _draft(self, tracks: list[Track], limits: list[int], *, is_allowed: bool) -> list[list[int]]:
        for track in tracks:
            token_ids = track.token_ids
            if source := find_source(token_ids, *self._sizes, near=track.source):
                following = token_ids[source : source + self._longest]  # if it is shorter, the sequence is in a loop
                track.source, track.guess = source, list(islice(cycle(following), self._longest))
        limits = [limit if track.guess else 0 for track, limit in zip(tracks, limits, strict=True)]
        if not (is_allowed and any(limits)):
            return [[]] * len(tracks)
        counts = self._ledger.choose(self._offers(tracks, limits), self._most_rows).counts
        return [track.guess[:count] for track, count in zip(tracks, counts, strict=True)]

    def _learn(self, track: Track, drawn: list[int]) -> None:
        super()._learn(track, drawn)
        track.source += len(drawn)  # a copy goes on from here, or after an edit from a little further
