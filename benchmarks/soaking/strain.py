"""The run, in rounds: all users start at once, the engine is killed, they go on, and the server comes to rest."""

import http.client
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from soaking.client import Exchange, send
from soaking.mix import draw
from soaking.server import Server, StuckError

_DOUBLE_KILL_EVERY = 5  # rounds
_PROBE_S = 0.5


@dataclass(frozen=True)
class Load:
    rounds: int
    round_s: float
    kills: bool
    users: int
    think_s: float  # the mean
    context: int
    seed: int


@dataclass
class History:
    exchanges: list[Exchange] = field(default_factory=list)
    killed_at: list[float] = field(default_factory=list)
    restart_s: list[float] = field(default_factory=list)  # from a kill until the next engine is ready
    levels: list[dict[str, float]] = field(default_factory=list)  # after each round
    probes: list[int | str] = field(default_factory=list)  # what /health answered
    metrics: dict[str, float] = field(default_factory=dict)  # at the end
    elapsed_s: float = 0.0
    cpu_s: float = 0.0
    stuck: str | None = None

    def met_a_kill(self, exchange: Exchange) -> bool:
        return any(exchange.began_at < moment < exchange.ended_at for moment in self.killed_at)


def strain(server: Server, load: Load) -> History:
    history, began_at, cpu_before = History(), time.monotonic(), server.cpu_s()
    try:
        for number in range(load.rounds):
            _Round(server, load, history, number).run(ends_at=began_at + (number + 1) * load.round_s)
            history.levels.append(server.levels_at_rest())
            history.elapsed_s, history.cpu_s = time.monotonic() - began_at, server.cpu_s() - cpu_before
            print(f"round {number + 1}: {len(history.exchanges)} requests, {history.levels[-1]}", flush=True)
        history.metrics = server.metrics()
    except StuckError as error:
        history.stuck = str(error)
    return history


class _Round:
    def __init__(self, server: Server, load: Load, history: History, number: int) -> None:
        self._server, self._load, self._history, self._number = server, load, history, number
        self._name = f"{load.seed} {number}"
        self._is_over = threading.Event()

    def run(self, ends_at: float) -> None:
        with ThreadPoolExecutor(self._load.users + 1) as pool:
            tasks = [pool.submit(self._probe), *(pool.submit(self._use, user) for user in range(self._load.users))]
            try:
                if self._load.kills:
                    self._kill()
                time.sleep(max(0, ends_at - time.monotonic()))
            finally:
                self._is_over.set()
        for task in tasks:
            task.result()

    def _use(self, user: int) -> None:
        rng = random.Random(f"{self._name} {user}")
        for turn in itertools.count():
            case = draw(f"{self._name} {user} {turn}", self._load.context)
            self._history.exchanges.append(send(self._server.port, case))
            if self._is_over.wait(rng.expovariate(1) * self._load.think_s):
                return

    def _probe(self) -> None:
        while not self._is_over.wait(_PROBE_S):
            try:
                self._history.probes.append(self._server.get("/health")[0])
            except (OSError, http.client.HTTPException) as error:
                self._history.probes.append(repr(error))

    def _kill(self) -> None:
        """Early in the round, while most users are waiting for their first answer."""
        rng, killed_at = random.Random(self._name), self._history.killed_at
        time.sleep(rng.uniform(0.1, 1) * min(3, self._load.round_s / 4))
        killed_at.append(self._server.kill_engine())
        if (self._number + 1) % _DOUBLE_KILL_EVERY == 0:  # its successor too, while that starts
            time.sleep(rng.uniform(0, 1.5))
            killed_at.append(self._server.kill_engine())
        self._server.await_engine()
        self._history.restart_s.append(time.monotonic() - killed_at[-1])
