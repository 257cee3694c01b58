"""The engine as the front sees it: one or more replicas, each supervised by a client of its own."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial

from msgspec import structs

from firstlight.config.engine_config import EngineConfig
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Seat
from firstlight.config.source import Source
from firstlight.engine.client import EngineClient, Shared
from firstlight.engine.jobs import Held, Listener
from firstlight.engine.messages import Stats
from firstlight.engine.routing import Router
from firstlight.engine.sites import Site, describe_seats, open_site
from firstlight.engine.sleep import Sleep
from firstlight.exceptions import EngineError, FirstlightError
from firstlight.log import logger
from firstlight.plan import Job, Update
from firstlight.startup import Startup

_FIRST_RETRY_S, _LONGEST_RETRY_S = 30, 900  # for a replica that has given up while others serve


def open_engine(options: EngineOptions) -> "Replicas":
    """Returns at once, with processes importing torch or joining a cluster while the caller finds the model."""
    return Replicas(open_site(options), options.data_parallel_size)


class Replicas:
    """Safe to call from any thread. Listeners are called on the clients' own, and must not block.

    All replicas must start. After that the engine lasts as long as any one does: one that gives up hands its jobs to
    the others, which resume them as a restart would, and is tried again from time to time.
    """

    def __init__(self, site: Site, count: int) -> None:
        self._shared = Shared()
        self.startup = self._shared.startup  # it follows the first replica
        self.on_step: Callable[[int, Stats, Stats], None] | None = None  # takes a replica, its figures before and after
        self.failure: FirstlightError | None = None  # once set, the engine is finished
        self.clients: list[EngineClient] = []
        self.sleep = Sleep(self.clients)
        self._site = site
        self._era = ""  # a salt on all prompts since the prefix cache was last reset
        self._owner = os.getpid()
        self._lock = threading.Lock()  # clients call back under locks of their own, so none is called under this
        self._router = Router(count, 0)
        self._seats: list[Seat] = []
        self._configs: list[EngineConfig] = []
        self._lives = [0] * count  # each client's restarts, when the router last looked
        self._revivals: dict[int, EngineClient] = {}
        self._num_past_restarts = 0
        self._has_started = False
        self._closed = threading.Event()
        try:
            for index in range(count):
                self.clients.append(self._new_client(index, is_shown=index == 0))
        except BaseException:
            self.close()
            raise

    def claim_seats(self, sources: Sequence[Source]) -> list[Seat]:
        self._seats = self._site.claim_seats(sources)
        return self._seats

    def check_import(self) -> None:
        for client in self.clients:
            client.check_import()

    def start(self, config: EngineConfig) -> None:
        """After `claim_seats`. Returns when every replica has generated a token."""
        size, memory = len(config.seats), config.memory
        firsts = range(0, len(self._seats), size)
        self._configs = [structs.replace(config, seats=tuple(self._seats[first : first + size])) for first in firsts]
        cache_tokens = max(
            memory.max_model_len, *(pool.max_idle_blocks * memory.block_size for pool in memory.pools), 0
        )
        self._router = Router(len(self.clients), cache_tokens if config.enable_prefix_caching else 0)
        with suppress(FirstlightError):  # it is kept in `failure`, and a replica that fails closes the rest
            for client, own in zip(self.clients, self._configs, strict=True):
                client.begin(own)
            for client in self.clients:
                client.await_start()
        with self._lock:
            self._has_started = not any(client.failure for client in self.clients)
        if not self._has_started:
            raise copy(self._why_finished())

    def describe(self) -> str:
        rungs = " and ".join(dict.fromkeys(str(client.rung) for client in self.clients))
        return f"the {rungs} kernels on {self.describe_hardware()}"

    def describe_hardware(self) -> str:
        return describe_seats(self._seats, self._configs[0].place.split)

    @property
    def num_restarts(self) -> int:
        return self._num_past_restarts + sum(client.num_restarts for client in self.clients)

    def new_id(self) -> int:
        return next(self._shared.ids)

    def submit(self, requests: Iterable[Sequence[tuple[Job, Listener]]]) -> list[int]:
        """Returns each request's replica. A request's jobs share their prompt, and so go together."""
        if os.getpid() != self._owner:
            raise EngineError("the engine belongs to the process that started it, not to a fork of it")
        chosen, held = [], []
        for given in requests:
            request = [(self._salted(job), listener) for job, listener in given] if self._era else given
            with self._lock:
                if not (candidates := self._candidates()):
                    raise copy(self._why_finished())
                chosen.append(self._router.route([job for job, _ in request], candidates))
            held += [Held(job, partial(self._on_update, listener), job.output.copy()) for job, listener in request]
        self._hand_out(held)
        return chosen

    def abort(self, job_ids: Iterable[int]) -> None:
        """The jobs' listeners hear no more."""
        by_replica = defaultdict(list)
        with self._lock:
            for job_id in job_ids:
                if (replica := self._router.finished(job_id)) is not None:
                    by_replica[replica].append(job_id)
        for replica, live in by_replica.items():
            self.clients[replica].abort(live)

    def reset_prefix_cache(self) -> None:
        """No later job finds what an earlier one has cached. Those blocks are evicted as any that nobody asks for."""
        self._era = os.urandom(16).hex()

    def close(self, reason: str = "the engine has been closed") -> None:
        if os.getpid() != self._owner:
            return
        self.failure = self.failure or EngineError(reason)
        self._closed.set()
        for client in [*self._revivals.copy().values(), *self.clients]:
            client.close(self.failure.message)
        self._site.close()

    def _salted(self, job: Job) -> Job:
        return structs.replace(job, cache_salt=self._era + ("" if job.cache_salt is None else f":{job.cache_salt}"))

    def _new_client(self, index: int, *, is_shown: bool = False) -> EngineClient:
        shared = self._shared
        if not is_shown:
            shared = replace(shared, startup=Startup())
            shared.startup.enter("ready")  # from then on it says nothing
        name = f"replica {index}" if len(self._lives) > 1 else ""
        client = EngineClient(self._site.launcher(index), name=name, shared=shared)
        client.on_step = partial(self._on_step, index)
        client.on_failure = partial(self._on_failure, index, client)
        return client

    def _candidates(self) -> list[int]:
        """One that is restarting gets requests only if all are."""
        for index, client in enumerate(self.clients):
            if self._lives[index] != (life := client.num_restarts):
                self._lives[index] = life
                self._router.lost_cache(index)
        alive = [index for index, client in enumerate(self.clients) if not (self.failure or client.failure)]
        return [index for index in alive if self.clients[index].is_ready] or alive

    def _why_finished(self) -> FirstlightError:
        return self.failure or next(client.failure for client in self.clients if client.failure)

    def _hand_out(self, jobs: list[Held]) -> None:
        by_replica = defaultdict(list)
        for held in jobs:
            if (replica := self._router.replica_of(held.job.id)) is not None:
                by_replica[replica].append(held)
        for replica, batch in by_replica.items():
            client = self.clients[replica]
            try:
                client.adopt(batch)
            except FirstlightError:  # it has just given up
                self._move(batch)
            else:
                if aborted := [held.job.id for held in batch if self._router.replica_of(held.job.id) is None]:
                    client.abort(aborted)  # on their way

    def _move(self, jobs: list[Held]) -> None:
        with self._lock:
            candidates = self._candidates()
            failure = None if candidates else self._why_finished()
            for held in jobs:
                if candidates and self._router.replica_of(held.job.id) is not None:
                    self._router.route([held.job], candidates)
        if failure is None:
            return self._hand_out(jobs)
        for held in jobs:
            held.fail(str(failure))
        return None

    def _on_update(self, listener: Listener, update: Update) -> None:
        with self._lock:
            if (replica := self._router.replica_of(update.job_id)) is None:
                return
            self._router.made_token(update.job_id)
            if update.finish_reason is not None:
                self._router.finished(update.job_id)
        if update.started_at is not None:
            update.started_at += self._site.clock_lag_s(replica)
        listener(update)

    def _on_step(self, index: int, before: Stats, after: Stats) -> None:
        if self.on_step is not None:
            self.on_step(index, before, after)

    def _on_failure(self, index: int, client: EngineClient, orphans: list[Held]) -> None:
        with self._lock:
            if client is not self.clients[index]:  # a revival
                return
            num_left = sum(each.failure is None for each in self.clients) if self._has_started else 0
            if not num_left:
                self.failure = self.failure or client.failure
        if self.failure is not None:
            self.close()
        else:
            line = "%s\nthe other replicas (%d) take its %d sequences, and it will be tried again"
            logger.error(line, client.failure, num_left, len(orphans))
            threading.Thread(target=self._revive, args=(index,), daemon=True).start()
        self._move(orphans)

    def _revive(self, index: int) -> None:
        delay_s = _FIRST_RETRY_S
        while not self._closed.wait(delay_s):
            delay_s = min(2 * delay_s, _LONGEST_RETRY_S)
            if self.sleep.is_sleeping:
                continue
            try:
                client = self._revivals[index] = self._new_client(index)
                if self._closed.is_set():
                    return client.close()
                client.start(self._configs[index])
            except FirstlightError as error:
                if not self._closed.is_set():
                    logger.warning("%s; trying again in %d s", error.message, delay_s)
                continue
            with self.sleep.lock:
                if self.sleep.is_sleeping:
                    client.close()
                elif self._install(index, client):
                    return logger.info("replica %d serves again", index)
        return None

    def _install(self, index: int, client: EngineClient) -> bool:
        with self._lock:
            if client.failure is not None:
                return False
            self._num_past_restarts += self.clients[index].num_restarts + 1
            self.clients[index] = client
            self._router.lost_cache(index)
        return True
