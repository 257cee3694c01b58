"""The limits on the work that a server holds, running or queued."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import add, sub
from typing import NamedTuple

from firstlight.config.server_options import ServerOptions
from firstlight.frontend.generation import Generation
from firstlight.server.errors import RETRY, HttpError
from firstlight.server.status import Status

_QUEUED_STORES = 16  # the conversations that wait to be stored, as a multiple of the store's size
_UNITS = ("sequences", "prompt tokens", "bytes of media", "bytes of conversations to store")  # of a `Demand`'s fields


class Demand(NamedTuple):
    """What requests hold until they end."""

    sequences: int = 0
    prompt_tokens: int = 0
    media_bytes: int = 0
    conversation_bytes: int = 0

    @classmethod
    def of(cls, generations: Sequence[Generation], conversation_bytes: int = 0) -> "Demand":
        """Each choice is a job, which carries its own copy of the prompt and its media to the engine."""
        return cls(
            sum(len(each.choices) for each in generations),
            sum(len(each.choices) * len(each.prompt.token_ids) for each in generations),
            sum(len(each.choices) * len(medium.data) for each in generations for medium in each.prompt.media),
            conversation_bytes,
        )


class Admission:
    """An idle server takes any one request, so that a 503 always means that a retry can succeed."""

    def __init__(self, options: ServerOptions, status: Status, store_bytes: int) -> None:
        self.num_requests = 0
        self._status = status
        self._held = Demand()
        self._limits = Demand(
            options.max_num_queued_reqs,
            options.max_num_queued_tokens,
            options.max_queued_media_bytes,
            _QUEUED_STORES * store_bytes,
        )

    def refuse_if_full(self, *, for_media: bool = False) -> None:
        """Before any work is spent on a request, while its size is not known."""
        self._check(Demand(sequences=1, prompt_tokens=1, media_bytes=int(for_media)))

    @contextmanager
    def hold(self, demand: Demand) -> Iterator[None]:
        """Counts a request against the limits, or refuses it."""
        self._check(demand)
        self.num_requests, self._held = self.num_requests + 1, Demand(*map(add, self._held, demand))
        try:
            yield
        finally:
            self.num_requests, self._held = self.num_requests - 1, Demand(*map(sub, self._held, demand))

    def _check(self, demand: Demand) -> None:
        self._status.check()
        for unit, held, more, limit in zip(_UNITS, self._held, demand, self._limits, strict=True):
            if held and more and held + more > limit:
                message = f"the server is full: it holds {held} {unit}, and the limit is {limit}"
                raise HttpError(503, message, headers=RETRY)
