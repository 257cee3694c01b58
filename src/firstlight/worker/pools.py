"""The memory behind the scheduler's blocks and state slots."""

from typing import Any

import torch

from firstlight.config.engine_config import MOST_DRAFTING, EngineConfig
from firstlight.config.spec import elements_per_token
from firstlight.kernels.interface import KvCache, Sequences, StateCache
from firstlight.kernels.memory import reserve_on
from firstlight.layers.step import Cache, Step
from firstlight.plan import Advance, Copy
from firstlight.worker.inputs import Inputs


def spare_slots(config: EngineConfig, device: torch.device) -> range:
    """Those at the end of the state pool, which keep states while drafts are checked."""
    first = config.memory.states.num_slots + (device.type != "cpu") if config.memory.states else 0
    return range(first, first + MOST_DRAFTING * (config.speculation is not None))


class Pools:
    """On a GPU each pool ends with a spare block or slot, for padding, that the scheduler does not know of."""

    def __init__(self, config: EngineConfig, device: torch.device) -> None:
        memory, states, num_spare = config.memory, config.memory.states, int(device.type != "cpu")
        self._specs = memory.pools
        token_sizes = [elements_per_token(pool.cache, config.kv_dtype) for pool in memory.pools]
        # A block's layers lie together, so the memory touched is that of the blocks used.
        self._blocks = [
            reserve_on(
                device,
                (pool.num_blocks + num_spare, len(pool.layers), memory.block_size * elements),
                getattr(torch, config.kv_dtype),
            )
            for pool, elements in zip(memory.pools, token_sizes, strict=True)
        ]
        self._state_layers = states.layers if states else ()
        shape = (spare_slots(config, device).stop, len(states.layers), states.values) if states else (0,)
        self._states = reserve_on(device, shape, torch.float32)
        spare_blocks, spare_slot = [[pool.num_blocks] for pool in memory.pools], states.num_slots if states else None
        # A sequence of no job, which fills a step up to the size of a graph.
        self.padding = Advance(0, 0, [0], spare_blocks, num_scored=0, samples=False, state_slot=spare_slot)

    def copy(self, copy: Copy) -> None:
        pool = self._states if copy.pool is None else self._blocks[copy.pool]
        if not pool.numel():  # its layers are all another stage's
            return
        if pool.is_cpu:
            raw = pool.view(torch.uint8).numpy()  # numpy copies with memcpy, and has no bfloat16
            raw[copy.target] = raw[copy.source]
        else:
            pool[copy.target].copy_(pool[copy.source])

    def step(self, inputs: Inputs, rows: int, sequences: Sequences | None, encodings: list[tuple[slice, Any]]) -> Step:
        """What the layers need for the first so many rows of the inputs."""
        positions, table_starts, slots = inputs.positions[:rows], inputs.table_starts[:rows], inputs.state_slots[:rows]
        caches: dict[int, Cache] = {
            layer: KvCache(spec.cache, blocks[:, index], positions, table_starts, table, sequences)
            for spec, blocks, table in zip(self._specs, self._blocks, inputs.block_tables, strict=True)
            for index, layer in enumerate(spec.layers)
        }
        for index, layer in enumerate(self._state_layers):
            caches[layer] = StateCache(self._states[:, index], positions, slots, sequences)
        rope_positions = None if inputs.rope_positions is None else inputs.rope_positions[:, :rows]
        return Step(positions, caches, rope_positions, encodings, sequences)
