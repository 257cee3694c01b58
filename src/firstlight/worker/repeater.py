"""A CPU's decode pass as one native call: layers, logits and draws, with each token left as the next pass's input."""

import math
import time
from array import array
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from firstlight import progress
from firstlight.config.engine_config import EngineConfig
from firstlight.config.memory_plan import LOGIT_ROWS
from firstlight.kernels.interface import ALL_MASKED, NOT_FINITE, Draw, Forward, Kernels
from firstlight.worker.inputs import Inputs
from firstlight.worker.sampling_state import SamplingState


class Repeater:
    """For the only rank, and up to LOGIT_ROWS sequences whose sampling is plain."""

    def __init__(self, config: EngineConfig, kernels: Kernels, inputs: Inputs, logits_of: Forward) -> None:
        """`logits_of` runs the whole model, and can be recorded."""
        self._inputs = inputs
        self._pass_s = 0.001  # the latest
        draws, num_token_ids = torch.zeros(LOGIT_ROWS, len(Draw._fields), dtype=torch.float64), config.vocabulary.size
        self._draws = draws.numpy().reshape(-1).data

        def forward(rows: int) -> Tensor:
            logits = logits_of(rows)
            if num_token_ids < logits.shape[1]:
                kernels.call_out(_rule_out, logits[:, num_token_ids:])
            kernels.draw_into(logits, draws[:rows], inputs.token_ids[:rows])
            return logits

        self._pass = kernels.record(forward, min(LOGIT_ROWS, config.max_num_batched_tokens))

    def run(
        self, states: Sequence[SamplingState], most: int, deadline: float, may_go_on: Callable[[], bool]
    ) -> list[list[int]]:
        """From inputs with a row for each state, which it leaves ready for another pass. Returns each pass's tokens.

        It ends at a token that may stop a sequence, or if one more pass would miss the deadline. The states are not
        told of their tokens: in this loop, every line costs.
        """
        rows, passes, now = len(states), [], time.perf_counter()
        if (left_s := deadline - now) < most * self._pass_s:
            most = max(1, int(left_s / self._pass_s))
        # Made now for every pass, while the code for it is in the caches.
        planned = [array("d", chain.from_iterable(state.draw(ahead) for state in states)) for ahead in range(most)]
        draws = self._draws[: len(planned[0])]
        ends = {NOT_FINITE, ALL_MASKED}.union(*(state.sampling.stop_token_ids for state in states))
        progress.tick()
        for each in planned:
            draws[:] = each
            self._pass(rows)
            passes.append(token_ids := self._inputs.move_on(rows))
            began, now = now, time.perf_counter()
            if 2 * now - began > deadline or not ends.isdisjoint(token_ids) or not may_go_on():
                break
        self._pass_s = now - began
        return passes


def _rule_out(logits: Tensor) -> None:
    logits.fill_(-math.inf)
