"""Everything that the engine process needs to know, settled by the front."""

from msgspec import Struct, structs

from firstlight.config.adapters import AdapterLimits
from firstlight.config.memory_plan import MemoryPlan
from firstlight.config.parallel import Place, Seat
from firstlight.config.sharding import Share
from firstlight.config.spec import ModelSpec
from firstlight.config.weights import Weights

MOST_DRAFTING = 4  # sequences that speculate at once, where each needs memory of its own for that


class Vocabulary(Struct, frozen=True):
    size: int  # the model's ids from here on are padding, and are never sampled
    eos_token_ids: tuple[int, ...] = ()
    max_length: int | None = None  # the tokenizer's own idea of the context
    tokenizer_file: str | None = None


class Speculation(Struct, frozen=True):
    num_tokens: int  # in a draft, at most
    least_lookup: int  # the lengths of suffix that are looked up, if there is no draft model
    most_lookup: int
    draft: "EngineConfig | None" = None


class EngineConfig(Struct, frozen=True):
    spec: ModelSpec
    weights: Weights
    memory: MemoryPlan
    dtype: str
    kv_dtype: str
    vocabulary: Vocabulary
    seats: tuple[Seat, ...]  # by rank
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool
    enforce_eager: bool
    logprobs_mode: str
    strict_kernels: bool
    stall_timeout_s: float
    async_scheduling: bool | None = None  # None: on a GPU
    place: Place = Place()
    num_scheduler_steps: int = 1
    speculation: Speculation | None = None
    adapters: AdapterLimits | None = None  # None without `--enable-lora`
    logits_processors: tuple[str, ...] = ()  # as `module:Class`
    names: tuple[str, str] = ("", "")  # of the model and the tokenizer, as given

    @property
    def max_ahead(self) -> int:
        """How many positions a burst may go beyond its first."""
        return self.num_scheduler_steps - 1 + (self.speculation.num_tokens if self.speculation else 0)

    @property
    def seat(self) -> Seat:
        return self.seats[self.place.rank]

    @property
    def num_threads(self) -> int:
        return self.seat.num_threads

    @property
    def device(self) -> str:
        return "cpu" if self.seat.gpu is None else f"cuda:{self.seat.gpu.index}"

    @property
    def share(self) -> Share:
        return Share.at(self.place, self.weights.quantization)

    @property
    def own_spec(self) -> ModelSpec:
        """This rank's layers, at the sizes of its shard: what its kernels will meet."""
        return self.share.of_model(self.spec)

    def for_rank(self, rank: int) -> "EngineConfig":
        """`spec` stays the whole model's. The pools keep their order and counts, and list this rank's caches."""
        config = structs.replace(self, place=Place(self.place.split, rank))
        return structs.replace(config, memory=self.memory.for_share(self.spec, config.share))
