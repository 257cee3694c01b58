"""How many blocks and states a model's pools have. `memory_planner.py` decides that."""

from msgspec import Struct, structs

from firstlight.config.sharding import Share
from firstlight.config.spec import ModelSpec, PagedSpec, StateSpec
from firstlight.log import format_bytes

LOGIT_ROWS = 64  # logits are computed for this many rows at a time


class PoolSpec(Struct, frozen=True):
    """A pool of blocks. A block holds `block_size` tokens of each of the pool's layers."""

    cache: PagedSpec
    layers: tuple[int, ...]
    num_blocks: int = 0
    max_idle_blocks: int = 0


class StatePoolSpec(Struct, frozen=True):
    """The pool of states. A slot holds `values` float32 numbers for each of `layers`."""

    layers: tuple[int, ...]
    values: int
    num_slots: int = 0
    max_saved: int = 0  # slots beyond those of the running sequences

    @property
    def slot_bytes(self) -> int:
        return 4 * len(self.layers) * self.values


class MemoryPlan(Struct, frozen=True):
    """Every rank has these counts, and on a GPU room for one more block and slot. Bytes are of a whole replica."""

    max_model_len: int
    block_size: int
    pools: tuple[PoolSpec, ...]  # none if every layer is recurrent, or the model is bidirectional
    weight_bytes: int
    kv_bytes: int
    max_num_seqs: int
    states: StatePoolSpec | None = None
    encoding_bytes: int = 0  # for an encoder's output, on each rank of the first stage
    idle_encoding_bytes: int = 0  # of those, for what no sequence holds

    @property
    def state_bytes(self) -> int:
        return self.states.num_slots * self.states.slot_bytes if self.states else 0

    def describe(self) -> str:
        states = f", recurrent states up to {format_bytes(self.state_bytes)}" if self.states else ""
        media = f", encoded media up to {format_bytes(self.encoding_bytes)}" if self.encoding_bytes else ""
        cache = f"KV cache up to {format_bytes(self.kv_bytes)}" if self.pools else "no KV cache"
        return f"context {self.max_model_len}; {cache}{states}{media}"

    def with_block_size(self, block_size: int) -> "MemoryPlan":
        """The same memory in other blocks."""

        def recount(pool: PoolSpec) -> PoolSpec:
            blocks, idle = (count * self.block_size // block_size for count in (pool.num_blocks, pool.max_idle_blocks))
            return structs.replace(pool, num_blocks=blocks, max_idle_blocks=idle)

        return structs.replace(self, block_size=block_size, pools=tuple(map(recount, self.pools)))

    def for_share(self, spec: ModelSpec, share: Share) -> "MemoryPlan":
        """With one rank's caches. A pool stays even if the rank has none of its layers."""
        pairs = zip(self.pools, pools_of(spec, share), strict=True)
        pools = tuple(structs.replace(pool, cache=own.cache, layers=own.layers) for pool, own in pairs)
        own_states = states_of(spec, share)
        states = self.states and structs.replace(self.states, layers=own_states.layers, values=own_states.values)
        return structs.replace(self, pools=pools, states=states)


def peak_blocks(tokens: int, window: int | None, block_size: int, max_step_tokens: int) -> int:
    """The most blocks that a sequence of this length holds in one pool at any time."""
    blocks = -(-tokens // block_size)
    return blocks if window is None else min(blocks, -(-(window + max_step_tokens) // block_size) + 1)


def pools_of(spec: ModelSpec, share: Share) -> list[PoolSpec]:
    """One for each kind of block in the whole model."""
    if spec.is_bidirectional:
        return []
    own, pools = share.layers(len(spec.layers)), []
    for whole, layer in {layer.cache: layer for layer in spec.layers}.items():
        if not isinstance(cache := share.of_layer(layer).cache, StateSpec):
            pools.append(PoolSpec(cache, tuple(index for index in own if spec.layers[index].cache == whole)))
    return pools


def states_of(spec: ModelSpec, share: Share) -> StatePoolSpec:
    caches = zip(share.layers(len(spec.layers)), (layer.cache for layer in share.of_model(spec).layers), strict=True)
    values = {index: cache.values for index, cache in caches if isinstance(cache, StateSpec)}
    return StatePoolSpec(tuple(values), max(values.values(), default=0))
