"""Divides memory between weights, working space, the KV cache, states and encodings, before any of it is taken."""

import math
from bisect import bisect_right
from collections.abc import Sequence

from msgspec import structs

from firstlight.config.engine_config import MOST_DRAFTING
from firstlight.config.kv_dtype import bytes_per_token
from firstlight.config.memory_plan import MemoryPlan, StatePoolSpec, peak_blocks, pools_of, states_of
from firstlight.config.options import EngineOptions
from firstlight.config.seat_memory import Occupant
from firstlight.config.sharding import Share
from firstlight.config.spec import ModelSpec, StateSpec
from firstlight.exceptions import OptionError, ResourceError
from firstlight.log import format_bytes, logger

_GPU_PAGE = 256  # the blocks of a GPU's rung may be the least multiple of this and of `--block-size`
# Cached blocks that nobody holds get room for one long conversation, or this much if that is more.
_IDLE_TOKENS = 32768
_IDLE_BYTES = 256 * 2**20
# Saved states get this much by default, within these counts. A chat keeps up to three.
_SAVED_BYTES = 2**30
_LEAST_SAVED, _MOST_SAVED = 8, 512
_SAVED_SHARE_OF_GPU = 1 / 4  # of its room, if that is more: a hybrid's cached blocks are of no use without states


