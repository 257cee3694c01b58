"""The phases of a start: which one is on, how far it has come, and how long each took."""

import logging
import sys
import threading
import time
from typing import Any, Literal

from firstlight.log import format_bytes, logger, logs_as_json

Phase = Literal["checking", "downloading", "importing", "self-testing", "loading", "warming-up", "ready"]
_LINE_INTERVAL_S = 5  # where no terminal can show a bar


class Startup:
    """One thread at a time moves it on. Any may read it."""

    def __init__(self) -> None:
        self.phase: Phase = "checking"
        self.progress: float | None = None  # from 0 to 1, in the phases that can be measured
        self.seconds: dict[Phase, float] = {}  # of the phases that are over
        self._began = self._phase_began = time.monotonic()
        self._bar: Bar | None = None

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began

    def enter(self, phase: Phase) -> None:
        """Once ready, it stays so: an engine that is replaced holds requests up, and refuses none."""
        if self.phase in (phase, "ready"):
            return
        self.close()
        now = time.monotonic()
        self.seconds[self.phase] = self.seconds.get(self.phase, 0) + now - self._phase_began
        self.phase, self.progress, self._phase_began = phase, None, now

    def advance(self, phase: Phase, done_bytes: int, total_bytes: int) -> None:
        self.enter(phase)
        if self.phase != phase or not total_bytes:
            return
        first, self.progress = self.progress is None, min(1.0, done_bytes / total_bytes)
        bar = self._bar = self._bar or Bar(phase, total_bytes)
        bar.total = total_bytes
        bar.show(done_bytes, now=first and phase == "downloading")

    def describe_times(self) -> str:
        return ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in self.seconds.copy().items())

    def close(self) -> None:
        """Ends the bar's line."""
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()


class Bar:
    """Progress: a bar on a terminal, and elsewhere a line in the log from time to time."""

    def __init__(self, label: str, total: int, done: int = 0, *, unit: str | None = None) -> None:
        """Without a unit it counts bytes."""
        self.total = total
        self._label, self._unit = label, unit
        self._shown_at = time.monotonic()
        self._drawn = _draw(label, total, done, unit) if _has_terminal() else None

    def show(self, done: int, *, now: bool = False) -> None:
        done = min(done, self.total)
        if self._drawn is not None:
            self._drawn.update(done - self._drawn.n)
        elif now or time.monotonic() - self._shown_at >= _LINE_INTERVAL_S:
            self._shown_at = time.monotonic()
            bar = ("#" * (20 * done // self.total)).ljust(20)
            whole = f"{self.total} {self._unit}s" if self._unit else format_bytes(self.total)
            logger.info("%s [%s] %d%% of %s", self._label, bar, 100 * done // self.total, whole)

    def make_room(self) -> None:
        """For a line of the log."""
        if self._drawn is not None:
            self._drawn.clear()

    def close(self) -> None:
        if self._drawn is not None:
            self._drawn.close()


def _has_terminal() -> bool:
    return logger.isEnabledFor(logging.INFO) and not logs_as_json() and bool(sys.stderr) and sys.stderr.isatty()


def _draw(label: str, total: int, done: int, unit: str | None) -> Any:
    from tqdm import tqdm

    class Drawn(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0

    Drawn.set_lock(threading.RLock())  # tqdm's own is a semaphore in /dev/shm
    scale: dict[str, Any] = {"unit": unit} if unit else {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    return Drawn(desc=label, total=total, initial=done, dynamic_ncols=True, **scale)
