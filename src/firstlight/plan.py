"""What the scheduler and the worker say to each other. Neither imports the other."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from firstlight.inputs import MediaKind
from firstlight.thinking import Thinking


class SpeechRules(Struct, frozen=True):
    """Which tokens Whisper may write next."""

    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    end_of_text: int  # the tokens of text lie below it
    first_timestamp: int | None = None  # the tokens from here on are times, which frame the text. None: no such rule
    latest_first_timestamp: int | None = None  # at which the output may start


class Sampling(Struct, frozen=True, omit_defaults=True):
    """`SamplingParams` for one sequence, reduced to numbers."""

    seed: int
    max_tokens: int
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # end-of-sequence ids included
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_sequences: list[list[int]] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    grammar: str | None = None  # for llguidance; it starts once `thinking` is over
    thinking: Thinking | None = None
    speech: SpeechRules | None = None
    custom: bytes | None = None  # for logits processors, if there are any: the `SamplingParams`, as MessagePack


class Medium(Struct, frozen=True):
    """What an encoder takes at once: a picture or one tile of it, a pair of a video's frames, or some sound."""

    kind: MediaKind
    key: bytes  # a SHA-256 of the kind, shape and data. Equal keys give equal encodings
    shape: tuple[int, ...]
    dtype: str  # numpy's name for it
    data: bytes
    num_tokens: int  # the prompt's tokens that its encoding replaces; 0 where the model attends to it at every step
    multiplies: int  # about what encoding it takes, for pacing
    encoded_bytes: int
    grid: tuple[int, int] | None = None  # its tokens' rows and columns, where rope has three axes
    start: int = 0  # of its tokens in the prompt

    @property
    def end(self) -> int:
        return self.start + self.num_tokens

    def __repr__(self) -> str:
        """Without its data or key, which must reach no log."""
        return f"Medium({self.kind}, {self.shape}, tokens {self.start} to {self.end})"


class Factors(Struct, frozen=True, array_like=True):
    """What a LoRA adapter adds to one matrix: scale * up @ down."""

    rank: int
    scale: float
    dtype: str
    down: bytes  # [rank, inputs]
    up: bytes  # [outputs, rank]


class Adapter(Struct, frozen=True, weakref=True):
    key: bytes  # a SHA-256 of its factors. Equal keys give equal results
    factors: dict[str, Factors]  # by their names in `config.adapters.targets`

    @property
    def nbytes(self) -> int:
        return sum(len(each.down) + len(each.up) for each in self.factors.values())

    def __repr__(self) -> str:
        """Without its weights."""
        return f"Adapter({self.key.hex()[:8]}, {len(self.factors)} projections)"


class Job(Struct, frozen=True):
    """All that defines a sequence. With `output` filled in, it resumes where it left off."""

    id: int
    packed_prompt: bytes  # int32; a long queue of lists would take ten times the memory
    sampling: Sampling
    output: list[int] = []
    priority: int = 0
    cache_salt: str | None = None
    boundaries: tuple[int, ...] = ()  # offsets into the prompt at which a later one may part from it, in order
    media: tuple[Medium, ...] = ()  # in order
    adapter: Adapter | None = None

    @property
    def adapter_key(self) -> bytes | None:
        return None if self.adapter is None else self.adapter.key

    @property
    def prompt(self) -> Sequence[int]:
        return memoryview(self.packed_prompt).cast("i")


def pack_tokens(token_ids: Iterable[int]) -> bytes:
    return array("i", token_ids).tobytes()


PLACEHOLDER = -1  # in place of a token id: the one that the plan before draws for this job, which only the device has


class Span(Struct, frozen=True):
    """A medium's place in a prompt. With no tokens, the whole sequence attends to it."""

    encoding_id: int
    start: int
    num_tokens: int
    grid: tuple[int, int] | None


def rope_shift(medium: Medium | Span) -> int:
    """What it adds to the rope positions of all that follows. A grid takes as many as its longer side."""
    return 0 if medium.grid is None else max(medium.grid) - medium.num_tokens


