"""Runs several passes of the model for one plan in which every sequence decodes.

A pass over the weights leaves the caches cold, so each line of Python after it costs several times its usual. A burst
pays for scheduling, committing and the message to the front once, and keeps what lies between its passes short.
"""

import time
from collections.abc import Callable

from msgspec import structs

from firstlight.config.engine_config import EngineConfig
from firstlight.config.memory_plan import LOGIT_ROWS
from firstlight.kernels.interface import Kernels
from firstlight.plan import Copy, DraftCounts, Plan, Update
from firstlight.worker.pools import spare_slots
from firstlight.worker.runner import Drawing, Runner
from firstlight.worker.sampler import Sampler, accept_token
from firstlight.worker.speculation.draft_model import DraftModelSpeculator
from firstlight.worker.speculation.ngram import NgramSpeculator
from firstlight.worker.speculation.speculator import Speculator
from firstlight.worker.strand import Strand

BURST_S = 0.05  # a stream still moves 20 times a second
_NOTHING_FIRST = Plan([], [])


class Bursts:
    def __init__(
        self, config: EngineConfig, kernels: Kernels, runner: Runner, sampler: Sampler, launch: Callable[[Plan], object]
    ) -> None:
        """`launch` runs a plan's layers on every rank."""
        self._runner, self._sampler, self._launch = runner, sampler, launch
        self._speculator = _new_speculator(config, kernels)
        self._spare_slots = spare_slots(config, kernels.device)
        self._restores: list[Copy] = []

    @property
    def draft_counts(self) -> DraftCounts | None:
        return self._speculator.counts if self._speculator else None

    def forget(self, job_id: int) -> None:
        if self._speculator is not None:
            self._speculator.forget(job_id)

    def take_restores(self) -> list[Copy]:
        """They put states back to where they were before a draft that missed, ahead of the next plan's own copies."""
        restores, self._restores = self._restores, []
        return restores

    def run(self, plan: Plan, strands: list[Strand], may_go_on: Callable[[], bool]) -> list[Update]:
        """At least one pass. It ends as soon as any sequence does, whose answer and place should not wait."""
        speculator = self._speculator if self._speculator and self._speculator.has_rows_for(strands) else None
        states = [strand.state for strand in strands]
        no_drafts: list[list[int]] = [[]] * len(strands)
        is_plain = len(states) <= LOGIT_ROWS and all(state.is_plain for state in states)
        repeater, is_staged = self._runner.repeater if is_plain else None, False
        now = time.perf_counter()
        deadline = now + BURST_S
        while True:
            drafts, num_passes = speculator.propose(strands) if speculator else no_drafts, 1
            if repeater is None or any(drafts):
                self._pass_and_roll_back(plan, strands, drafts)
                is_staged = False
            else:
                if not is_staged:
                    self._runner.stage(_next_pass(plan, strands, drafts, self.take_restores() + plan.copies))
                most = min(strand.num_passes_left for strand in strands)
                passes = repeater.run(states, min(most, speculator.rest) if speculator else most, deadline, may_go_on)
                for token_ids in passes:
                    for strand, token_id in zip(strands, token_ids, strict=True):
                        strand.take(accept_token(strand.state, token_id, None))
                is_staged, num_passes = True, len(passes)
            if speculator:
                speculator.observe(strands, drafts, num_passes)
            began, now, plan = now, time.perf_counter(), _NOTHING_FIRST
            if (
                now + (now - began) / num_passes > deadline
                or any(each.has_ended for each in strands)
                or not may_go_on()
            ):
                return [update for strand in strands for update in strand.updates()]

    def _pass_and_roll_back(self, plan: Plan, strands: list[Strand], drafts: list[list[int]]) -> None:
        """Keys and values of a draft that missed are just overwritten later. A recurrent state has to be put back.

        The tokens that did hold are then computed again, in one pass with the next.
        """
        spare_slots, saved = iter(self._spare_slots), []
        for strand, draft in zip(strands, drafts, strict=True):
            if draft and strand.slot is not None:
                saved.append((strand, len(strand.update.token_ids), draft, Copy(None, strand.slot, next(spare_slots))))
        self._launch(_next_pass(plan, strands, drafts, plan.copies + [copy for *_, copy in saved]))
        self._draw(strands, drafts)
        for strand, before, draft, copy in saved:
            if (num_drawn := len(strand.update.token_ids) - before) <= len(draft):
                self._restores.append(Copy(None, copy.target, copy.source))
                strand.update.num_rolled_back, strand.has_ended = num_drawn, True

    def _draw(self, strands: list[Strand], drafts: list[list[int]]) -> None:
        """Draws each token as plain decoding would. The next row counts only if that token is the one it was given."""
        on_course = {each.state.job.id: (each, iter(draft)) for each, draft in zip(strands, drafts, strict=True)}
        for purpose, logits in self._runner.logits():
            assert isinstance(purpose, Drawing)
            states = [on_course[job_id][0].state if job_id in on_course else None for job_id in purpose.job_ids]
            for drawn in self._sampler.sample_now(logits, states) if any(states) else ():
                strand, draft = on_course[drawn.job_id]
                strand.take(drawn)
                if strand.is_stopped or drawn.token_ids[0] != next(draft, None):
                    del on_course[drawn.job_id]


def _next_pass(plan: Plan, strands: list[Strand], drafts: list[list[int]], copies: list[Copy]) -> Plan:
    """With whatever else the plan wants done before it computes."""
    advances = [strand.next_advance(draft) for strand, draft in zip(strands, drafts, strict=True)]
    return structs.replace(plan, copies=copies, advances=advances)


def _new_speculator(config: EngineConfig, kernels: Kernels) -> Speculator | None:
    if config.speculation is None:
        return None
    return NgramSpeculator(config) if config.speculation.draft is None else DraftModelSpeculator(config, kernels)
