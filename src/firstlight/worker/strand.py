"""One sequence's way through a burst."""

from msgspec import structs

from firstlight.plan import Advance, Update
from firstlight.worker.sampling_state import SamplingState


class Strand:
    def __init__(self, advance: Advance, state: SamplingState, most_tokens: int) -> None:
        """No pass is begun once it has `most_tokens`."""
        self.state = state
        self.slot = advance.state_slot
        self.room = advance.ahead  # for drafts in the next pass
        self.is_stopped = False  # it can take no more tokens
        self.has_ended = False  # it takes part in no further pass
        self.update = Update(advance.job_id, [], None if state.sampling.logprobs is None else [])
        self._failure: Update | None = None
        self._advance, self._most_tokens = advance, most_tokens

    @property
    def num_passes_left(self) -> int:
        """Without drafts."""
        return min(self.room + 1, self._most_tokens - len(self.update.token_ids))

    def next_advance(self, draft: list[int]) -> Advance:
        start, token_ids = self._advance.start + len(self.update.token_ids), [self.state.output[-1], *draft]
        return structs.replace(self._advance, start=start, token_ids=token_ids, num_drafts=len(draft), ahead=0)

    def take(self, drawn: Update) -> None:
        """The outcome of one draw, which the state has had already."""
        if drawn.error is not None:
            self._failure, self.is_stopped, self.has_ended = drawn, True, True
            return
        self.update.token_ids += drawn.token_ids
        if self.update.scores is not None:
            self.update.scores += drawn.scores or ()
        self.room -= 1
        self.is_stopped = self.room < 0 or drawn.token_ids[0] in self.state.sampling.stop_token_ids
        self.has_ended = self.is_stopped or len(self.update.token_ids) >= self._most_tokens

    def updates(self) -> list[Update]:
        """Its tokens, if it has any, and then its failure."""
        return [self.update] * bool(self.update.token_ids) + ([self._failure] if self._failure else [])
