"""Puts the replicas to sleep, and wakes them.

To give its memory back, an engine ends its processes: nothing else frees a CUDA context, or what an allocator keeps.
Waking is then the start that follows any death, and jobs that were kept go on as they would have.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from firstlight.engine.client import EngineClient
from firstlight.exceptions import FirstlightError
from firstlight.log import logger
from firstlight.readers import Integer, ListOf, Maybe, OneOf, read_field

_DRAIN_POLL_S = 0.02
_MODES = OneOf("abort", "wait", "keep")
_TAGS = Maybe(ListOf(OneOf("weights", "kv_cache", "scheduling")))


class Sleep:
    """Safe to call from any thread but a client's own. Calls take their turns."""

    def __init__(self, clients: Sequence[EngineClient]) -> None:
        """`clients` is the replicas' own list, which changes only under `lock`."""
        self.level: int | None = None  # None while awake
        self.lock = threading.Lock()
        self._clients = clients
        self._asleep: set[str] = set()  # the tags that have yet to be woken

    @property
    def is_sleeping(self) -> bool:
        return self.level is not None

    def begin(self, level: int = 1, mode: str = "abort") -> None:
        """Level 0 only pauses. At 1 and 2 the memory is free when this returns. `mode` is for unfinished jobs."""
        level, mode = read_field("level", Integer(0, 2), level), read_field("mode", _MODES, mode)
        with self.lock:
            if self.level or self.level == level:
                return
            self._on_each(EngineClient.hold_back)
            try:
                if mode == "wait":
                    self._drain()
                elif mode == "abort":
                    self._abort()
                self._on_each(EngineClient.release if level else EngineClient.pause)
            except BaseException:  # Ctrl-C, in a long wait
                self._on_each(EngineClient.resume)
                self.level = None
                raise
            self.level, self._asleep = level, {"weights", "kv_cache"} if level else {"scheduling"}
            logger.info("asleep, with %s", "the engine's memory given back" if level else "the model still loaded")

    def end(self, tags: Iterable[str] | None = None) -> bool:
        """True once it serves again, which is when all of its tags have been named, or none is."""
        named = read_field("tags", _TAGS, tags)
        with self.lock:
            self._asleep = self._asleep.difference(named) if named else set()
            if self.level is not None and not self._asleep:
                self._on_each(EngineClient.resume)
                self.level = None
                self._on_each(EngineClient.await_start)
                logger.info("awake")
            return self.level is None

    def _drain(self) -> None:
        self._on_each(lambda client: client.pause(is_paused=False))
        while True:
            with self._between_updates():
                if not any(client.is_busy for client in self._clients):
                    return
            time.sleep(_DRAIN_POLL_S)

    def _abort(self) -> None:
        with self._between_updates():
            self._on_each(lambda client: client.fail_all("the engine was put to sleep during the request"))

    @contextmanager
    def _between_updates(self) -> Iterator[None]:
        """On every replica at once. A beam search has no job while it hears of one round and submits the next."""
        with ExitStack() as stack:
            for client in self._clients:
                stack.enter_context(client.delivering)
            yield

    def _on_each(self, act: Callable[[EngineClient], None]) -> None:
        """A replica that has given up is left out. Raises if all have."""
        for client in self._clients:
            try:
                act(client)
            except FirstlightError:
                if all(each.failure for each in self._clients):
                    raise
