"""Picks the fastest rung that runs here and gives the right numbers."""

import logging
import os
from collections.abc import Collection
from functools import partial
from typing import Protocol

import torch

from firstlight.config.engine_config import EngineConfig
from firstlight.config.host import KERNELS_VARIABLE
from firstlight.diagnose.out_of_memory import says_out_of_memory
from firstlight.exceptions import InstallationError, OptionError
from firstlight.extras import pip_install
from firstlight.kernels.cpu.library import load_library
from firstlight.kernels.cpu.native import NativeKernels
from firstlight.kernels.interface import Kernels
from firstlight.kernels.reference import TorchKernels
from firstlight.kernels.rung import Gap, Rung
from firstlight.kernels.self_test import self_test
from firstlight.log import logger, quote

_REBUILD = f"install g++, then run `{pip_install('--force-reinstall', '--no-deps', '.')}` in a clone of firstlight"
_TORCH_COST = "it generates several times slower, and batching changes its rounding"


class Witness(Protocol):
    """Hears of a rung before it is tried, since trying can kill the process."""

    def trying(self, rung: str) -> None: ...

    def tested(self, rung: str, problem: str | None, runs_here: bool = True) -> None: ...


def usable_rungs(config: EngineConfig | None = None) -> list[str]:
    """The rungs that this rank can try, fastest first. Without a config, this CPU's."""
    return [rung.name for rung in _ladder(config) if isinstance(rung, Rung)]


def select_kernels(config: EngineConfig, struck_out: Collection[str], witness: Witness) -> Kernels:
    ladder = _ladder(config)
    if forced := os.environ.get(KERNELS_VARIABLE):
        ladder = [_find(forced, ladder)]
    for rung in (rung for rung in ladder if rung.name not in struck_out):
        if isinstance(rung, Gap):
            _pass_over(rung, strict=config.strict_kernels)
        elif kernels := _try(rung, config, witness):
            if rung.warning:
                logger.warning("%s", rung.warning)
            return kernels
    raise InstallationError(
        "no kernels work here, not even plain PyTorch's",
        hint="reinstall torch, and run `firstlight doctor`",
    )


def survey(config: EngineConfig, skipped: Collection[str], witness: Witness) -> None:
    """Tries every rung, fastest first."""
    for rung in (rung for rung in _ladder(config) if rung.name not in skipped):
        if isinstance(rung, Rung):
            _try(rung, config, witness)
        elif rung.fix:  # it ought to run here
            witness.tested(rung.name, f"{rung.reason}; {rung.fix}")
        else:
            witness.tested(rung.name, rung.reason, runs_here=False)


def _ladder(config: EngineConfig | None) -> list[Rung | Gap]:
    if config is not None and config.seat.gpu is not None:
        from firstlight.kernels.cuda.rungs import gpu_ladder

        return gpu_ladder(config)
    return _cpu_ladder(config.num_threads if config else 1)


def _cpu_ladder(num_threads: int) -> list[Rung | Gap]:
    ladder: list[Rung | Gap]
    try:
        library, warning = load_library(), f"running on plain PyTorch: {_TORCH_COST}"
    except (OSError, AttributeError) as error:  # the second: a library of another version
        absent = str(error).endswith("kernels.so: cannot open shared object file: No such file or directory")
        reason = "the C++ kernels were not built" if absent else f"the C++ kernels cannot be loaded ({error})"
        ladder, warning = [Gap("C++", reason, f"plain PyTorch runs: {_TORCH_COST}", is_costly=True, fix=_REBUILD)], None
    else:
        ladder = [
            Rung(name, partial(NativeKernels, library, name, num_threads)) if library.runs_here(name) else Gap(name)
            for name in library.rungs
        ]
    if os.environ.get(KERNELS_VARIABLE) == "operators":  # a GPU's rung, which a CPU gets only by asking
        from firstlight.kernels.cuda.operators import OperatorKernels

        ladder.append(Rung(OperatorKernels.name, OperatorKernels))
    return [*ladder, Rung(TorchKernels.name, TorchKernels, warning)]


def _find(forced: str, ladder: list[Rung | Gap]) -> Rung:
    found = next((rung for rung in ladder if rung.name == forced), None)
    if not isinstance(found, Rung):
        raise OptionError(
            f"{KERNELS_VARIABLE} is {quote(forced)}, which is not a kernel rung that runs here",
            note=found.reason if found else None,
            hint=f"unset it, or choose one of {', '.join(rung.name for rung in ladder if isinstance(rung, Rung))}",
        )
    return found


def _pass_over(gap: Gap, *, strict: bool) -> None:
    if gap.fix and strict:
        raise InstallationError(f"{gap.reason}, and `--strict-kernels` forbids a fallback", hint=gap.fix)
    if gap.instead:
        fix = f". To get them, {gap.fix}" if gap.fix else ""
        logger.log(logging.WARNING if gap.is_costly else logging.INFO, "%s, so %s%s", gap.reason, gap.instead, fix)


def _try(rung: Rung, config: EngineConfig, witness: Witness) -> Kernels | None:
    witness.trying(rung.name)
    try:
        torch.set_num_threads(1)  # torch's threads would fight the C++ kernels' own
        if not isinstance(kernels := rung.open(), NativeKernels):
            torch.set_num_threads(config.num_threads)
        self_test(kernels, config)
        if config.speculation and config.speculation.draft and config.place.is_leader:
            self_test(kernels, config.speculation.draft)
    except Exception as error:
        if says_out_of_memory(repr(error)):  # no fault of the rung's
            raise
        witness.tested(rung.name, str(error).partition("\n")[0] or type(error).__name__)
        return None
    witness.tested(rung.name, None)
    return kernels
