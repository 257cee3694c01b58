"""A CUDA graph for each of a few sizes of decode step. A step is padded to the next of them."""

from bisect import bisect_left
from collections.abc import Callable

from firstlight import progress
from firstlight.config.engine_config import EngineConfig
from firstlight.exceptions import InstallationError
from firstlight.kernels.graphs import CaptureFailed, Recorder, Work
from firstlight.kernels.interface import Kernels
from firstlight.log import logger, printable
from firstlight.parallel.group import Group
from firstlight.plan import Plan
from firstlight.worker.agreement import largest

# Each costs two passes at the start. A step beyond the last is long enough to hide the launches of the next.
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)


def sizes_for(max_num_seqs: int) -> list[int]:
    return sorted({min(size, max_num_seqs) for size in _SIZES})


class DecodeGraphs:
    """All ranks have the same graphs, or none: their collectives must match in size, and in being captured."""

    def __init__(self, config: EngineConfig, kernels: Kernels, group: Group, prepare: Callable[[int], Work]) -> None:
        """`prepare` fills the inputs with so many rows of padding, and returns the work of a step of that size."""
        self._config, self._device, self._group = config, kernels.device, group
        self._replays: dict[int, Work] = {}
        # An encoder that is attended to gives each sequence a context of its own, which no graph can follow.
        is_eager = config.enforce_eager or (config.spec.encoder is not None and config.spec.encoder.is_attended_to)
        is_eager |= config.spec.pooling is not None  # which never decodes
        if kernels.device.type != "cpu" and not is_eager and self._can_capture(kernels):
            recorder = Recorder(kernels.device)
            self._replays = self._capture_all(recorder, prepare)
            recorder.tidy()
        self._sizes = sorted(self._replays)

    def find(self, plan: Plan) -> tuple[int, Work] | None:
        """The smallest graph that serves the plan, and its count of rows."""
        index = bisect_left(self._sizes, len(plan.advances))
        if index == len(self._sizes) or any(len(each.token_ids) > 1 or each.spans for each in plan.advances):
            return None
        return self._sizes[index], self._replays[self._sizes[index]]

    def _can_capture(self, kernels: Kernels) -> bool:
        if (operation := kernels.needs_host(self._config)) is not None:
            logger.warning(
                "the %s kernels wait for the GPU in %s, so decoding runs without CUDA graphs, slower",
                kernels.name,
                operation,
            )
        return self._holds_everywhere(operation is None)

    def _capture_all(self, recorder: Recorder, prepare: Callable[[int], Work]) -> dict[int, Work]:
        replays = {}
        for size in reversed(sizes_for(self._config.max_num_seqs)):  # the smaller fit in the memory of the larger
            try:
                replays[size] = recorder.capture(prepare(size))
            except CaptureFailed as failure:
                self._report(printable(str(failure)))
            progress.tick()
            if not self._holds_everywhere(size in replays):
                return {}
        return replays

    def _report(self, evidence: str) -> None:
        if self._config.strict_kernels:
            raise InstallationError(
                "a CUDA graph cannot be captured, and `--strict-kernels` forbids a fallback",
                note=evidence,
                hint="pass `--enforce-eager` to decode without graphs",
            )
        logger.warning("a CUDA graph cannot be captured, so decoding runs without any, slower: %s", evidence)

    def _holds_everywhere(self, holds: bool) -> bool:
        return not largest(self._group, self._device, not holds)
