"""What a family does to transcribe a recording. The server reads the request, runs the jobs and writes the reply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar, Literal

from firstlight.config.spec import ModelSpec
from firstlight.frontend.frontend import Frontend
from firstlight.frontend.generation import Generation, Output
from firstlight.sampling_params import SamplingParams

if TYPE_CHECKING:
    from firstlight.frontend.media.items import Sound

Task = Literal["transcribe", "translate"]  # translation is into English


@dataclass(frozen=True)
class Order:
    """What is asked for, beside the recording."""

    task: Task
    params: SamplingParams  # for each window
    language: str | None = None  # that is spoken, in lower case
    prompt: str = ""
    is_timed: bool = False  # segments are wanted
    is_scored: bool = False  # and their probabilities


@dataclass(frozen=True)
class Segment:
    start_s: float  # in the whole recording
    end_s: float
    text: str
    token_ids: Sequence[int] = ()
    window_start_s: float = 0.0
    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0
    speaker: str | None = None


class Window(ABC):
    """A part of a recording that the model hears at once."""

    generations: list[Generation]  # they run together; the first writes the transcript

    @abstractmethod
    def read(self, delta: Output) -> str:
        """The text that an addition to the first generation adds to the transcript. The last has a finish reason."""

    @abstractmethod
    def segments(self) -> list[Segment]:
        """Once all have finished, and only for an order that is timed."""

    def unheard(self) -> range | None:
        """Once all have finished: the samples at its end that the model has left for another window."""
        return None


class Transcription(ABC):
    """The work on one recording. Its constructor, `detection` and `open` run off the event loop.

    What it cannot honour, it refuses with a `ValidationError`.
    """

    tells_speakers_apart: ClassVar[bool] = False

    def __init__(self, frontend: Frontend, order: Order, sound: "Sound") -> None:
        self.frontend = frontend
        self.order = order
        self.sound = sound
        self.language = order.language
        self.spans = [range(len(sound.samples))]  # the samples of each window, in order

    def detection(self) -> Generation | None:
        """What is to run before any window is opened."""
        return None

    def take_detected(self, output: Output) -> None:
        raise NotImplementedError

    @abstractmethod
    def open(self, span: range) -> Window: ...

    def close(self) -> None:
        """Frees the samples now. After a failure, its traceback would keep them until the next collection."""
        self.sound = replace(self.sound, samples=self.sound.samples[:0].copy())


def find_transcription(spec: ModelSpec) -> type[Transcription] | None:
    """None for a model that does not transcribe."""
    name = spec.encoder and resolve_name(spec.encoder.processor).transcription
    found: type[Transcription] | None = resolve_name(name) if name else None
    return found
