"""The life of a rank once torch is imported: pick kernels, join the others, load, then serve or follow."""

import gc
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import torch

from firstlight import progress
from firstlight.config.engine_config import EngineConfig
from firstlight.config.host import give_back_freed_memory, pin_to
from firstlight.engine.adapters import ReceivedAdapters
from firstlight.engine.core import Core
from firstlight.engine.messages import (
    Abort,
    Channel,
    Entered,
    Pause,
    Picked,
    Post,
    Probe,
    Pulse,
    Ready,
    Start,
    Stepped,
    Submit,
    Tested,
    ToEngine,
    Verdict,
    Working,
)
from firstlight.exceptions import ModelError
from firstlight.kernels import ladder
from firstlight.kernels.interface import Kernels
from firstlight.log import logger
from firstlight.parallel.errors import PeerLostError
from firstlight.parallel.group import Group
from firstlight.plan import Job, Sampling, pack_tokens
from firstlight.worker.follower import Follower

_PULSE_S = 0.1
_BEREAVED_S = 3  # long enough for the front to notice the rank that has really died, and to end this one
_REHEARSED_TOKENS = 1024


class Loop:
    def __init__(
        self, channel: Channel[ToEngine], inbox: SimpleQueue[ToEngine], replies: SimpleQueue[Verdict | Post]
    ) -> None:
        self._send = channel.send
        self._inbox = inbox
        self._replies = replies
        self._is_usable: Callable[[], bool] = lambda: True  # its device
        self._pulse = threading.Thread(target=self._report_progress, daemon=True)

    def run(self) -> None:
        torch.set_grad_enabled(False)
        match self._inbox.get():
            case Probe(config, skipped):
                self._take_seat(config)
                ladder.survey(config, skipped, self)
            case Start(config, struck_out, bad_links):
                self._take_seat(config)
                try:
                    self._live(config, self._pick_kernels(config, struck_out), bad_links)
                except PeerLostError:
                    time.sleep(_BEREAVED_S)
                    raise

    def trying(self, rung: str) -> None:
        if not self._pulse.is_alive():  # only now: until here, the watchdog takes any use of the CPU for progress
            self._pulse.start()
        self._send(Entered("self-testing", rung))

    def tested(self, rung: str, problem: str | None, runs_here: bool = True) -> None:
        self._send(Tested(rung, problem, runs_here))
        if problem is not None and not self._is_usable():
            os._exit(1)  # the next rung would fail for this one's fault, so it gets a new process

    def _report_progress(self) -> None:
        reported = 0
        while True:
            time.sleep(_PULSE_S)
            if (count := progress.count()) != reported:
                reported = count
                self._send(Pulse(progress.loaded_bytes()))

    def _take_seat(self, config: EngineConfig) -> None:
        try:
            pin_to(config.seat.cpus)
        except OSError as error:
            logger.warning("ranks cannot be pinned to cores of their own, and may slow each other: %s", error)
        if config.seat.gpu is not None:
            from firstlight.kernels.cuda import device

            progress.include(progress.code_loaded)
            device.open_gpu(config)
            self._is_usable = partial(device.is_usable, config.device)

    def _pick_kernels(self, config: EngineConfig, struck_out: list[str]) -> Kernels:
        kernels = ladder.select_kernels(config, struck_out, self)
        while config.place.split.num_ranks > 1:
            rungs = ladder.usable_rungs(config)
            self._send(Picked(kernels.name, rungs[rungs.index(kernels.name) + 1 :]))
            verdict = self._replies.get()
            assert isinstance(verdict, Verdict)
            if kernels.name not in verdict.struck_out:
                break
            kernels = ladder.select_kernels(config, verdict.struck_out, self)
        return kernels

    def _join(self, config: EngineConfig, kernels: Kernels, bad_links: tuple[str, ...]) -> Group:
        if config.place.split.num_ranks == 1:
            return Group(config.place)
        from firstlight.parallel.joining import join
        from firstlight.parallel.store import RelayedStore

        def next_post() -> tuple[str, bytes]:
            post = self._replies.get()
            assert isinstance(post, Post)
            return post.key, post.value

        os.dup2(2, 1)  # gloo and NCCL log to standard output, which belongs to the user's program
        return join(config, kernels.device, RelayedStore(lambda *item: self._send(Post(*item)), next_post), bad_links)

    def _live(self, config: EngineConfig, kernels: Kernels, bad_links: tuple[str, ...]) -> None:
        self._send(Entered("loading", kernels.name))
        group = self._join(config, kernels, bad_links)
        part = Core(config, kernels, group) if config.place.is_leader else Follower(config, kernels, group)
        self._send(Pulse(progress.loaded_bytes()))
        self._send(Entered("warming-up", kernels.name))
        group.wait_for_all()  # or the first step's time, by which later ones are paced, would include a load
        if isinstance(part, Follower):
            _start_collecting()
            while True:
                part.follow()
        _warm_up(part, config.vocabulary.size)
        if kernels.device.type != "cpu":
            _rehearse_prompt(part, config)
        _start_collecting()
        self._send(Ready(kernels.name, part.stats()))
        self._serve(part)

    def _serve(self, core: Core) -> None:
        announced: list[int] = []
        adapters = ReceivedAdapters()

        def announce(job_ids: list[int], *, always: bool = False) -> None:
            nonlocal announced
            if always or job_ids != announced:
                announced = job_ids
                self._send(Working(job_ids, core.stats()))

        is_paused = False
        while True:
            if core.has_work and not is_paused and self._inbox.empty():
                self._send(Stepped(core.step(announce, self._inbox.empty), core.stats()))
                if not core.has_work:
                    announce([])
                continue
            match self._inbox.get():
                case Submit(jobs) as submit:
                    announce([job.id for job in jobs])
                    for job in adapters.restore(submit.whole_jobs(), submit.forgotten_adapters):
                        core.add(job)
                case Abort(job_ids):
                    for job_id in job_ids:
                        core.remove(job_id)
                case Pause() as pause:
                    is_paused = pause.is_paused
            announce([], always=True)


def _start_collecting() -> None:
    gc.freeze()  # otherwise each full collection walks all of torch, in the middle of a step
    gc.enable()
    give_back_freed_memory()


def _warm_up(core: Core, num_token_ids: int) -> None:
    """Generates a token. It takes three prompts to condemn the model, since one embedding alone may be damaged."""
    for attempt in (1, 2, 3):
        prompt = pack_tokens([num_token_ids * attempt // 4])
        core.add(Job(-attempt, prompt, Sampling(seed=0, max_tokens=1), cache_salt="warm-up"))
        while not (updates := core.step()):
            pass
        if updates[0].error is None:
            return
    raise ModelError(
        "the model cannot generate a token",
        note=updates[0].error,
        hint="download it again, and check that config.json belongs to these weights",
        kind="corrupt-weights",
    )


def _rehearse_prompt(core: Core, config: EngineConfig) -> None:
    """On a GPU, a lone token only replays a graph. A prompt takes other kernels, links and memory, which can fail."""
    length = max(1, min(_REHEARSED_TOKENS, config.memory.max_model_len - 1))
    prompt = pack_tokens([position % config.vocabulary.size for position in range(length)])
    core.add(Job(-4, prompt, Sampling(seed=0, max_tokens=1), cache_salt="warm-up"))
    while core.has_work:
        core.step()
