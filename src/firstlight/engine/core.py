"""The engine proper: schedule, execute, commit. Where steps overlap, each is started before the last has ended."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from firstlight.config.engine_config import EngineConfig
from firstlight.engine.messages import Stats
from firstlight.exceptions import ValidationError
from firstlight.kernels.interface import Kernels
from firstlight.parallel.group import Group
from firstlight.plan import Job, Plan, Update
from firstlight.scheduler.cache_manager import CacheManager
from firstlight.scheduler.encoding_cache import EncodingCache
from firstlight.scheduler.hybrid_cache import HybridCacheManager
from firstlight.scheduler.pacing import CPU_PACE, GPU_PACE, Pacer
from firstlight.scheduler.scheduler import Scheduler
from firstlight.scheduler.whole_prompts import WholePromptScheduler
from firstlight.worker.agreement import steps_overlap, with_agreed_block_size
from firstlight.worker.constraint import Constraint, ConstraintCompiler
from firstlight.worker.worker import Worker

_IDLE_WAIT_S = 0.02  # for a grammar, before looking for new messages


@dataclass
class _Flight:
    """A plan that has been started, and not yet collected."""

    plan: Plan
    started_at: float
    launch_s: float  # what starting it took, which is all its time on a rung that waits for the device


class Core:
    def __init__(self, config: EngineConfig, kernels: Kernels, group: Group | None = None) -> None:
        group = group or Group()
        config = with_agreed_block_size(config, kernels, group)
        step_tokens = config.max_num_batched_tokens
        manager = HybridCacheManager if config.memory.states else CacheManager
        cache = manager(config.memory, step_tokens, prefix_caching=config.enable_prefix_caching)
        self._pacer = Pacer(config.spec.break_even_context, CPU_PACE if kernels.device.type == "cpu" else GPU_PACE)
        encodings = EncodingCache(config.memory.encoding_bytes, config.memory.idle_encoding_bytes)
        self._overlaps = steps_overlap(config, kernels)
        self._scheduler = (WholePromptScheduler if config.spec.is_bidirectional else Scheduler)(
            cache,
            encodings,
            self._pacer,
            max_num_seqs=config.max_num_seqs,
            max_step_tokens=step_tokens,
            max_ahead=0 if self._overlaps else config.max_ahead,
            num_adapter_slots=config.adapters.num_slots if config.adapters else 0,
        )
        self._worker = Worker(config, kernels, group)
        self._in_flight: _Flight | None = None  # between steps, only if they overlap
        self._collected_at = 0.0
        self._encoding_s = 0.0  # in all
        self._compiler = ConstraintCompiler(config)
        self._background = ThreadPoolExecutor(1)
        self._compiling: dict[int, tuple[Job, Future[Constraint]]] = {}  # in the order they will finish
        self._started_at: dict[int, float] = {}
        self._num_computed_tokens = 0

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work or bool(self._compiling) or self._in_flight is not None

    def add(self, job: Job) -> None:
        if job.sampling.grammar is None and job.sampling.thinking is None:
            self._admit(job, None)
        else:
            self._compiling[job.id] = job, self._background.submit(self._compiler.build, job)

    def remove(self, job_id: int) -> None:
        if compiling := self._compiling.pop(job_id, None):
            compiling[1].cancel()
        self._scheduler.remove(job_id)
        self._worker.remove(job_id)
        self._started_at.pop(job_id, None)

    def step(
        self, announce: Callable[[list[int]], None] = lambda job_ids: None, may_go_on: Callable[[], bool] = lambda: True
    ) -> list[Update]:
        """Starts a plan, and returns its updates or, if steps overlap, those of the plan before.

        `announce` hears the jobs of both, before any work. `may_go_on` is asked between the passes of a burst.
        """
        failures = self._admit_compiled()
        plan, earlier = self._scheduler.schedule(), self._in_flight
        if plan.is_empty and earlier is None:
            return failures
        announce(list(dict.fromkeys(plan.job_ids + (earlier.plan.job_ids if earlier else []))))
        if plan.is_burst:
            return failures + self._commit(plan, self._run_burst(plan, may_go_on))
        flight = self._execute(plan)
        if not self._overlaps:
            self._worker.sample()
            return failures + self._commit(plan, self._collect(flight))
        updates = self._commit(plan, self._collect(earlier) if earlier else [])
        self._in_flight = None
        if not plan.is_empty:
            self._worker.sample()
            self._in_flight = flight
        return failures + updates

    def _clock(self) -> float:
        """It stands still while an encoder works, which is paced apart."""
        return time.monotonic() - self._encoding_s

    def _execute(self, plan: Plan) -> _Flight:
        now, start = time.monotonic(), self._clock()
        effort = self._worker.execute(plan)
        self._encoding_s += effort.seconds
        self._pacer.observe_encoder(effort)
        for encoding_id in effort.spoiled:
            self._scheduler.spoil(encoding_id)
        self._num_computed_tokens += sum(len(advance.token_ids) for advance in plan.advances)
        for job_id in plan.job_ids:
            self._started_at.setdefault(job_id, now)
        return _Flight(plan, start, self._clock() - start)

    def _run_burst(self, plan: Plan, may_go_on: Callable[[], bool]) -> list[Update]:
        for job_id in plan.job_ids:
            self._started_at.setdefault(job_id, time.monotonic())
        updates = self._worker.run_burst(plan, may_go_on)
        self._num_computed_tokens += sum(len(update.token_ids) for update in updates)
        return updates

    def _collect(self, flight: _Flight) -> list[Update]:
        updates = self._worker.collect()
        began_at, self._collected_at = max(flight.started_at, self._collected_at), self._clock()
        self._pacer.observe(flight.plan, max(flight.launch_s, self._collected_at - began_at))
        return updates

    def _commit(self, plan: Plan, updates: list[Update]) -> list[Update]:
        self._scheduler.commit(plan, updates)
        for update in updates:
            update.started_at = self._started_at[update.job_id]
            if update.finish_reason:
                self.remove(update.job_id)
        return updates

    def _admit(self, job: Job, constraint: Constraint | None) -> None:
        self._scheduler.add(job)
        self._worker.add(job, constraint)

    def _admit_compiled(self) -> list[Update]:
        """Returns an update for each job whose grammar did not compile."""
        failures = []
        while self._compiling:
            job, future = next(iter(self._compiling.values()))
            if not wait([future], timeout=0 if self._scheduler.has_work else _IDLE_WAIT_S).done:
                break
            del self._compiling[job.id]
            if (error := future.exception()) is None:
                self._admit(job, future.result())
            else:
                refused = isinstance(error, ValidationError)
                failures.append(Update(job.id, finish_reason="error", error=str(error), refused=refused))
        return failures

    def stats(self) -> Stats:
        scheduler = self._scheduler
        return Stats(
            num_running=len(scheduler.running),
            kv_usage=scheduler.cache.usage,
            num_preemptions=scheduler.num_preemptions,
            num_computed_tokens=self._num_computed_tokens,
            drafts=self._worker.bursts.draft_counts,
            running_adapters=scheduler.adapter_slots.running,
            waiting_adapters=scheduler.adapter_slots.waiting,
        )
