"""One life of an engine: its ranks start together, speak as one, and end together when any of them does."""

import selectors
import signal
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import get_args

from firstlight.config.engine_config import EngineConfig
from firstlight.engine.agreement import Agreement, Overruled
from firstlight.engine.death import Death, blame
from firstlight.engine.launcher import Exit, Launcher
from firstlight.engine.messages import (
    Abort,
    Entered,
    Notice,
    Pause,
    Picked,
    Post,
    Probe,
    Pulse,
    Ready,
    Start,
    Submit,
    Tested,
    ToFront,
    Verdict,
    Working,
)
from firstlight.engine.rank import Rank
from firstlight.engine.watchdog import Watchdog
from firstlight.startup import Phase

_STACK_DUMP_S = 2
_EXIT_S = 5  # for a rank that has hung up to end by itself
_KILL_S = 30  # for the kernel to take back a killed rank's memory


class Ranks:
    """One thread receives and buries. Any may send and kill."""

    def __init__(self, launcher: Launcher | None) -> None:
        """Spawns them all at once. Without a launcher it is an engine that has never lived."""
        self.has_jobs = False  # set by the owner: progress is due
        self.members: list[Rank] = []
        self._leader: Rank | None = None
        self._agreement = Agreement(0, [])
        self._logged: defaultdict[int, str] = defaultdict(str)  # what each rank logged while it picked a rung
        self._pending: deque[ToFront | Overruled] = deque()
        self._selector = selectors.PollSelector()
        self._listening = False
        self._owes_answer = False  # to an abort, which may have been of the very job that it is stuck in
        self._suspects: list[Rank] = []  # those that ended, or stalled, before we ended the rest
        self._is_doomed = False  # from then on, a rank's end is our doing
        self._watchdog = Watchdog(self._progress, self._patience_s, self._end_stall)
        if launcher is None:
            self._watchdog.stop()
            return
        try:
            for index in range(launcher.num_ranks):
                self.members.append(rank := Rank(launcher.spawn(index), index, is_alone=launcher.num_ranks == 1))
                self._selector.register(rank.child.connection, selectors.EVENT_READ, rank)
        except BaseException:
            self.close()
            raise

    def start(self, configs: Sequence[EngineConfig], struck_out: list[str], bad_links: Sequence[str] = ()) -> None:
        self._agreement = Agreement(len(configs), struck_out)
        for rank, config in zip(self.members, configs, strict=True):
            rank.seat(config)
            rank.send(Start(config, struck_out, tuple(bad_links)))
        self._leader = self.members[configs[0].place.split.leader]

    def probe(self, config: EngineConfig, skipped: list[str]) -> None:
        (rank,) = self.members
        rank.seat(config)
        rank.send(Probe(config, skipped))

    def send(self, message: Submit | Abort | Pause) -> None:
        self._owes_answer |= isinstance(message, Abort)
        if self._leader is not None:
            self._leader.send(message)

    def receive(self) -> ToFront | Overruled | None:
        """None once a rank has died or stalled, and all that was said before has been returned."""
        self._listening = True
        while not self._pending and self._selector.get_map():
            self._read()
        self._listening = False
        return self._pending.popleft() if self._pending else None

    @property
    def has_ended(self) -> bool:
        return any(rank.child.wait(0) for rank in self.members)

    def kill(self) -> None:
        """Without waiting."""
        self._is_doomed = True
        for rank in self.members:
            rank.kill()

    def wait(self) -> None:
        for rank in self.members:
            rank.child.wait(_KILL_S)

    def close(self) -> None:
        self._watchdog.stop()
        self.kill()
        self.wait()
        for rank in self.members:
            rank.close()

    def bury(self) -> Death:
        """Once `receive` has returned None: cleans up, and says how the engine ended."""
        self._watchdog.stop()
        for rank in self._suspects:
            rank.child.wait(_EXIT_S)
        self.kill()
        exits = {rank: rank.child.wait(_KILL_S) or Exit(-signal.SIGKILL) for rank in self.members}
        for rank in self.members:
            rank.close()
        lost = [rank for rank in self.members if exits[rank].lost]  # which explains any other end
        return blame([(rank.signs, exits[rank]) for rank in lost or self._suspects or self.members])

    def _read(self) -> None:
        was_doomed = self._is_doomed
        is_ending = bool(self._suspects) and not was_doomed
        events = self._selector.select(0 if is_ending else _KILL_S)
        if is_ending and not events:  # all who went by themselves are known
            self._is_doomed = True
            for rank in self.members:
                if rank not in self._suspects:
                    rank.kill()
        elif was_doomed and not events:  # stuck inside a driver, where even SIGKILL has to wait
            self._selector.close()
        for key, _ in events:
            if (messages := key.data.read()) is None:
                self._selector.unregister(key.fileobj)
                if not self._is_doomed:
                    self._suspects.append(key.data)
            for message in messages or ():
                self._take(key.data, message)

    def _take(self, rank: Rank, message: ToFront) -> None:
        match message:
            case Working([]):
                self._owes_answer = False
            case Pulse():
                message = Pulse(sum(each.loaded_bytes for each in self.members))
            case Entered() if rank.signs.phase == "ready":  # overtaken by the leader's word
                return None
            case Entered(_, rung):
                message = Entered(min((each.signs.phase for each in self.members), key=get_args(Phase).index), rung)
            case Tested(rung, problem) if problem is not None and rank.signs.name:
                self._agreement.struck_out.append(rung)
                message = Tested(rung, f"on {rank.signs.name}, {problem}", message.runs_here)
            case Notice(_, text) if rank.signs.phase in ("importing", "self-testing"):
                self._logged[rank.index] += text
            case Ready():
                for each in self.members:
                    each.signs.phase, each.signs.output = "ready", b""
            case Picked():
                return self._weigh(rank, message)
            case Post():
                for each in self.members:
                    each.send(message)
                return None
        return self._pending.append(message)

    def _weigh(self, rank: Rank, picked: Picked) -> None:
        addressed = []
        for rung, index in self._agreement.take(rank.index, picked).items():
            reason = f"{self.members[index].signs.name} does not have them"
            self._pending.append(Overruled(rung, reason, is_told=rung in self._logged[index]))
            addressed += [self.members[index] for index in self._agreement.overrule(rung)]
        for each in self.members if self._agreement.is_reached else addressed:
            each.send(Verdict(self._agreement.struck_out.copy()))

    def _busy(self) -> list[Rank]:
        return [rank for rank in self.members if not self._agreement.keeps_waiting(rank.index)]

    def _progress(self) -> object:
        return [rank.progress for rank in self.members]

    def _patience_s(self) -> float:
        is_ready = self._leader is not None and self._leader.signs.phase == "ready"
        if not self._listening or (is_ready and not (self.has_jobs or self._owes_answer)):
            return 0
        return max((rank.patience_s for rank in self._busy()), default=0)

    def _end_stall(self, seconds: float) -> None:
        """One stuck rank stops them all. Their stacks will tell it from those that wait for it."""
        if not self._suspects and not self._is_doomed:
            self._is_doomed = True
            self._suspects = self._busy() or self.members
            for rank in self._suspects:
                rank.note_stall(seconds)
            deadline = time.monotonic() + _STACK_DUMP_S
            while time.monotonic() < deadline and not all(rank.signs.has_answered for rank in self._suspects):
                time.sleep(0.05)
        self.kill()
