"""Seats ranks on the GPUs or the CPU, without torch. A GPU that cannot be used is never passed over in silence."""

import importlib.util
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from firstlight.config.cpu_seats import cpu_seats
from firstlight.config.host import Memory, find_memory
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Gpu, Seat
from firstlight.diagnose.catalogue import kinds
from firstlight.diagnose.preflight import gpus as preflight
from firstlight.diagnose.preflight.blame import blame
from firstlight.diagnose.preflight.finding import Finding, fail
from firstlight.diagnose.preflight.interpreter import Interpreter, ask
from firstlight.diagnose.preflight.programs import Runner, printable
from firstlight.exceptions import FirstlightError, InstallationError, OptionError, ResourceError
from firstlight.log import logger

_TIMEOUT_S = 60  # without persistence mode, the driver takes several seconds to wake each card
_MOST_RANKS = 1024
_MOST_TENANTS = 5
_HOST_BYTES = 3 * 2**30  # left to our processes, with CUDA's libraries, by a GPU that shares their memory. An estimate
_TAKEN = {2: "its memory is full", 46: "another process has it exclusively"}  # by CUresult


def find_seats(options: EngineOptions) -> list[Seat]:
    """For every rank of every replica, one replica after another."""
    if (count := options.data_parallel_size * options.split.num_ranks) > _MOST_RANKS:
        raise OptionError(
            f"the parallel sizes make {count} ranks, and one machine runs at most {_MOST_RANKS}",
            hint="lower them, or span machines with `--distributed-executor-backend ray`",
            kind="bad-parallel-size",
        )
    return gpu_seats(options.device, count) or cpu_seats(count)


def gpu_seats(device: str, count: int | None = None, root: Path = Path("/")) -> list[Seat] | None:
    """On the first `count` GPUs that CUDA shows this process, or on all."""
    if device == "cpu" or (device == "auto" and not _is_given_a_gpu(root)):
        return None
    runner = Runner(_TIMEOUT_S)
    gpus = preflight.find_gpus(runner)
    if (finding := _check_stack(gpus)).status == "fail":
        raise _refusal(finding)
    answers, outcome = ask(runner, sys.executable, "cards", str(count or sys.maxsize))
    if not outcome.ok:
        raise _refusal(blame("a process that opened the GPUs", outcome, "driver-mismatch"))
    if count is not None and len(answers["cards"]) < count:
        raise OptionError(
            f"{count} ranks need {count} GPUs, and CUDA sees {len(answers['cards'])}",
            note=f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES', 'not set')}",
            hint="lower the parallel sizes, or span machines with `--distributed-executor-backend ray`",
            kind="bad-parallel-size",
        )
    return [_seat(index, card, runner) for index, card in enumerate(answers["cards"])]


def _is_given_a_gpu(root: Path) -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):  # the usual way to ask for the CPU
        return False
    has_card = _has_nvidia_card(root)
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    if (has_card or (root / "dev/dxg").exists()) and shutil.which("nvidia-smi"):  # it makes the files; WSL has none
        return True
    if has_card:
        logger.warning(
            "running on the CPU: this machine has an NVIDIA GPU, but no /dev/nvidia0. Install its driver, or give the "
            "container `--gpus all`; `--device cpu` hides this"
        )
    return False


def _has_nvidia_card(root: Path) -> bool:
    try:
        devices = [path.parent for path in root.glob("sys/bus/pci/devices/*/vendor") if "0x10de" in path.read_text()]
        return any((device / "class").read_text().startswith("0x03") for device in devices)  # a display controller
    except OSError:
        return False


def _check_stack(gpus: preflight.Gpus) -> Finding:
    """From the card up: the kernel's driver, its library, and torch's build."""
    if not gpus.visible:
        return gpus.finding
    torch = importlib.util.find_spec("torch")
    folders = {"torch": os.path.dirname(torch.origin)} if torch and torch.origin else {}
    python = Interpreter(sys.executable, folders=folders)
    if python.torch_cuda is None:
        hint = "install PyPI's build: `pip install --force-reinstall torch`"
        return fail("no-kernel-image", "torch was built without CUDA", f"there is {gpus.finding.summary}", hint=hint)
    finding = preflight.check_driver(gpus, python)
    return replace(finding, status="fail") if "absent" in gpus.library else finding


def _refusal(finding: Finding, error_class: type[FirstlightError] = InstallationError) -> FirstlightError:
    kind = kinds().get(finding.kind or "")
    fix = finding.hint or (kind and kind.own_fix) or "run `firstlight doctor`"
    return error_class(
        f"the GPU cannot be used: {finding.summary}",
        note=printable("; ".join(finding.evidence)),
        hint=f"{fix}; or pass `--device cpu`",
        kind=finding.kind,
    )


def _seat(index: int, card: dict[str, Any], runner: Runner) -> Seat:
    tenants = tuple(map(printable, preflight.find_tenants(runner, card["uuid"])[:_MOST_TENANTS]))
    if status := card["status"]:
        summary = f"GPU {index} ({card['name']}) does not open: {_TAKEN.get(status, f'CUDA error {status}')}"
        if status not in _TAKEN:
            raise _refusal(fail("driver-mismatch", summary))
        hint = "stop what holds it, or choose another with CUDA_VISIBLE_DEVICES"
        raise _refusal(fail("gpu-memory-in-use", summary, *tenants, hint=hint), ResourceError)
    memory = Memory(card["total_bytes"], card["free_bytes"])
    if card["integrated"]:  # it uses the host's memory, of which CUDA counts cached files as taken
        host = find_memory()
        memory = Memory(host.total_bytes, max(0, host.free_bytes - _HOST_BYTES))
    return Seat(memory, num_threads=1, gpu=Gpu(index, card["name"], tenants))
