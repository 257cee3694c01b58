"""The front's copy of every unfinished job, from which another engine can resume it."""

import hashlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import msgpack, structs

from firstlight.config.engine_config import EngineConfig
from firstlight.plan import Job, Sampling, Update, pack_tokens

Listener = Callable[[Update], None]
_BAN_S = 600


@dataclass
class Held:
    job: Job
    listener: Listener
    output: list[int] = field(default_factory=list)

    @property
    def may_be_compiling(self) -> bool:
        return self.job.sampling.grammar is not None and not self.output

    def resumed(self, num_tokens: int | None = None) -> Job:
        """To go on to its end, or for at most so many tokens."""
        sampling = self.job.sampling
        if num_tokens is not None:
            sampling = structs.replace(sampling, max_tokens=min(sampling.max_tokens, len(self.output) + num_tokens))
        return structs.replace(self.job, sampling=sampling, output=self.output.copy())

    def take(self, update: Update) -> None:
        """Records the update, and corrects it if the job only ended because it was resumed for a few tokens."""
        self.output += update.token_ids
        if update.finish_reason == "length" and len(self.output) < self.job.sampling.max_tokens:
            update.finish_reason = None

    def fail(self, error: str) -> None:
        self.listener(Update(self.job.id, finish_reason="error", error=error))


def new_canary(job_id: int, config: EngineConfig) -> Held:
    """An ordinary request of our own. If it kills the engine too, the requests were never the problem."""
    context, vocabulary = config.memory.max_model_len, config.vocabulary.size
    prompt = [vocabulary * place // 32 for place in range(4, 4 + min(24, context // 2))] or [0]
    sampling = Sampling(seed=0, max_tokens=1 if config.spec.pooling else max(1, min(4, context - len(prompt))))
    return Held(Job(job_id, pack_tokens(prompt), sampling, cache_salt=f"canary {job_id}"), lambda update: None)


class Bans:
    """Requests that have killed the engine. Clients retry on an error, and each retry would stall everybody."""

    def __init__(self) -> None:
        self._bans: dict[bytes, _Ban] = {}
        self._lock = threading.Lock()  # replicas share them

    def add(self, held: Held, error: str) -> None:
        with self._lock:
            self._bans[_fingerprint(held.job)] = _Ban(time.monotonic() + _BAN_S, len(held.output), error)

    def error_for(self, job: Job) -> str | None:
        if not self._bans:
            return None
        now = time.monotonic()
        with self._lock:
            self._bans = {key: ban for key, ban in self._bans.items() if ban.until > now}
        ban = self._bans.get(_fingerprint(job))
        return ban.error if ban and job.sampling.max_tokens > ban.num_safe_tokens else None


class _Ban(NamedTuple):
    until: float
    num_safe_tokens: int
    error: str


def _fingerprint(job: Job) -> bytes:
    settings = structs.replace(job.sampling, seed=0, max_tokens=0)
    media = [medium.key for medium in job.media]
    return hashlib.sha256(
        msgpack.encode((job.packed_prompt, settings, job.cache_salt, job.adapter_key, media))
    ).digest()
