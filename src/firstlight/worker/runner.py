"""Turns a plan into one flat batch and runs the model on it. Every rank has one, and makes the same calls of it."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from firstlight import progress
from firstlight.config.engine_config import EngineConfig
from firstlight.config.memory_plan import LOGIT_ROWS
from firstlight.kernels.graphs import Work
from firstlight.kernels.interface import Forward, Kernels, Sequences
from firstlight.kernels.transfers import upload
from firstlight.parallel.group import Group
from firstlight.plan import PLACEHOLDER, Effort, Plan
from firstlight.worker.adapters import Adapters
from firstlight.worker.building import build_model
from firstlight.worker.decode_graphs import DecodeGraphs
from firstlight.worker.encodings import Encodings
from firstlight.worker.inputs import Inputs
from firstlight.worker.pools import Pools
from firstlight.worker.repeater import Repeater


class Scoring(NamedTuple):
    """Rows that score these tokens of a job's prompt."""

    job_id: int
    positions: range


class Drawing(NamedTuple):
    """Rows that each yield a job's next token."""

    job_ids: list[int]


class Runner:
    """Owns the model, its pools and its inputs. It waits for a GPU only to time an encoder."""

    def __init__(self, config: EngineConfig, kernels: Kernels, group: Group) -> None:
        self._group, self._device = group, kernels.device
        self._inputs = Inputs(config, kernels.device)
        self._adapters = Adapters(config.adapters, self._inputs.adapter_slots)
        self._model = build_model(config, kernels, group, self._adapters.attach)
        self.encodings = Encodings(self._model)
        self._takes_media = config.spec.encoder is not None and group.place.is_first_stage
        self._pools = Pools(config, kernels.device)
        self._selected = torch.empty(LOGIT_ROWS, config.spec.hidden_size, device=kernels.device)
        self._plan = Plan([], [])  # the latest
        self._hidden = self._selected[:0]  # the final state of each of its rows

        self._body: Forward = self._run_body
        self._head: Forward = self._run_head
        if not config.enforce_eager:
            self._body = kernels.record(self._run_body, config.max_num_batched_tokens)
            if group.place.is_last_stage:
                self._head = kernels.record(self._run_head, LOGIT_ROWS)
        self._graphs = DecodeGraphs(config, kernels, group, self._prepare_graph)
        self.repeater: Repeater | None = None
        is_recorded = self._body != self._run_body and self._head != self._run_head
        if is_recorded and group.place.split.num_ranks == 1 and config.max_ahead and not config.spec.pooling:
            self.repeater = Repeater(config, kernels, self._inputs, lambda rows: self._model.logits(self._body(rows)))

    def run(self, plan: Plan, *, drawn: Sequence[Tensor] = ()) -> Effort:
        """Runs the encoder and the layers. The leader brings the tokens drawn for the plan before, in order."""
        progress.tick()
        effort = self.encodings.work(plan)
        if plan.advances:
            self._hidden = self._stage(plan, drawn)()
        self._plan = plan
        return effort

    def logits(self) -> Iterator[tuple[Scoring | Drawing, Tensor]]:
        """For the rows of the latest plan that need them, LOGIT_ROWS at a time. Each is valid until the next."""
        if not self._group.place.is_last_stage:
            return
        if any(advance.num_drafts for advance in self._plan.advances):
            yield from self._logits_of_drafts()
            return
        last_rows, job_ids, end = [], [], 0
        for advance in self._plan.advances:
            shift, end = advance.start + 1 - end, end + len(advance.token_ids)  # from a row to the position it predicts
            scored = range(end - advance.samples - advance.num_scored, end - advance.samples)
            for first in scored[::LOGIT_ROWS]:
                rows = range(first, min(first + LOGIT_ROWS, scored.stop))
                yield Scoring(advance.job_id, range(rows.start + shift, rows.stop + shift)), self._logits_of(rows)
            if advance.samples:
                last_rows.append(end - 1)
                job_ids.append(advance.job_id)
        for first in range(0, len(job_ids), LOGIT_ROWS):
            yield Drawing(job_ids[first : first + LOGIT_ROWS]), self._logits_of(last_rows[first : first + LOGIT_ROWS])

    def stage(self, plan: Plan) -> None:
        """All that `run` does before the layers, for the repeater to go on from."""
        self.encodings.work(plan)
        self._stage(plan, ())

    def _logits_of_drafts(self) -> Iterator[tuple[Drawing, Tensor]]:
        """Every sequence's first row, then every second, and so on. There are LOGIT_ROWS at most."""
        advances = self._plan.advances
        starts = list(accumulate((len(advance.token_ids) for advance in advances), initial=0))
        depths = range(1 + max(advance.num_drafts for advance in advances))
        layers = [[index for index, each in enumerate(advances) if each.num_drafts >= depth] for depth in depths]
        logits = self._logits_of([starts[index] + depth for depth in depths for index in layers[depth]])
        for layer, part in zip(layers, logits.split(list(map(len, layers))), strict=True):
            yield Drawing([advances[index].job_id for index in layer]), part

    def _stage(self, plan: Plan, drawn: Sequence[Tensor]) -> Work:
        """Returns what runs the layers."""
        for copy in plan.copies:
            self._pools.copy(copy)
        for load in plan.adapter_loads:
            self._adapters.load(load)
        size, replay = self._graphs.find(plan) or (0, None)
        rows = self._inputs.fill(plan.advances + [self._pools.padding] * (size - len(plan.advances)))
        self._fill_placeholders(plan, drawn)
        self.encodings.place(plan.advances)
        return replay or partial(self._body, rows)

    def _logits_of(self, rows: Sequence[int]) -> Tensor:
        torch.index_select(self._hidden, 0, upload(rows, self._device, np.int64), out=self._selected[: len(rows)])
        return self._head(len(rows))

    def _fill_placeholders(self, plan: Plan, drawn: Sequence[Tensor]) -> None:
        rows, job_ids, row = [], [], 0
        for advance in plan.advances:
            if advance.token_ids[0] == PLACEHOLDER:
                rows.append(row)
                job_ids.append(advance.job_id)
            row += len(advance.token_ids)
        if not rows:
            return
        index_of = {each.job_id: i for i, each in enumerate(each for each in self._plan.advances if each.samples)}
        tokens = torch.cat(list(drawn)) if drawn else self._inputs.token_ids.new_empty(len(index_of))
        self._group.share(tokens)
        self._inputs.fill_in(rows, tokens, [index_of[job_id] for job_id in job_ids])

    def _prepare_graph(self, rows: int) -> Work:
        self._inputs.fill([self._pools.padding] * rows)
        return lambda: self._run_layers(rows, self._inputs.any_sequences(rows))

    def _run_body(self, rows: int) -> Tensor:
        return self._run_layers(rows, self._inputs.sequences())

    def _run_layers(self, rows: int, sequences: Sequences | None) -> Tensor:
        step = self._pools.step(self._inputs, rows, sequences, self.encodings.attended)
        x = self._model.embed(self._inputs.token_ids[:rows])
        if self._takes_media:
            self._model.backend.kernels.call_out(self.encodings.splice, x)
        return self._model.forward(x, step)

    def _run_head(self, rows: int) -> Tensor:
        head = self._model.pooled if self._model.spec.pooling else self._model.logits
        return head(self._selected[:rows])
