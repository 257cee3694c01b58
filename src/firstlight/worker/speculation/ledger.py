"""Whether drafts are worth their time, from what passes have cost and how often guesses have held."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

_ALLOWANCE = 0.01  # of the time of plain decoding, which may be lost to trying
_MOST_CREDIT = 128  # in plain passes
_REMEASURE = 64  # passes with drafts, after which one goes without
_HOPE = 1 / 512  # how far a gloomy estimate moves back with each pass that does not test it
_SMOOTHING = 0.25
_FREE_ROWS = 5  # reading the weights takes about as long as computing this many rows; the first guess at a row's cost


class Odds:
    """The chance that a guess holds, if those before it have."""

    def __init__(self, prior: float, *, weight: float, memory: float) -> None:
        """The prior counts as `weight` trials, and about the last `memory` trials count."""
        self._prior, self._weight, self._decay = prior, weight, 1 - 1 / memory
        self._hits = self._trials = 0.0

    @property
    def chance(self) -> float:
        return (self._hits + self._prior * self._weight) / (self._trials + self._weight)

    def learn(self, guessed: Sequence[int], drawn: Sequence[int]) -> None:
        for guess, token_id in zip(guessed, drawn, strict=False):
            self._hits = self._hits * self._decay + (guess == token_id)
            self._trials = self._trials * self._decay + 1
            if guess != token_id:
                return

    def fade(self) -> None:
        self._hits *= 1 - _HOPE
        self._trials *= 1 - _HOPE


class Cost:
    """A running measure of a time. One slow pass moves it little, and while it goes unmeasured it sinks."""

    def __init__(self, value: float) -> None:
        self.value = self._measured = value

    def learn(self, measured: float) -> None:
        self.value += _SMOOTHING * (min(max(measured, self.value / 4), 2 * self.value) - self.value)
        self._measured = self.value

    def fade(self) -> None:
        self.value += _HOPE * (self._measured / 2 - self.value)


class Offer(NamedTuple):
    chance: float
    most: int  # tokens in its draft


class Choice(NamedTuple):
    counts: list[int]
    saving_s: float  # that it expects for each token


class Ledger:
    """Drafts spend credit. It grows by the time that they save and by a small allowance, which bounds their loss."""

    def __init__(self, first_credit: int) -> None:
        """In plain passes."""
        self.credit_s = 0.0
        self._first_credit = first_credit
        self._batch: Hashable = None  # whose plain pass has been timed
        self._plain_s = Cost(0.0)
        self._num_unmeasured = 0
        self._row_costs: dict[int, Cost] = {}  # as a share of a plain pass, by the batch's order of magnitude

    def allows_drafts(self, batch: Hashable) -> bool:
        return batch == self._batch and self._num_unmeasured < _REMEASURE and self.credit_s > 0

    def choose(self, offers: Sequence[Offer], most_rows: int, depth_s: float = 0.0) -> Choice:
        """Lengthens drafts while that raises the expected tokens a second. Guessing a token deeper takes `depth_s`."""
        plain_s = self._plain_s.value
        row_s = plain_s * self._row_cost(len(offers)).value
        counts, tokens, seconds = [0] * len(offers), float(len(offers)), plain_s
        likeliest = sorted(range(len(offers)), key=lambda index: -offers[index].chance)
        spare_rows = most_rows - len(offers)
        for depth in range(1, spare_rows + 1):
            least_chance = row_s * tokens / seconds
            chosen = [i for i in likeliest if offers[i].most >= depth and offers[i].chance ** depth > least_chance]
            chosen = chosen[:spare_rows]
            more_tokens, more_s = sum(offers[i].chance ** depth for i in chosen), depth_s + row_s * len(chosen)
            if more_tokens * seconds <= more_s * tokens:
                break
            tokens, seconds, spare_rows = tokens + more_tokens, seconds + more_s, spare_rows - len(chosen)
            for index in chosen:
                counts[index] = depth
        return Choice(counts, plain_s / len(offers) - seconds / tokens)

    def note_plain(self, batch: Hashable, size: int, seconds: float, guessing_s: float, *, passes: int) -> None:
        """`seconds` is the time of each."""
        if batch == self._batch:
            self._plain_s.learn(seconds)
        else:
            self._batch, self._plain_s = batch, Cost(seconds)
        self._row_cost(size).fade()
        self._num_unmeasured = 0
        self._earn((self._first_credit + _ALLOWANCE * passes) * seconds - guessing_s)
        self._first_credit = 0

    def note_drafted(
        self, size: int, seconds: float, guessing_s: float, *, drafted: int, accepted: int, rolled_back: int
    ) -> None:
        """A token that was rolled back takes a row of a later pass."""
        plain_s, cost = self._plain_s.value, self._row_cost(size)
        extra = seconds / plain_s - 1 + rolled_back * cost.value
        extra = min(extra, 3 * drafted * cost.value)  # any more was the machine's doing
        cost.learn(extra / drafted)
        self._num_unmeasured += 1
        self._earn(plain_s * (_ALLOWANCE + accepted / size - extra) - guessing_s)

    def _earn(self, seconds: float) -> None:
        self.credit_s = min(self.credit_s + seconds, _MOST_CREDIT * self._plain_s.value)

    def _row_cost(self, size: int) -> Cost:
        if (magnitude := size.bit_length()) not in self._row_costs:
            self._row_costs[magnitude] = Cost(1 / (size + _FREE_ROWS))
        return self._row_costs[magnitude]
