"""Supervises one replica's engine from the front: starts it, follows it, and replaces it when it dies."""

import itertools
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field

from firstlight.config.engine_config import EngineConfig
from firstlight.config.host import KERNELS_VARIABLE
from firstlight.engine.agreement import Overruled
from firstlight.engine.death import Death
from firstlight.engine.docket import Docket
from firstlight.engine.jobs import Bans, Held, Listener
from firstlight.engine.launcher import Launcher, LocalLauncher, cannot_start
from firstlight.engine.messages import Abort, Entered, Notice, Pause, Pulse, Ready, Stats, Stepped, Tested, Working
from firstlight.engine.ranks import Ranks
from firstlight.engine.recovery import Recovery, give_up
from firstlight.exceptions import EngineError, FirstlightError
from firstlight.log import logger
from firstlight.plan import Job, Update
from firstlight.startup import Startup


@dataclass(frozen=True)
class Shared:
    """What the clients of several replicas have in common."""

    ids: Iterator[int] = field(default_factory=itertools.count)
    bans: Bans = field(default_factory=Bans)
    notices: set[str] = field(default_factory=set)  # from starts, which each rank and each new engine would repeat
    startup: Startup = field(default_factory=Startup)


class EngineClient:
    """Safe to call from any thread. Listeners are called on the client's own, and must not block."""

    def __init__(self, launcher: Launcher | None = None, *, name: str = "", shared: Shared | None = None) -> None:
        """Starts the ranks at once, so that they import torch while the caller prepares its config."""
        self._shared = shared or Shared()
        self.startup = self._shared.startup
        self.stats = Stats()
        self.on_step: Callable[[Stats, Stats], None] | None = None  # takes the figures before and after
        self.on_failure: Callable[[list[Held]], None] | None = None  # takes the jobs that would otherwise fail with it
        self.rung: str | None = None
        self.is_ready = False  # and not being replaced
        self.num_restarts = 0
        self.failure: FirstlightError | None = None  # once set, the client is finished
        self.delivering = threading.Lock()  # held while listeners hear of a step. It is taken before `_lock`
        self._launcher = launcher or LocalLauncher()
        self._prefix = f"{name}: " if name else ""
        self._lock = threading.RLock()  # keeps the jobs in step with what the current engine was sent
        self._is_paused = False
        self._may_live = threading.Event()  # cleared while a sleep keeps the engine's processes away
        self._may_live.set()
        self._recovery = Recovery(self._prefix)
        self._docket = Docket(self._recovery, self._shared.bans, self._retire)
        self._deaths: deque[Death] = deque(maxlen=10)
        self._retired: Ranks | None = None  # an engine that we ended on purpose
        self._released: Ranks | None = None  # one that we ended for a sleep
        self._settled = threading.Event()  # ready, or failed
        self._supervisor: threading.Thread | None = None
        self._ranks = Ranks(self._launcher if self._launcher.head_start else None)

    def check_import(self) -> None:
        """Before `start`: raises if torch cannot be imported, so that nobody sits through a download to learn that."""
        with self._lock:
            self._raise_failure()
            if self._ranks.has_ended:
                while self._ranks.receive():
                    pass
                self._deaths.append(death := self._ranks.bury())
                try:
                    self._recovery.died(death, (), time.monotonic())
                except FirstlightError as error:
                    raise self._with_history(error) from None
                self._ranks = Ranks(self._launcher)

    def start(self, config: EngineConfig) -> None:
        """Returns when the model has generated a token."""
        self.begin(config)
        self.await_start()

    def begin(self, config: EngineConfig) -> None:
        """Returns at once."""
        with self._lock:
            self._raise_failure()
            forced = KERNELS_VARIABLE if os.environ.get(KERNELS_VARIABLE) else None
            self._recovery.pinned_by = "`--strict-kernels`" if config.strict_kernels else forced
            self.startup.enter("importing")
            self._supervisor = threading.Thread(target=self._supervise, args=(config,), daemon=True)
            try:
                return self._supervisor.start()
            except RuntimeError as error:
                failure = cannot_start(error)
        return self._give_up(failure)

    def await_start(self) -> None:
        self._settled.wait()
        self._raise_failure()

    @property
    def num_held(self) -> int:
        return self._docket.num_jobs

    @property
    def is_busy(self) -> bool:
        """With jobs other than those that wait for a sleep to end."""
        return bool(self._docket.held) and self.failure is None

    @property
    def skipped_rungs(self) -> list[str]:
        return self._recovery.rungs_to_skip

    def new_id(self) -> int:
        return next(self._shared.ids)

    def submit(self, jobs: Iterable[tuple[Job, Listener]]) -> None:
        """Jobs submitted together reach the scheduler together."""
        self.adopt(Held(job, listener) for job, listener in jobs)

    def adopt(self, jobs: Iterable[Held]) -> None:
        """They go on from their output so far."""
        with self._lock:
            self._raise_failure()
            self._docket.add(jobs)
            self._dispatch()

    def abort(self, job_ids: Iterable[int]) -> None:
        """The jobs' listeners hear no more."""
        job_ids = list(job_ids)
        with self._lock:
            if sent := list(filter(self._docket.is_sent, job_ids)):
                self._ranks.send(Abort(sent))
            for job_id in job_ids:
                self._docket.drop(job_id)
            self._dispatch()

    def hold_back(self) -> None:
        """Begins a sleep: new requests wait for `resume`."""
        with self._lock:
            self._raise_failure()
            self._docket.park_newcomers()

    def fail_all(self, error: str) -> None:
        """After `hold_back`: ends the jobs from before it. Under `delivering`, so that nothing follows that update."""
        with self._lock:
            ended = self._docket.held.copy()
            self.abort(ended)
        for held in ended.values():
            held.fail(error)

    def pause(self, *, is_paused: bool = True) -> None:
        with self._lock:
            self._is_paused = is_paused
            self._ranks.send(Pause(is_paused))
            self._dispatch()

    def release(self) -> None:
        """Ends the engine's processes until `resume`. The jobs stay here."""
        with self._lock:
            self._raise_failure()
            self._may_live.clear()
            self._settled.clear()
            self.is_ready = False
            self._released = ranks = self._retire()
        ranks.wait()

    def resume(self) -> None:
        """Ends a sleep, and returns at once."""
        with self._lock:
            self._raise_failure()
            self._docket.unpark()
            self._may_live.set()
            self.pause(is_paused=False)

    def close(self, reason: str = "the engine has been closed") -> None:
        self.failure = self.failure or EngineError(reason)
        with self._lock:
            self._may_live.set()
            ranks = self._ranks
            ranks.kill()
            if self._supervisor is None:
                ranks.close()
        ranks.wait()
        self.startup.close()

    def _raise_failure(self) -> None:
        if self.failure is not None:
            raise copy(self.failure)

    def _dispatch(self) -> None:
        if submit := self._docket.next_submit():
            self._ranks.send(submit)
        self._ranks.has_jobs = bool(self._docket.held) and not self._is_paused

    def _retire(self) -> Ranks:
        self._retired = self._ranks
        self._ranks.kill()
        return self._ranks

    def _supervise(self, config: EngineConfig) -> None:
        try:
            self._launch(config, respawn=not self._launcher.head_start)
            while True:
                working_on = self._follow(config)
                self.is_ready = False
                death = self._ranks.bury()
                with self._lock:
                    self._raise_failure()
                    if self._ranks is not self._retired:
                        self._judge(death, working_on, config)
                    self.stats = Stats()
                    self.num_restarts += self._ranks is not self._released
                self._may_live.wait()
                self._raise_failure()
                self._launch(config, respawn=True)
        except FirstlightError as error:
            self._give_up(error)
        except Exception as error:
            failure = EngineError(f"the engine's supervisor failed: {error!r}", hint="report this as an issue")
            failure.details = traceback.format_exc()
            self._give_up(failure)

    def _launch(self, config: EngineConfig, *, respawn: bool) -> None:
        self.startup.enter("importing")
        configs = self._launcher.prepare(config)  # outside the lock: it may be waiting for a machine
        with self._lock:
            self._raise_failure()
            if respawn:
                self._ranks = Ranks(self._launcher)
            self._ranks.start(configs, self._recovery.rungs_to_skip, self._recovery.bad_links)
            if not self._may_live.is_set():  # a sleep began during `prepare`
                self._released = self._retire()
            if self._is_paused:
                self._ranks.send(Pause(True))
            self._docket.meet_new_engine(config)
            self._dispatch()

    def _give_up(self, error: FirstlightError) -> None:
        heir = None if self.failure else self.on_failure  # a client that was closed hands nothing on
        error.message = self._prefix + error.message
        self.is_ready, self.failure = False, self.failure or self._with_history(error)
        self.close()
        self._ranks.close()
        with self._lock:
            orphans = self._docket.take_all()
        if heir is not None:
            heir(orphans)
        else:
            for held in orphans:
                held.fail(str(self.failure))
        self._settled.set()

    def _with_history(self, error: FirstlightError) -> FirstlightError:
        for death in self._deaths:
            rung = f" on the {death.rung} rung" if death.rung else ""
            error.details += f"\nThe engine died while {death.phase}{rung}: {death.summary}\n{death.output}"
        return error

    def _follow(self, config: EngineConfig) -> list[int]:
        """Until the engine dies. Returns the jobs that it was working on."""
        working_on: list[int] = []
        total_bytes = config.weights.stored_bytes
        while message := self._ranks.receive():
            match message:
                case Stepped(updates, stats):
                    self._note(stats)
                    with self.delivering:
                        self._deliver(updates)
                case Working(job_ids, stats):
                    working_on = job_ids
                    self._note(stats)
                case Pulse(loaded_bytes) if self.startup.phase == "loading":
                    self.startup.advance("loading", loaded_bytes, total_bytes)
                case Notice(level, text) if text not in self._shared.notices:
                    logger.log(level, "%s", text)
                    if not self.is_ready:
                        self._shared.notices.add(text)
                case Entered(phase):
                    self.startup.enter(phase)
                case Tested(rung, problem) if problem is not None:
                    self._recovery.strike_out(rung, "failed their self-test", problem)
                case Overruled(rung, reason, is_told):
                    self._recovery.strike_out(rung, "do not run on every rank", reason, is_told=is_told)
                case Ready(rung, stats):
                    self._became_ready(rung, stats)
        return working_on

    def _became_ready(self, rung: str, stats: Stats) -> None:
        with self._lock:
            if self._ranks is not self._retired:
                self.rung, self.stats, self.is_ready = rung, stats, True
                self._recovery.became_ready(time.monotonic())
                self._settled.set()

    def _note(self, stats: Stats) -> None:
        before, self.stats = self.stats, stats
        if self.on_step is not None:
            self.on_step(before, stats)

    def _judge(self, death: Death, working_on: list[int], config: EngineConfig) -> None:
        self._deaths.append(death)
        docket = self._docket
        if (culprit := self._recovery.died(death, docket.suspects(death, working_on), time.monotonic())) is not None:
            self._condemn(culprit, death)
        elif not self._recovery.has_told_of(death):
            resuming = f" to resume {len(docket.held)} sequences" if docket.held else ""
            logger.warning("%sthe engine died (%s); starting another%s", self._prefix, death.summary, resuming)
        if working_on and death.cause != "outside":
            docket.add_canary(self.new_id(), config)

    def _condemn(self, job_id: int, death: Death) -> None:
        if job_id == self._docket.canary_id:
            raise give_up("the engine dies on every request, even a plain one of our own", death)
        held = self._docket.held[job_id]
        size = f"{len(held.job.prompt)} prompt and {len(held.output)} output tokens"
        line = f"a request of {size} keeps killing the engine, and fails alone: {death.summary}"
        logger.warning("%s%s", self._prefix, line)
        error = f"this request kills the engine each time that it runs: {death.summary}"
        self._shared.bans.add(held, error)
        self._docket.fail(job_id, error)

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            with self._lock:
                if (held := self._docket.held.get(update.job_id)) is None:  # aborted while its step ran
                    continue
                if self._docket.record(held, update):
                    self._dispatch()
            held.listener(update)