class Advance(Struct, frozen=True, omit_defaults=True):
    """One sequence's part in a step: it computes `token_ids`, from position `start` on."""

    job_id: int
    start: int
    token_ids: list[int]
    block_tables: list[list[int]]  # one per pool, if the model has any; -1 where a block has left the window
    num_scored: int  # rows whose logits score the next prompt token; they end where sampling begins
    samples: bool  # the last row yields a new token
    state_slot: int | None = None  # read and updated in place; what it holds counts as zero when `start` is 0
    spans: tuple[Span, ...] = ()  # of the media that these tokens are part of, or attend to
    rope_shift: int = 0  # by the media that end before these tokens
    ahead: int = 0  # so many more positions have blocks, and the worker may go on into them with the tokens it draws
    num_drafts: int = 0  # its last tokens are guesses, and the row before each is sampled too
    adapter_slot: int | None = None


class Copy(Struct, frozen=True):
    """Of a block within its pool or, where `pool` is None, of a slot within the state pool."""

    pool: int | None
    source: int
    target: int


class Encode(Struct, frozen=True):
    """Work on one encoding, which may take many steps."""

    encoding_id: int  # never used again
    job_id: int  # one of those that wait for it
    medium: Medium | None  # comes with the first work
    until: int | None  # it stops once it has taken so many multiplies in all; None: at its end


class AdapterLoad(Struct, frozen=True):
    slot: int
    adapter: Adapter


class Plan(Struct, frozen=True, omit_defaults=True):
    copies: list[Copy]  # made in order, before anything is computed
    advances: list[Advance]
    dropped: tuple[int, ...] = ()  # encodings that are of no more use, finished, under way or never begun
    encodes: tuple[Encode, ...] = ()  # in order, after those are dropped and before the advances
    adapter_loads: tuple[AdapterLoad, ...] = ()  # made before the advances

    @property
    def is_empty(self) -> bool:
        return not (self.advances or self.encodes or self.dropped)

    @property
    def is_burst(self) -> bool:
        """Every sequence decodes, and may yield several tokens."""
        return any(each.ahead for each in self.advances)

    @property
    def job_ids(self) -> list[int]:
        """Those that it works for. One may come more than once."""
        return [each.job_id for each in self.advances] + [each.job_id for each in self.encodes]


class Effort(NamedTuple):
    """What a plan's encodes came to."""

    multiplies: int = 0
    seconds: float = 0.0
    spoiled: tuple[int, ...] = ()  # those that it finished, and that raised or gave NaN on any rank


class DraftCounts(Struct):
    """What speculation has come to so far."""

    num_drafts: int
    num_tokens: int
    num_accepted: list[int]  # by position in the draft

    def add(self, length: int, accepted: int) -> None:
        self.num_drafts += 1
        self.num_tokens += length
        for position in range(accepted):
            self.num_accepted[position] += 1


class TokenScore(Struct, frozen=True, array_like=True):
    token_id: int
    logprob: float
    rank: int


Scores = list[TokenScore]  # at one position: the token that stands there, then those asked for
FinishReason = Literal["stop", "length", "error"]


class Update(Struct, omit_defaults=True):
    """What a step added to one sequence. The worker starts it and the scheduler completes it."""

    job_id: int
    token_ids: list[int] = []
    scores: list[Scores] | None = None
    prompt_scores: list[Scores] | None = None  # for prompt[1:]; comes with the first token
    num_cached_tokens: int = 0
    started_at: float | None = None  # by time.monotonic, which all processes share; comes with the first token
    pooled: bytes = b""  # float32, in place of any token, from a model that embeds or classifies
    finish_reason: FinishReason | None = None
    error: str | None = None
    refused: bool = False  # the error is the request's own doing
    num_rolled_back: int = 0  # tokens before its last that are still to be computed, since a state was put back
