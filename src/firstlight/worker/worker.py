"""Carries out plans, each in three parts, so that a GPU need not stand idle between two.

`execute` starts the layers, `sample` starts the draws, and `collect` waits for them. A plan may be executed before
the one before it is collected, but is sampled only after: grammars and penalties then know every earlier token, and
their work on the host passes while the layers run. A burst is carried out whole.
"""

from collections.abc import Callable

from msgspec import msgpack, structs

from firstlight.config.engine_config import EngineConfig
from firstlight.kernels.interface import Kernels
from firstlight.kernels.transfers import Fence
from firstlight.parallel.group import Group
from firstlight.plan import Effort, Job, Plan, Update
from firstlight.worker.burst import Bursts
from firstlight.worker.constraint import Constraint
from firstlight.worker.pooler import Pooled
from firstlight.worker.runner import Drawing, Runner, Scoring
from firstlight.worker.sampler import Drawn, Sampler
from firstlight.worker.sampling_state import SamplingState
from firstlight.worker.scores import PendingScores
from firstlight.worker.strand import Strand


class Worker:
    def __init__(self, config: EngineConfig, kernels: Kernels, group: Group) -> None:
        self._group, self._device = group, kernels.device
        self._runner = Runner(config, kernels, group)
        self._pools = config.spec.pooling is not None
        self._sampler = Sampler(config, kernels)
        self.bursts = Bursts(config, kernels, self._runner, self._sampler, self.execute)
        self._burst_tokens = config.num_scheduler_steps
        self._states: dict[int, SamplingState] = {}
        # Of the plan that has been sampled, and not yet collected:
        self._scored: list[tuple[SamplingState, PendingScores]] = []
        self._drawn: list[Drawn] = []
        self._pooled: list[Pooled] = []
        self._fence: Fence | None = None

    def add(self, job: Job, constraint: Constraint | None) -> None:
        self._states[job.id] = SamplingState(job, constraint)

    def remove(self, job_id: int) -> None:
        """A token that is being drawn for it is dropped, even if a job with its id is added meanwhile."""
        if state := self._states.pop(job_id, None):
            state.has_ended = True
        self.bursts.forget(job_id)

    def run_burst(self, plan: Plan, may_go_on: Callable[[], bool]) -> list[Update]:
        """A job that fails after some tokens has two updates."""
        strands = [Strand(advance, self._states[advance.job_id], self._burst_tokens) for advance in plan.advances]
        return self.bursts.run(plan, strands, may_go_on)

    def execute(self, plan: Plan) -> Effort:
        """An empty plan tells the followers that none comes before the last is collected."""
        if plan.advances and (restores := self.bursts.take_restores()):
            plan = structs.replace(plan, copies=restores + plan.copies)
        if self._group.place.split.num_ranks > 1:
            self._group.tell(msgpack.encode(plan))
        if plan.is_empty:
            return Effort()
        effort = self._runner.run(plan, drawn=[each.on_device for each in self._drawn])
        for advance in plan.advances:
            if advance.spans and (failure := self._runner.encodings.failure_of(advance)):
                self._states[advance.job_id].failure = failure
        return effort

    def sample(self) -> None:
        assert self._fence is None
        for purpose, logits in self._runner.logits():
            match purpose:
                case Scoring(job_id, positions):
                    state = self._states[job_id]
                    self._scored.append((state, self._sampler.score_prompt(logits, state, positions)))
                case Drawing(job_ids) if self._pools:
                    self._pooled.append(Pooled(logits, [self._states.get(each) for each in job_ids]))
                case Drawing(job_ids):
                    self._drawn.append(self._sampler.sample(logits, [self._states.get(each) for each in job_ids]))
        self._fence = Fence(self._device)

    def collect(self) -> list[Update]:
        """An update for each job that reached its last token, and has not been removed since."""
        assert self._fence is not None
        self._fence.wait()
        for state, scores in self._scored:
            state.prompt_scores += scores.read()
        updates = [update for each in self._drawn for update in each.accept()]
        updates += [update for each in self._pooled for update in each.accept()]
        self._scored, self._drawn, self._pooled, self._fence = [], [], [], None
        return updates
