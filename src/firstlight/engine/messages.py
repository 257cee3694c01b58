"""What the front and the engine send each other, and the socket that carries it."""

import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from msgspec import Struct, msgpack, structs

from firstlight.config.engine_config import EngineConfig
from firstlight.plan import DraftCounts, Job, Medium, Update
from firstlight.startup import Phase


class Start(Struct, tag=True):
    config: EngineConfig
    struck_out: list[str]
    bad_links: tuple[str, ...] = ()  # between GPUs


class Probe(Struct, tag=True):
    """In place of `Start`: self-test every rung but these, and load nothing."""

    config: EngineConfig
    skipped: list[str]


class Picked(Struct, tag=True):
    """The fastest rung that works on one of several ranks. It then waits for a `Verdict`."""

    rung: str
    slower: list[str]  # those that it could try next


class Verdict(Struct, tag=True):
    """A rank whose pick is among these picks again. For any other, the ranks have agreed."""

    struck_out: list[str]


class Post(Struct, tag=True):
    """From one rank, through the front, to them all: how they find each other."""

    key: str
    value: bytes


class Submit(Struct, tag=True):
    """A medium's data comes only where its key first does: the `n` choices of a request all have the same."""

    jobs: list[Job]
    forgotten_adapters: list[bytes] = []  # see engine/adapters.py

    @classmethod
    def of(cls, jobs: list[Job], forgotten_adapters: Sequence[bytes] = ()) -> "Submit":
        sent: set[bytes] = set()

        def once(medium: Medium) -> bytes:
            data = b"" if medium.key in sent else medium.data
            sent.add(medium.key)
            return data

        return cls([_with_data(job, once) for job in jobs], list(forgotten_adapters))

    def whole_jobs(self) -> list[Job]:
        known: dict[bytes, bytes] = {}
        return [_with_data(job, lambda medium: known.setdefault(medium.key, medium.data)) for job in self.jobs]


def _with_data(job: Job, data_of: Callable[[Medium], bytes]) -> Job:
    media = tuple(structs.replace(medium, data=data_of(medium)) for medium in job.media)
    return structs.replace(job, media=media) if media else job


class Abort(Struct, tag=True):
    job_ids: list[int]


class Pause(Struct, tag=True):
    """While paused, the engine takes in messages and starts no step."""

    is_paused: bool


class Entered(Struct, tag=True):
    """Sent before the work of a phase, so that the front knows what to blame if the engine dies of it."""

    phase: Phase
    rung: str


class Pulse(Struct, tag=True):
    """The progress counter has moved."""

    loaded_bytes: int


class Tested(Struct, tag=True):
    rung: str
    problem: str | None
    runs_here: bool = True


class Notice(Struct, tag=True):
    level: int
    text: str


class Failed(Struct, tag=True):
    """The engine is about to exit, because of an exception."""

    error_class: str  # one in firstlight.exceptions, unless the exception was unexpected
    message: str
    note: str | None = None
    hint: str | None = None
    kind: str | None = None


class Stats(Struct, frozen=True):
    num_running: int = 0
    kv_usage: float = 0.0  # the share of blocks that sequences hold
    num_preemptions: int = 0
    num_computed_tokens: int = 0
    drafts: DraftCounts | None = None
    running_adapters: tuple[bytes, ...] = ()  # by key
    waiting_adapters: tuple[bytes, ...] = ()


class Ready(Struct, tag=True):
    """A token has been generated."""

    rung: str
    stats: Stats


class Working(Struct, tag=True):
    """The jobs that are to blame if the engine dies before it names others."""

    job_ids: list[int]
    stats: Stats


class Stepped(Struct, tag=True):
    updates: list[Update]
    stats: Stats


ToEngine = Start | Probe | Verdict | Post | Submit | Abort | Pause
ToFront = Entered | Pulse | Tested | Picked | Post | Notice | Failed | Ready | Working | Stepped
Incoming = TypeVar("Incoming")
_LENGTH_BYTES = 8
_READ_BYTES = 64 * 2**10


class Channel(Generic[Incoming]):
    """Length-prefixed MessagePack. Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self._connection = connection
        self._unread = bytearray()
        self._decoder: msgpack.Decoder[Incoming] = msgpack.Decoder(incoming)
        self._send_lock = threading.Lock()

    def send(self, message: Struct) -> None:
        """Sending to a dead peer does nothing: `receive_some` is where its death is noticed."""
        framed = bytearray(_LENGTH_BYTES)  # with media, a message is too large to copy
        msgpack.Encoder().encode_into(message, framed, _LENGTH_BYTES)
        framed[:_LENGTH_BYTES] = (len(framed) - _LENGTH_BYTES).to_bytes(_LENGTH_BYTES, "little")
        with self._send_lock, suppress(OSError):
            self._connection.sendall(framed, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive_some(self) -> list[Incoming] | None:
        """Reads the socket once, and returns the messages that are now whole. None once the peer is gone."""
        try:
            data = self._connection.recv(_READ_BYTES)
        except OSError:
            return None
        unread, messages = self._unread, []
        unread += data
        while len(unread) >= (end := _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES], "little")):
            messages.append(self._decoder.decode(memoryview(unread)[_LENGTH_BYTES:end]))
            del unread[:end]
        return messages if data else None

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # frees a sender that waits for a lost machine
        with self._send_lock:
            self._connection.close()
