"""What the ranks must have in common. They settle it while they start, each at the same point."""

import torch
from msgspec import structs

from firstlight.config.engine_config import EngineConfig
from firstlight.kernels.interface import Kernels
from firstlight.kernels.transfers import Fence, download
from firstlight.parallel.group import Group


def steps_overlap(config: EngineConfig, kernels: Kernels) -> bool:
    """Whether a step is started before the last has ended."""
    if config.speculation is not None:
        return False
    return kernels.device.type != "cpu" if config.async_scheduling is None else config.async_scheduling


def largest(group: Group, device: torch.device, own: int) -> int:
    """Of the numbers that the ranks bring, to the precision of float32. It waits for them all."""
    place = group.place
    if place.split.num_ranks == 1:
        return own
    value = torch.full((1, 1), float(own), device=device)
    if not place.is_first_stage:
        group.take_over(earlier := torch.empty_like(value))
        value = value.maximum(earlier)
    group.gather(value, shards := value.new_empty(place.split.shards, 1, 1))
    value = shards.amax(0)
    if not place.is_last_stage:
        group.pass_on(value)
    group.share(value := value.clone())
    value = download(value)
    Fence(device).wait()
    return int(value.item())


def with_agreed_block_size(config: EngineConfig, kernels: Kernels, group: Group) -> EngineConfig:
    """A rung may need larger blocks than were planned, and for the layers of one stage only."""
    size = largest(group, kernels.device, kernels.block_size(config))
    if size == config.memory.block_size:
        return config
    return structs.replace(config, memory=config.memory.with_block_size(size))
