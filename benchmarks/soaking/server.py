"""A server of our own: starting it, looking at it, killing its engine, and stopping it."""

import http.client
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Self, TypeVar

import psutil
from prometheus_client.parser import text_string_to_metric_families

T = TypeVar("T")
_START_S, _PATIENCE_S = 900, 120
_BUSY = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")


class StuckError(Exception):
    """The server has exited, or has not done what it should for a long time."""


class Server:
    def __init__(self, model: str, flags: Sequence[str], log: Path) -> None:
        self.log, self.port = log, 0
        self.exit_status: int | None = None
        self.left_behind: list[int] = []
        self._command = [sys.executable, "-m", "firstlight", "serve", model, *flags, "--host=127.0.0.1", "--port=0"]

    def __enter__(self) -> Self:
        with self.log.open("w") as file:
            self._front = psutil.Popen(self._command, stdout=file, stderr=file, start_new_session=True)
        try:
            self._wait(lambda: "ready in" in self.log.read_text(), "start", _START_S)
        except BaseException:
            self.__exit__()
            raise
        self.port = int(re.findall(r"listening on http://[\d.]+:(\d+)", self.log.read_text())[0])
        return self

    def __exit__(self, *_: object) -> None:
        if self._front.poll() is None:
            self._front.terminate()
        with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            self.exit_status = int(self._front.wait(_PATIENCE_S))
        self.left_behind = [pid for pid in psutil.pids() if _session_of(pid) == self._front.pid]
        for pid in self.left_behind:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def get(self, path: str) -> tuple[int, str]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=_PATIENCE_S)) as link:
            link.request("GET", path)
            reply = link.getresponse()
            return reply.status, reply.read().decode()

    def metrics(self) -> dict[str, float]:
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return {sample.name: sample.value for family in families for sample in family.samples}

    def cpu_s(self) -> float:
        """With that of its dead engines."""
        return sum(sum(each.cpu_times()[:4]) for each in (self._front, *self._front.children(recursive=True)))

    def kill_engine(self) -> float:
        """Returns the time of the kill, once the front has started another."""
        victim, killed_at = self._engine(), time.monotonic()
        victim.kill()
        self._wait(lambda: self._engine() != victim, "start another engine")
        return killed_at

    def await_engine(self) -> None:
        self._wait(lambda: self.metrics()["firstlight:replicas_ready"] > 0, "get its new engine ready")

    def levels_at_rest(self) -> dict[str, float]:
        def is_idle() -> bool:
            metrics = self.metrics()
            return not any(metrics[name] for name in _BUSY) and self.get("/load")[1] == '{"server_load":0}'

        self._wait(is_idle, "become idle when its clients had left")
        time.sleep(0.2)  # for it to close our connections
        levels: dict[str, float] = {"processes": 1 + len(self._front.children(recursive=True))}
        for name, process in (("front", self._front), ("engine", self._engine())):
            levels[f"{name} MiB"] = round(process.memory_info().rss / 2**20, 1)
            levels[f"{name} threads"], levels[f"{name} descriptors"] = process.num_threads(), process.num_fds()
        return levels

    def _engine(self) -> psutil.Process:
        return max(self._wait(self._front.children, "have an engine"), key=psutil.Process.create_time)

    def _wait(self, condition: Callable[[], T], what: str, timeout_s: float = _PATIENCE_S) -> T:
        deadline = time.monotonic() + timeout_s
        while self._front.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, psutil.NoSuchProcess):
                if result := condition():
                    return result
            time.sleep(0.1)
        raise StuckError(f"the server did not {what}. Its log ends:\n{self.log.read_text()[-1500:]}")


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except ProcessLookupError:
        return None
