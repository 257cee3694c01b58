"""Which layers, heads, channels and experts each rank holds. The front plans by this, and layers load by it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Self

from msgspec.structs import replace

from firstlight.config.parallel import Place
from firstlight.config.quantization.scheme import Quantization
from firstlight.config.spec import (
    AttentionSpec,
    DeltaNetSpec,
    LatentAttentionSpec,
    LayerSpec,
    LightningSpec,
    MixerSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
)

_VECTOR = 16  # an uneven cut falls on multiples of this where it can, which every rung's tiles like


@dataclass(frozen=True)
class Cut:
    """One side of a tensor, parted between the shards. Shards that share a head have the same run."""

    runs: tuple[range, ...]  # by shard
    shard: int = 0

    @property
    def total(self) -> int:
        return self.runs[-1].stop

    @property
    def own(self) -> range:
        return self.runs[self.shard]

    @property
    def size(self) -> int:
        return len(self.own)

    def times(self, width: int) -> "Cut":
        """From heads to their channels."""
        return Cut(tuple(range(run.start * width, run.stop * width) for run in self.runs), self.shard)


@dataclass(frozen=True)
class Share:
    """A rank's part of a model. `config.split_checks` has made sure that the model can be parted so.

    No group of quantized inputs is ever taken apart, so a shard holds the very codes and scales that one rank would.
    """

    place: Place = field(default_factory=Place)
    group_sizes: frozenset[int] = frozenset()  # of the inputs that share a scale
    scattered_groups: bool = False  # activation order

    @classmethod
    def at(cls, place: Place, quantization: Quantization | None) -> Self:
        schemes = quantization.schemes if quantization else ()
        sizes = frozenset(scheme.group_size for scheme in schemes if scheme.group_size)
        return cls(place, sizes, any(scheme.ordered for scheme in schemes))

    @property
    def num_shards(self) -> int:
        return self.place.split.shards

    def layers(self, count: int) -> range:
        """Spare layers go to the stages before the last, which has the head to compute, and last to the first."""
        stages = self.place.split.stages
        each, spare = divmod(count, stages)
        return _runs(each + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages))[self.place.stage]

    def holds_embedding(self, model: ModelSpec) -> bool:
        return self.place.is_first_stage or (model.tied_embeddings and self.place.is_last_stage and not model.pooling)

    def heads(self, count: int) -> Cut:
        """With fewer heads than shards, neighbours hold copies of one."""
        firsts = (shard * count // self.num_shards for shard in range(self.num_shards))
        return Cut(tuple(range(first, first + max(1, count // self.num_shards)) for first in firsts), self.place.shard)

    def channels(self, count: int) -> Cut:
        """In equal runs if those suit the groups, and else in nearly equal numbers of whole groups."""
        even = self._deal(count)
        if count % self.num_shards == 0 and self._follows_groups(even):
            return even
        units = math.lcm(_VECTOR, *self.group_sizes), math.lcm(*self.group_sizes)
        return next((self._deal(count, unit) for unit in units if -(-count // unit) >= self.num_shards), even)

    def can_cut_inputs(self, cut: Cut) -> bool:
        """Whether each shard can multiply its own run of a matrix's inputs."""
        return self.num_shards == 1 or (not self.scattered_groups and self._follows_groups(cut))

    def holds_whole_experts(self, spec: MoeSpec) -> bool:
        """Experts are most of a model, so an uneven cut of them would leave one shard far fuller than the rest."""
        return self.place.split.whole_experts or not self.can_cut_inputs(self._deal(spec.width))

    def experts(self, spec: MoeSpec) -> tuple[range, Cut]:
        """Which of them this shard holds, and what of their width."""
        if self.holds_whole_experts(spec):
            return self._deal(spec.router.num_experts).own, Cut((range(spec.width),))
        return range(spec.router.num_experts), self.channels(spec.width)

    def of_model(self, spec: ModelSpec) -> ModelSpec:
        """The vocabulary stays whole, as the sampler meets it."""
        if self.place.split.num_ranks == 1:
            return spec
        return replace(spec, layers=tuple(self.of_layer(spec.layers[index]) for index in self.layers(len(spec.layers))))

    def of_layer(self, spec: LayerSpec) -> LayerSpec:
        return LayerSpec(self._of_mixer(spec.mixer), self._of_mlp(spec.mlp))

    def of_latent_attention(self, spec: LatentAttentionSpec) -> LatentAttentionSpec:
        return replace(spec, heads=self.heads(spec.heads).size)

    def of_delta_net(self, spec: DeltaNetSpec) -> DeltaNetSpec:
        return replace(spec, key_heads=self.heads(spec.key_heads).size, value_heads=self.heads(spec.value_heads).size)

    def of_lightning(self, spec: LightningSpec) -> LightningSpec:
        heads, groups = self.heads(spec.heads).own, spec.norm_groups // self.num_shards
        return replace(spec, heads=len(heads), norm_groups=groups, first_head=heads.start, all_heads=spec.heads)

    def _of_mixer(self, spec: MixerSpec) -> MixerSpec:
        match spec:
            case AttentionSpec():
                return replace(spec, heads=self.heads(spec.heads).size, kv_heads=self.heads(spec.kv_heads).size)
            case LatentAttentionSpec():
                return self.of_latent_attention(spec)
            case DeltaNetSpec():
                return self.of_delta_net(spec)
            case LightningSpec():
                return self.of_lightning(spec)

    def _of_mlp(self, spec: MlpSpec | MoeSpec) -> MlpSpec | MoeSpec:
        if isinstance(spec, MlpSpec):
            return replace(spec, width=self.channels(spec.width).size)
        (held, width), shared = self.experts(spec), self.channels(spec.shared_width)
        elsewhere = spec.router.num_experts - len(held)
        return replace(spec, width=width.size, shared_width=shared.size, num_elsewhere=elsewhere)

    def _deal(self, count: int, unit: int = 1) -> Cut:
        each, spare = divmod(-(-count // unit), self.num_shards)
        runs = _runs((each + (shard < spare)) * unit for shard in range(self.num_shards))
        return Cut(tuple(range(count)[run.start : run.stop] for run in runs), self.place.shard)

    def _follows_groups(self, cut: Cut) -> bool:
        """Each run starts where a group does, or lies within one."""
        pairs = ((run, size) for run in cut.runs for size in self.group_sizes)
        return all(run.start % size == 0 or run.start // size == (run.stop - 1) // size for run, size in pairs)


def _runs(lengths: Iterable[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