class _Cache:
    """The arithmetic of one rank's pools, in the largest blocks that its rung may have."""

    def __init__(self, spec: ModelSpec, share: Share, options: EngineOptions, kv_dtype: str, on_gpu: bool) -> None:
        self.options, self._on_gpu = options, on_gpu
        self._block_size = math.lcm(options.block_size, _GPU_PAGE) if on_gpu else options.block_size
        # A saved state is of no use once any block before it has gone, so a hybrid keeps a whole context.
        self._keeps_context = any(isinstance(layer.cache, StateSpec) for layer in spec.layers)
        pools = pools_of(spec, share)
        self.token_bytes = [len(pool.layers) * bytes_per_token(pool.cache, kv_dtype) for pool in pools]
        self._windows = [pool.cache.window for pool in pools]

    def bytes_for(self, tokens: int) -> int:
        """Of one sequence."""
        return self._bytes_of(self._blocks_for(tokens))

    @property
    def spare_bytes(self) -> int:
        return self._on_gpu * self._block_size * sum(self.token_bytes)

    def longest_within(self, budget: int, limit: int) -> int:
        def need(tokens: int) -> int:
            blocks = self._blocks_for(tokens)
            if self.options.num_gpu_blocks_override:
                blocks = [max(blocks) for _ in blocks]
            return self._bytes_of(blocks)

        return bisect_right(range(1, limit + 1), budget, key=need)

    def most_useful_bytes(self, max_model_len: int) -> int:
        idle, one = self._idle_blocks(max_model_len), self._blocks_for(max_model_len)
        return self._bytes_of([blocks * self.options.max_num_seqs + idle for blocks in one])

    def divide(self, budget: int, max_model_len: int, *, explicit: bool) -> list[tuple[int, int]]:
        """Each pool's blocks and idle blocks, of `--block-size`. All have room for as many full-length sequences."""
        one, idle = self._blocks_for(max_model_len), self._idle_blocks(max_model_len)
        counts, small_blocks = [], self._block_size // self.options.block_size
        is_all_taken = explicit or self._on_gpu  # a GPU's memory costs the same, touched or not
        for blocks in one:
            count = self.options.num_gpu_blocks_override or blocks * budget // self._bytes_of(one) * small_blocks
            useful = blocks * self.options.max_num_seqs + idle
            counts.append((count, count) if is_all_taken else (min(count, useful), idle))
        return counts

    def _blocks_for(self, tokens: int) -> list[int]:
        step = self.options.max_num_batched_tokens
        return [peak_blocks(tokens, window, self._block_size, step) for window in self._windows]

    def _bytes_of(self, blocks: list[int]) -> int:
        return self._block_size * sum(n * size for n, size in zip(blocks, self.token_bytes, strict=True))

    def _idle_blocks(self, max_model_len: int) -> int:
        conversation = max_model_len if self._keeps_context else min(max_model_len, _IDLE_TOKENS)
        tokens = max(conversation, _IDLE_BYTES // max(1, sum(self.token_bytes)))
        return -(-tokens // self._block_size)


def _most_running(options: EngineOptions) -> int:
    return min(options.max_num_seqs, options.max_num_batched_tokens)


class _States:
    """The arithmetic of one rank's state pool."""

    def __init__(self, pool: StatePoolSpec, options: EngineOptions, saved_bytes: int) -> None:
        self._pool = pool
        self._most_running = _most_running(options)
        self.slot_bytes = self._pool.slot_bytes
        self._least_saved = self._most_saved = 0
        if not pool.layers or not options.enable_prefix_caching:
            return
        if (budget := options.state_cache_memory_bytes) is None:
            self._most_saved = min(max(saved_bytes // self.slot_bytes, _LEAST_SAVED), _MOST_SAVED)
        elif budget < self.slot_bytes:
            raise OptionError(
                f"`--state-cache-memory-bytes` is {format_bytes(budget)}, "
                f"and one state takes {format_bytes(self.slot_bytes)}",
                hint="raise it, or pass `--no-enable-prefix-caching` to save none",
            )
        else:
            self._least_saved = self._most_saved = budget // self.slot_bytes

    @property
    def asked_bytes(self) -> int:
        return self._least_saved * self.slot_bytes

    def within(self, budget: int) -> StatePoolSpec | None:
        """Saved states and running sequences share a shortage. One sequence runs, whatever the budget."""
        if not self._pool.layers:
            return None
        slots = max(1 + self._least_saved, min(budget // self.slot_bytes, self._most_running + self._most_saved))
        saved = max(self._least_saved, slots - self._most_running, min(self._most_saved, slots // 2))
        return structs.replace(self._pool, num_slots=slots, max_saved=saved)


class _Encoder:
    """The arithmetic of one rank's encoder. All is zero for a rank that has none."""

    def __init__(self, spec: ModelSpec, share: Share, options: EngineOptions, context: int) -> None:
        self.largest_bytes = self.working_bytes = self.most_useful_bytes = self.idle_bytes = 0
        if (encoder := spec.encoder) is None or not share.place.is_first_stage:
            return
        self.working_bytes = 3 * encoder.max_working_bytes // 2  # the scheduler lets a small medium pass a large one
        self.largest_bytes = encoder.max_encoded_bytes
        if not encoder.is_attended_to:  # it has to fit the context
            self.largest_bytes = min(self.largest_bytes, 4 * context * spec.hidden_size)
        self.idle_bytes = max(self.largest_bytes, _IDLE_BYTES)
        num_held = _most_running(options) if encoder.is_attended_to else 1
        self.most_useful_bytes = num_held * self.largest_bytes + self.idle_bytes

    def within(self, spare: int) -> int:
        """The bytes of its cache. The largest medium is sure of room; more get half of what one request leaves."""
        return min(self.most_useful_bytes, self.largest_bytes + max(0, spare) // 2)


class _Rank:
    """How one rank would divide its seat's memory."""

    def __init__(
        self, spec: ModelSpec, options: EngineOptions, kv_dtype: str, occupant: Occupant, context: int
    ) -> None:
        self._options, self._occupant, on_gpu = options, occupant, occupant.seat.gpu is not None
        self.cache = cache = _Cache(spec, occupant.share, options, kv_dtype, on_gpu)
        pool = states_of(spec, occupant.share)
        speculates = options.speculative_config or options.spec_method or options.spec_model
        slots = (1 + on_gpu + MOST_DRAFTING * bool(speculates)) * pool.slot_bytes  # one sequence's, and the spares
        taken = occupant.weight_bytes + occupant.working_bytes(spec, options) + slots + cache.spare_bytes
        taken += occupant.adapter_bytes(spec, options)
        self.encoder = encoder = _Encoder(spec, occupant.share, options, context)
        for_media = encoder.working_bytes + encoder.largest_bytes
        self._optional_bytes = for_media if spec.encoder and not spec.encoder.is_attended_to else 0
        self._room = occupant.room_after(taken + for_media, options, for_media=self._optional_bytes)
        saved_bytes = max(_SAVED_BYTES, int(on_gpu * self._room * _SAVED_SHARE_OF_GPU))
        self._states = states = _States(pool, options, saved_bytes)
        occupant.check_fits("--state-cache-memory-bytes", "a state cache", states.asked_bytes, self._room, options)
        self._context_asked = options.max_model_len not in (None, -1)
        self._asked_bytes, self._knob = 0, None
        if blocks := options.num_gpu_blocks_override:
            self._asked_bytes = blocks * options.block_size * sum(cache.token_bytes)
            self._knob = "--num-gpu-blocks-override"
        elif options.kv_cache_memory_bytes and any(cache.token_bytes):
            self._asked_bytes, self._knob = options.kv_cache_memory_bytes, "--kv-cache-memory-bytes"
        spare = self._room - states.asked_bytes - (self._asked_bytes or cache.bytes_for(context))
        self.encoding_bytes = encoder.within(spare)
        self._room -= self.encoding_bytes - encoder.largest_bytes

    def states(self, context: int) -> StatePoolSpec | None:
        """The KV cache is sure of half the room if it can use it, and gets what the states leave."""
        sure = self._asked_bytes
        if self._knob is None:
            need = self.cache.bytes_for(context) if self._context_asked else 0
            sure = max(min(self._room // 2, self.cache.most_useful_bytes(context)), need)
        return self._states.within(self._room + self._states.slot_bytes - sure)

    def longest(self, num_slots: int, context: int) -> int:
        return self.cache.longest_within(self._kv_budget(num_slots), context)

    def pools(self, num_slots: int, max_model_len: int) -> list[tuple[int, int]]:
        return self.cache.divide(self._kv_budget(num_slots), max_model_len, explicit=self._knob is not None)

    def check_holds(self, num_slots: int, context: int) -> None:
        longest, budget = self.longest(num_slots, context), self._kv_budget(num_slots)
        need = self.cache.bytes_for(context)
        if longest < context and (longest == 0 or self._context_asked):
            each = " for each rank" * self._occupant.has_a_share
            more = f"raise `{self._knob}`" if self._knob else f"free {format_bytes(need - budget)}{each}"
            if not self._knob and self._optional_bytes >= need - budget:
                more += ", or pass `--language-model-only` to serve only text"
            raise ResourceError(
                f"the KV cache cannot hold one request of {context} tokens",
                note=f"that takes {format_bytes(need)} at {format_bytes(sum(self.cache.token_bytes))} per token, "
                f"and {format_bytes(budget)} is available{self._occupant.where}{self._occupant.tenants}",
                hint=f"pass `--max-model-len {longest}`, or {more}" if longest else more,
                kind="kv-cache-too-small",
            )

    def _kv_budget(self, num_slots: int) -> int:
        room = self._room - (num_slots - 1) * self._states.slot_bytes
        if self._knob is None:
            return room
        self._occupant.check_fits(self._knob, "a KV cache", self._asked_bytes, room, self._options)
        return self._asked_bytes


def plan_memory(
    spec: ModelSpec, options: EngineOptions, *, context: int, kv_dtype: str, occupants: Sequence[Occupant]
) -> MemoryPlan:
    """One plan that fits the ranks of all replicas: each count is the least that any of them has room for.

    Its `max_model_len` is `context`, or less if that does not fit and was not asked for.
    """
    ranks = [_Rank(spec, options, kv_dtype, occupant, context) for occupant in occupants]
    states = min(filter(None, (rank.states(context) for rank in ranks)), key=lambda pool: pool.num_slots, default=None)
    num_slots = states.num_slots if states else 0
    tightest = min(ranks, key=lambda rank: rank.longest(num_slots, context))
    tightest.check_holds(num_slots, context)
    longest = tightest.longest(num_slots, context)
    by_pool = zip(*(rank.pools(num_slots, longest) for rank in ranks if any(rank.cache.token_bytes)), strict=True)
    pools = tuple(
        structs.replace(pool, num_blocks=min(n for n, _ in counts), max_idle_blocks=min(idle for _, idle in counts))
        for pool, counts in zip(pools_of(spec, Share()), by_pool, strict=True)
    )
    replica = options.split.num_ranks
    weight_bytes = sum(occupant.weight_bytes for occupant in occupants[:replica])
    sizes = (each for rank in ranks[:replica] for each in zip(pools, rank.cache.token_bytes, strict=True))
    kv_bytes = options.block_size * sum(pool.num_blocks * token_bytes for pool, token_bytes in sizes)
    max_num_seqs = num_slots - states.max_saved if states else _most_running(options)
    encoding_bytes = min((rank.encoding_bytes for rank in ranks if rank.encoding_bytes), default=0)
    encodings = encoding_bytes, min(encoding_bytes, ranks[0].encoder.idle_bytes)
    plan = MemoryPlan(longest, options.block_size, pools, weight_bytes, kv_bytes, max_num_seqs, states, *encodings)
    return plan.for_share(spec, Share())


def warn_of_shortfalls(plan: MemoryPlan, options: EngineOptions, context: int, occupants: Sequence[Occupant]) -> None:
    """One line for each thing that was cut down to fit."""
    fullest = min(occupants, key=lambda each: each.usable_bytes(options) - each.allowed_bytes(options))
    is_sized_by_hand = options.num_gpu_blocks_override or options.kv_cache_memory_bytes
    if fullest.seat.gpu and not is_sized_by_hand and fullest.usable_bytes(options) < fullest.allowed_bytes(options):
        logger.warning(
            "the caches are sized for the %s that is free%s, not the %s that `--gpu-memory-utilization` allows%s",
            format_bytes(fullest.usable_bytes(options)),
            fullest.where,
            format_bytes(fullest.allowed_bytes(options)),
            fullest.tenants,
        )
    if plan.max_model_len < context:
        logger.warning(
            "the context is shortened from %d to %d tokens, which is what a KV cache of %s holds",
            context,
            plan.max_model_len,
            format_bytes(plan.kv_bytes),
        )
    if plan.states is None:
        return
    saves_none = options.enable_prefix_caching and plan.states.max_saved == 0
    if plan.max_num_seqs < _most_running(options) or saves_none:
        logger.warning(
            "memory holds %d recurrent states of %s: at most %d of %d sequences run at once, and %d states are cached",
            plan.states.num_slots,
            format_bytes(plan.states.slot_bytes),
            plan.max_num_seqs,
            _most_running(options),
            plan.states.max_saved,
        )
