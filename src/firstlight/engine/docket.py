"""One replica's unfinished jobs, and which of them its engine may have now."""

from collections.abc import Callable, Iterable

from firstlight.config.engine_config import EngineConfig
from firstlight.engine.adapters import SentAdapters
from firstlight.engine.death import Death
from firstlight.engine.jobs import Bans, Held, new_canary
from firstlight.engine.messages import Submit
from firstlight.engine.recovery import Recovery
from firstlight.plan import Update


class Docket:
    """It sends nothing itself, and takes no lock: its client does both."""

    def __init__(self, recovery: Recovery, bans: Bans, end_trial: Callable[[], object]) -> None:
        """`end_trial` is called when a job leaves for whose sake the engine is on a slower rung."""
        self.held: dict[int, Held] = {}
        self.canary_id: int | None = None
        self._recovery, self._bans, self._end_trial = recovery, bans, end_trial
        self._unsent: dict[int, Held] = {}  # those held that the current engine does not have
        self._parked: dict[int, Held] | None = None  # during a sleep, the jobs that have come since it began
        self._adapters = SentAdapters()

    @property
    def num_jobs(self) -> int:
        return len(self.held) + len(self._parked or ())

    def add(self, jobs: Iterable[Held]) -> None:
        """One that has output, such as a beam's next round, belongs to a request from before any sleep."""
        for held in jobs:
            if self._parked is None or held.output:
                self.held[held.job.id] = self._unsent[held.job.id] = held
            else:
                self._parked[held.job.id] = held

    def add_canary(self, job_id: int, config: EngineConfig) -> None:
        if self.canary_id not in self.held:
            self.canary_id, self.held[job_id] = job_id, new_canary(job_id, config)

    def park_newcomers(self) -> None:
        self._parked = self._parked or {}

    def unpark(self) -> None:
        parked, self._parked = self._parked or {}, None
        self.add(parked.values())

    def meet_new_engine(self, config: EngineConfig) -> None:
        self._adapters = SentAdapters(config.adapters.num_kept if config.adapters else 0)
        self._unsent = self.held.copy()

    def next_submit(self) -> Submit | None:
        """Every job that the engine lacks, or only the one that is on probation. Those that are banned fail here."""
        banned = [(job_id, error) for job_id, held in self._unsent.items() if (error := self._bans.error_for(held.job))]
        for job_id, error in banned:
            self.fail(job_id, error)
        if probation := self._recovery.probation:
            first = self._unsent.pop(probation[0], None)
            jobs = [first.resumed(self._recovery.tokens_owed(probation[0]))] if first else []
        else:
            jobs, self._unsent = [held.resumed() for held in self._unsent.values()], {}
        return Submit.of(*self._adapters.shorten(jobs, (held.job for held in self.held.values()))) if jobs else None

    def record(self, held: Held, update: Update) -> bool:
        """True if the job has ended or passed its probation, so that there may be more to submit."""
        held.take(update)
        finished = update.finish_reason is not None
        passed = self._recovery.made_tokens(update.job_id, len(update.token_ids), finished=finished)
        if finished:
            self.drop(update.job_id)
        elif passed:
            self._unsent[update.job_id] = held
        return finished or passed

    def is_sent(self, job_id: int) -> bool:
        return job_id in self.held and job_id not in self._unsent

    def suspects(self, death: Death, working_on: list[int]) -> set[int]:
        sent = list(filter(self.is_sent, self.held))
        suspects = set(working_on or sent).intersection(sent)
        if death.is_own and not death.may_be_kernels:  # grammars are compiled before their job is in any step
            suspects |= {job_id for job_id in sent if self.held[job_id].may_be_compiling}
        return suspects

    def drop(self, job_id: int) -> Held | None:
        """Its listener is not told."""
        if job_id not in self.held:
            return (self._parked or {}).pop(job_id, None)
        self._unsent.pop(job_id, None)
        if self._recovery.forget(job_id):
            self._end_trial()
        return self.held.pop(job_id)

    def fail(self, job_id: int, error: str) -> None:
        if held := self.drop(job_id):
            held.fail(error)

    def take_all(self) -> list[Held]:
        """For when no engine will run them. The canary is nobody's, and is left out."""
        jobs = [held for job_id, held in (self.held | (self._parked or {})).items() if job_id != self.canary_id]
        self.held, self._unsent, self._parked = {}, {}, None
        return jobs
