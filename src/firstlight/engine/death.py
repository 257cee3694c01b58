"""How a rank's process ended, and what that says about who is to blame."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from firstlight import exceptions
from firstlight.diagnose.out_of_memory import says_out_of_gpu_memory, says_out_of_memory
from firstlight.diagnose.report import diagnosed
from firstlight.engine.launcher import Exit
from firstlight.engine.messages import Failed
from firstlight.exceptions import FirstlightError
from firstlight.log import printable
from firstlight.parallel.errors import PeerLostError
from firstlight.startup import Phase

# "crash" and "stall" are the engine's own doing. The others are not, and never strike out a rung.
Cause = Literal["crash", "stall", "memory", "outside"]
_FAULTS = (signal.SIGILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)
_KERNEL_FRAME = os.path.join("", "firstlight", "kernels", "")
_PEER_FRAMES = (
    os.path.join("", "firstlight", "parallel", ""),
    os.path.join("", "firstlight", "worker", "agreement.py"),
)
_CUDA_FRAME = os.path.join("", "torch", "cuda", "")
_OUTERMOST_FRAME = "in _run_module_as_main"  # of the main thread, whose stack is dumped last
# A GPU reports a kernel's fault at some later wait, so the stack says nothing of where it was.
_GPU_FAULTS = ("CUDA error", "CUDA_ERROR", "Triton Error", "illegal memory access", "OutOfResources")
_LINK_FIX = (
    "across machines, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface that joins them, and let any port "
    "through on it; between GPUs, run again with NCCL_DEBUG=INFO and read the first WARN line of the report"
)


class Stand(IntEnum):
    """Where a rank is found when all have stalled, from the most to blame to the least."""

    STOPPED = 0
    STUCK = 1
    FOR_GPU = 2  # which may be waiting for another's in turn
    FOR_PEERS = 3


@dataclass(frozen=True)
class Death:
    cause: Cause
    summary: str  # completes "the engine died: ..."
    phase: Phase = "ready"
    rung: str | None = None
    output: str = ""  # the end of its standard error, with the stack at which it died
    error: FirstlightError | None = None  # where the engine itself said what is wrong
    raised: bool = False  # it died of an exception
    between_ranks: bool = False  # none was at fault, and they could not reach each other

    @property
    def is_own(self) -> bool:
        return self.cause in ("crash", "stall")

    @property
    def may_be_kernels(self) -> bool:
        """False if it died of something else, or its stack shows it somewhere else."""
        _, current, below = self.output.rpartition("Current thread")  # absent if a kernel's own thread crashed
        stack = below.partition("\n\n")[0] if current and self.cause == "crash" else self.output
        on_gpu = any(sign in self.output for sign in _GPU_FAULTS) or (self.cause == "stall" and _CUDA_FRAME in stack)
        in_kernel = on_gpu or _KERNEL_FRAME in stack or 'File "' not in stack
        return self.is_own and self.error is None and in_kernel

    def as_error(self, error: FirstlightError) -> FirstlightError:
        """Adds the kind and the fix that the catalogue has for this death."""
        if self.cause == "memory" and says_out_of_gpu_memory(self.summary + self.output):
            return diagnosed(error, kind_id="cuda-oom")
        if self.between_ranks:
            error.kind, error.hint = "nccl-failure", _LINK_FIX
            return error
        if self.cause == "memory" or (self.cause == "outside" and "SIGKILL" in self.summary):
            return diagnosed(error, kind_id="host-oom")
        return diagnosed(error, self.output)


@dataclass
class Signs:
    """What was seen of a process, gathered while it runs."""

    name: str | None = None  # unless it is the engine's only one
    phase: Phase = "importing"
    rung: str | None = None
    output: bytes = b""
    failed: Failed | None = None
    stacks: bytes = b""  # its output since the stall
    was_stopped: bool = False
    stalled_s: float | None = None
    stalled_with: list[str] = field(default_factory=list)  # ranks that look just as guilty

    @property
    def has_answered(self) -> bool:
        return self.was_stopped or _OUTERMOST_FRAME.encode() in self.stacks

    @property
    def stand(self) -> Stand:
        if self.was_stopped:
            return Stand.STOPPED
        stack = self.stacks.decode(errors="replace").rpartition("(most recent call first):\n")[2]
        if any(frame in stack for frame in _PEER_FRAMES):
            return Stand.FOR_PEERS
        return Stand.FOR_GPU if _CUDA_FRAME in stack.partition("\n")[0] else Stand.STUCK

    def is_bereaved(self, ending: Exit) -> bool:
        """Whether another rank's death could have caused this one. A library may abort where it finds a peer gone."""
        return self.failed.error_class == PeerLostError.__name__ if self.failed else ending.status == -signal.SIGABRT

    def read(self, ending: Exit) -> Death:
        output, failed, error = self.output.decode(errors="replace"), self.failed, None
        if failed and isinstance(own := getattr(exceptions, failed.error_class, None), type):
            note = "; ".join(filter(None, (self.name and f"on {self.name}", failed.note))) or None
            error = own(failed.message, note=note, hint=failed.hint)
            error.kind = failed.kind
        cause, summary = self._cause(ending, output)
        is_stranded = self.stand == Stand.FOR_PEERS if self.stalled_s is not None else failed is not None
        between_ranks = cause == "outside" and is_stranded and not ending.lost
        return Death(cause, printable(summary), self.phase, self.rung, output, error, failed is not None, between_ranks)

    def _cause(self, ending: Exit, output: str) -> tuple[Cause, str]:
        it, status = self.name or "it", ending.status
        if ending.lost:
            return "outside", f"{it} was lost: {ending.lost}"
        if self.stalled_s is not None:
            them = " and ".join((it, *self.stalled_with))
            if self.stand == Stand.STOPPED:
                return "outside", f"something stopped {them} for {self.stalled_s:g} s"
            if self.stand == Stand.FOR_PEERS and self.name:  # the network's doing, more often than not
                return "outside", f"the ranks waited for each other for {self.stalled_s:g} s"
            if self.stand == Stand.FOR_GPU and self.name:
                return "stall", f"{them} waited {self.stalled_s:g} s for a GPU, which may be waiting for another"
            return "stall", f"{them} made no progress for {self.stalled_s:g} s"
        if failed := self.failed:
            text = f"{failed.error_class}: {failed.message}".removesuffix(": ")[:300]
            if says_out_of_memory(text):
                return "memory", f"{it} ran out of memory ({text})"
            if self.is_bereaved(ending):
                return "outside", f"{it} was cut off: {failed.message[:300]}"
            return "crash", f"{it} raised {text}"
        if status >= 0:
            last = output.strip().rpartition("\n")[2][:200]
            return "crash", f"{it} exited with status {status}" + (f" after `{last}`" if last else "")
        if -status == signal.SIGKILL:
            if ending.oom_killed:
                return "memory", f"the kernel killed {it} for want of memory"
            return "outside", f"{it} was killed by SIGKILL, perhaps for want of memory"
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        return "crash" if -status in _FAULTS else "outside", f"{it} was ended by {name} ({signal.strsignal(-status)})"


def blame(suspects: Sequence[tuple[Signs, Exit]]) -> Death:
    """Of ranks that ended or stalled at about the same time, the one that brought the others down. Else the first."""
    signs, ending = min(suspects, key=lambda each: (each[0].stand, each[0].is_bereaved(each[1])))
    if signs.stalled_s is not None:
        signs.stalled_with = [
            each.name or "" for each, _ in suspects if each is not signs and each.stand == signs.stand
        ]
    return signs.read(ending)
