"""An adapter's weights cross to an engine once, with the first job that needs them. Later jobs bring only its key."""

from collections.abc import Iterable

from msgspec import structs

from firstlight.plan import Adapter, Job


class SentAdapters:
    """The front's record of what one engine has. A new engine gets a new record, and so every adapter again."""

    def __init__(self, num_kept: int = 0) -> None:
        self._num_kept = num_kept
        self._keys: dict[bytes, None] = {}  # the least recently used first

    def shorten(self, jobs: list[Job], unfinished: Iterable[Job]) -> tuple[list[Job], list[bytes]]:
        """The jobs as they are to be sent, and the keys that the engine may forget once it has them."""
        num_before, shortened = len(self._keys), []
        for job in jobs:
            if job.adapter is not None:
                key = job.adapter.key
                if key in self._keys:
                    del self._keys[key]
                    job = structs.replace(job, adapter=Adapter(key, {}))
                self._keys[key] = None
            shortened.append(job)
        if len(self._keys) == num_before:
            return shortened, []
        in_use = {job.adapter.key for job in unfinished if job.adapter is not None}
        idle = [key for key in self._keys if key not in in_use]
        forgotten = idle[: max(0, len(self._keys) - self._num_kept)]
        for key in forgotten:
            del self._keys[key]
        return shortened, forgotten


class ReceivedAdapters:
    """The engine's side."""

    def __init__(self) -> None:
        self._by_key: dict[bytes, Adapter] = {}

    def restore(self, jobs: list[Job], forgotten: Iterable[bytes]) -> list[Job]:
        known = self._by_key
        whole = [
            structs.replace(job, adapter=known.setdefault(job.adapter.key, job.adapter)) if job.adapter else job
            for job in jobs
        ]
        for key in forgotten:
            del known[key]
        return whole
