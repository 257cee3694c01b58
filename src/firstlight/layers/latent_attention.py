from collections.abc import Iterator

import torch
from torch import Tensor, nn

from firstlight.config.spec import LatentAttentionSpec, ModelSpec
from firstlight.kernels.interface import KvCache
from firstlight.layers.base import Backend, Layer, Portion, Side, Weight
from firstlight.layers.linear import Linear, SummedLinear
from firstlight.layers.norm import RMSNorm


class LatentAttention(nn.Module):
    """Multi-head latent attention. Only the compressed latent is cached, and keys and values are never formed.

    Every shard computes and caches the whole latent, and has its own heads.
    """

    def __init__(self, backend: Backend, model: ModelSpec, spec: LatentAttentionSpec) -> None:
        super().__init__()
        self.kernels = backend.kernels
        self.spec = backend.share.of_latent_attention(spec)
        heads = backend.share.heads(spec.heads)
        queries = heads.times(spec.nope_dim + spec.rope.dims)
        parts: dict[str, Side] = {"q_proj": queries} if spec.q_rank is None else {"q_a_proj": spec.q_rank}
        self.in_proj = Linear(backend, model.hidden_size, parts | {"kv_a_proj_with_mqa": spec.kv_rank + spec.rope.dims})
        if spec.q_rank is not None:
            self.q_a_layernorm = RMSNorm(backend, spec.q_rank, model.rms_norm_eps)
            self.q_b_proj = Linear(backend, spec.q_rank, queries)
        self.kv_a_layernorm = RMSNorm(backend, spec.kv_rank, model.rms_norm_eps)
        self.kv_b_proj = _Expansion(backend, spec)
        values = heads.times(spec.value_dim)
        self.o_proj = SummedLinear(backend, values, model.hidden_size, name=model.names.latent_output)

    def forward(self, x: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        q, kv = self.in_proj(x).split(self.in_proj.widths, dim=1)
        if self.spec.q_rank is not None:
            q = self.q_b_proj(self.q_a_layernorm(q, None)[0])
        norm, maps = self.kv_a_layernorm.fused, self.kv_b_proj.maps
        return self.o_proj.forward(self.kernels.latent_attention(self.spec, q, kv, rotation, cache, norm, maps))


class _Expansion(Layer):
    """From a latent to each head's key and value. It is held by head and partly transposed, so never quantized."""

    def __init__(self, backend: Backend, spec: LatentAttentionSpec) -> None:
        super().__init__()
        self.kernels = backend.kernels
        self.maps = self.kernels.new_latent_maps(backend.share.of_latent_attention(spec), backend.dtype)
        self.portion = Portion.of(backend.share.heads(spec.heads).times(spec.nope_dim + spec.value_dim), spec.kv_rank)

    def weights(self, path: str) -> Iterator[Weight]:
        pieces: list[Tensor] = []

        def write(first_row: int, values: Tensor) -> None:
            pieces.append(values.clone())
            if first_row + len(values) == self.portion.num_rows:
                self.kernels.write_latent_maps(self.maps, torch.cat(pieces))
                pieces.clear()

        yield Weight(f"{path}.weight", self.portion, write)
