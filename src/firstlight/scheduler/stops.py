"""Where a sequence stops to have its state saved. A stop costs a copy, and often one more step."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable

from firstlight.scheduler.sequence import Origin, Reason, Sequence

# The fewest tokens that a stop must spare. A step costs at least as much as 16 prompt tokens (see pacing.py);
# the stops that every chat depends on are let through for less, which any turn exceeds.
MIN_GAIN = 8
MIN_FORK_GAIN = 16


def shared_length(sequence: Sequence, token_ids: "array[int]", origin: Origin, at_least: int) -> int:
    """How many tokens the two have in common, or 0 if that is less than `at_least`."""
    ours, last = sequence.token_ids, slice(max(0, at_least - MIN_GAIN), at_least)
    if origin.root_hash != sequence.origin.root_hash or ours[last] != token_ids[last]:
        return 0
    length = bisect_left(range(1, min(len(ours), len(token_ids)) + 1), True, key=lambda n: ours[:n] != token_ids[:n])
    length = min([length, *(start for start, _ in set(origin.marks) ^ set(sequence.origin.marks))])
    return length if length >= at_least else 0


def _gain(sequence: Sequence, position: int) -> int:
    """The tokens between `position` and the last stop before it, or where the sequence started."""
    return position - max((stop for stop in sequence.stops if stop <= position), default=sequence.num_committed)


def choose_stops(sequence: Sequence, forks: Iterable[int], *, with_history: bool) -> None:
    """Fills `sequence.stops`. `with_history` allows those at the boundaries between its first and its last."""
    end = len(sequence.job.prompt) - 1  # a prompt that comes again must compute its last token, for the logits
    boundaries = [min(boundary, end) for boundary in sequence.job.boundaries]
    guesses = {*forks, *(boundaries[1:-1] if with_history else ())}
    wanted = [
        *((position, Reason.FORK, MIN_GAIN) for position in boundaries[:-1][:1]),
        *((position, Reason.TURN, MIN_GAIN) for position in boundaries[-1:]),
        *((position, Reason.FORK, MIN_FORK_GAIN) for position in sorted(guesses) if position < end),
        (end, Reason.TURN, MIN_GAIN),
    ]
    for position, reason, least in wanted:
        if _gain(sequence, position) >= least:
            sequence.stops[position] = reason
