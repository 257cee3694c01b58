"""A GPU's ladder: which of its rungs this rank can try, and why not the others."""

import importlib.util
from dataclasses import replace

import torch

from firstlight.config.engine_config import EngineConfig
from firstlight.config.host import count_threads
from firstlight.extras import how_to_install
from firstlight.kernels.costs import INSTEAD_OF
from firstlight.kernels.cuda.compiled import CompiledKernels, variants_for
from firstlight.kernels.cuda.driver import Driver
from firstlight.kernels.cuda.jit import JitLauncher
from firstlight.kernels.cuda.launching import CARDS, LaunchError
from firstlight.kernels.cuda.operators import OperatorKernels
from firstlight.kernels.cuda.pack import PackLauncher, find_pack
from firstlight.kernels.reference import TorchKernels
from firstlight.kernels.rung import Gap, Rung


def gpu_ladder(config: EngineConfig) -> list[Rung | Gap]:
    return [
        *_compiled_rungs(config),
        Rung(OperatorKernels.name, lambda: OperatorKernels(config.device)),
        Rung(TorchKernels.name, lambda: TorchKernels(config.device)),
    ]


def _compiled_rungs(config: EngineConfig) -> tuple[Rung | Gap, Rung | Gap]:
    try:
        driver = Driver(torch.device(config.device).index or 0)
    except LaunchError as error:
        return _neither(str(error))
    if (capability := driver.card.capability) < min(CARDS):
        return _neither(f"our kernels need compute capability {min(CARDS) / 10}, and this GPU has {capability / 10}")
    pack = _pack_rung(config, driver)
    if importlib.util.find_spec("triton"):
        launcher = JitLauncher(driver.card, max(1, count_threads() // len(config.seats)), config.stall_timeout_s)
        return pack, Rung("triton", lambda: CompiledKernels("triton", launcher, config.device))
    gap = Gap("triton", "Triton is not installed", INSTEAD_OF["triton"], is_costly=True)
    if isinstance(pack, Rung):
        return pack, gap
    reason = f"{pack.reason}, and Triton is not there to compile our kernels"
    return replace(pack, instead=None), replace(gap, reason=reason, fix=how_to_install("triton"))


def _neither(reason: str) -> tuple[Gap, Gap]:
    return Gap("pack", reason), Gap("triton", reason, INSTEAD_OF["triton"], is_costly=True)


def _pack_rung(config: EngineConfig, driver: Driver) -> Rung | Gap:
    try:
        pack = find_pack(driver.card, driver.cuda_major)
        pack.check_holds(variants_for(config, pack.card))
    except LaunchError as error:
        return Gap("pack", str(error), INSTEAD_OF["pack"])
    return Rung("pack", lambda: CompiledKernels("pack", PackLauncher(pack, driver), config.device))
