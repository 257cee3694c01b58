"""Attention and the recurrent layers, by PyTorch's operators."""

import math
from functools import cached_property

import torch
from torch import Tensor

from firstlight.config.engine_config import EngineConfig
from firstlight.config.spec import (
    DeltaNetSpec,
    KvSpec,
    LatentAttentionSpec,
    LatentSpec,
    LightningSpec,
    StateSpec,
    padded,
)
from firstlight.kernels.cuda.operators import recurrent, varlen
from firstlight.kernels.cuda.operators.paged import attend_gathered, pad, store
from firstlight.kernels.interface import (
    DeltaWeights,
    HeadNorms,
    KvCache,
    LatentMaps,
    LightningWeights,
    Matrix,
    Norm,
    StateCache,
)
from firstlight.kernels.reference import TorchKernels
from firstlight.kernels.reference.rows import norm_and_rotate, rms_norm, rotate
from firstlight.log import logger


class MixerOperators(TorchKernels):
    _max_context = 0  # set by `prepare`

    @cached_property
    def varlen_attn(self) -> varlen.Operator | None:
        return varlen.find_operator() if self.device.type == "cuda" else None

    @cached_property
    def _probed(self) -> dict[tuple[int, bool, torch.dtype], bool]:
        return {}

    def prepare(self, config: EngineConfig) -> None:
        if config.kv_dtype == "int8":
            raise NotImplementedError("they have no 8-bit KV cache (`--kv-cache-dtype`)")
        super().prepare(config)
        self._max_context = config.memory.max_model_len

    def block_size(self, config: EngineConfig) -> int:
        size, dtype = config.memory.block_size, getattr(torch, config.kv_dtype)
        in_place = any(self._reads_in_place(layer.cache, dtype) for layer in config.own_spec.layers)
        return math.lcm(size, varlen.PAGE) if in_place else size

    def needs_host(self, config: EngineConfig) -> str | None:
        for cache in (layer.cache for layer in config.own_spec.layers):
            if not (isinstance(cache, StateSpec) or self._reads_in_place(cache, getattr(torch, config.kv_dtype))):
                return "latent attention" if isinstance(cache, LatentSpec) else "attention"
        return None

    def attention(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: KvCache,
        norms: HeadNorms | None,
        scale: float | None = None,
        gated: bool = False,
    ) -> Tensor:
        assert isinstance(cache.spec, KvSpec)
        kv_heads, dim = cache.spec.heads, cache.spec.head_dim
        q, k, v = qkv.unflatten(1, (-1, dim)).tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        q, gate = (q[:, ::2], q[:, 1::2]) if gated else (q, None)
        q, k = norm_and_rotate(q, k, norms, rotation)
        store(cache, pad(torch.cat([k, v], dim=1)).flatten(1))
        q, scale = pad(q).to(cache.data.dtype).contiguous(), dim**-0.5 if scale is None else scale
        if self.varlen_attn and cache.block_size % varlen.PAGE == 0 and self._reads_in_place(cache.spec, q.dtype):
            out = varlen.attend_in_place(self.varlen_attn, q, cache, scale, self._max_context)
        else:
            out = attend_gathered(q, cache, scale)
        out = out[..., :dim].float()
        return (out if gate is None else out * gate.sigmoid()).flatten(1)

    def new_latent_maps(self, spec: LatentAttentionSpec, dtype: torch.dtype) -> LatentMaps:
        """One matrix of each kind, whose data is [heads, outputs, inputs], padded with zeros."""

        def stack(outputs: int, inputs: int) -> tuple[Matrix]:
            data = torch.zeros(spec.heads, padded(outputs), padded(inputs), dtype=dtype, device=self.device)
            return (Matrix(data, dtype, outputs, inputs, gated=False),)

        return LatentMaps(stack(spec.kv_rank, spec.nope_dim), stack(spec.value_dim, spec.kv_rank))

    def write_latent_maps(self, maps: LatentMaps, kv_b: Tensor) -> None:
        (absorb,), (expand,) = maps
        to_keys, to_values = kv_b.unflatten(0, (len(absorb.data), -1)).split([absorb.inputs, expand.outputs], dim=1)
        _unpadded(absorb).copy_(to_keys.mT)
        _unpadded(expand).copy_(to_values)

    def latent_attention(
        self,
        spec: LatentAttentionSpec,
        q: Tensor,
        kv: Tensor,
        rotation: Tensor,
        cache: KvCache,
        norm: Norm,
        maps: LatentMaps,
    ) -> Tensor:
        def joined(latent: Tensor, to_turn: Tensor) -> Tensor:  # a dot product does not mind the new order of both
            turned = rotate(torch.cat([to_turn[..., ::2], to_turn[..., 1::2]], dim=-1), rotation)
            return torch.cat([pad(latent.to(cache.data.dtype)), pad(turned.to(cache.data.dtype))], dim=2)

        def by_head(x: Tensor, matrix: Matrix) -> Tensor:
            return (x.float().transpose(0, 1) @ _unpadded(matrix).float().mT).transpose(0, 1)

        q_nope, q_rope = q.unflatten(1, (spec.heads, -1)).split([spec.nope_dim, spec.rope.dims], dim=2)
        latent, k_rope = kv[:, None].split([spec.kv_rank, spec.rope.dims], dim=2)
        store(cache, joined(rms_norm(latent, None, *norm), k_rope).flatten(1))
        mixed = attend_gathered(joined(by_head(q_nope, maps.absorb[0]), q_rope), cache, spec.scale)
        return by_head(mixed[..., : spec.kv_rank], maps.expand[0]).flatten(1)

    def gated_delta(
        self, spec: DeltaNetSpec, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, state: StateCache, weights: DeltaWeights
    ) -> Tensor:
        return recurrent.gated_delta(spec, qkv, z, b, a, state, weights)

    def lightning_attention(
        self,
        spec: LightningSpec,
        qkv: Tensor,
        gate: Tensor,
        rotation: Tensor,
        state: StateCache,
        weights: LightningWeights,
    ) -> Tensor:
        return recurrent.lightning_attention(spec, qkv, gate, rotation, state, weights)

    def _reads_in_place(self, cache: KvSpec | LatentSpec | StateSpec, dtype: torch.dtype) -> bool:
        if not (self.varlen_attn and isinstance(cache, KvSpec) and varlen.suits(cache, dtype)):
            return False
        key = (cache.head_dim, cache.window is not None, dtype)
        if key not in self._probed:
            problem = varlen.probe(self.varlen_attn, *key, self.device)
            if problem and all(self._probed.values()):
                logger.warning(
                    "PyTorch's paged attention does not work here (%s); attention copies each context out of the "
                    "cache instead, which is slower",
                    problem,
                )
            self._probed[key] = problem is None
        return self._probed[key]


def _unpadded(stack: Matrix) -> Tensor:
    return stack.data[:, : stack.outputs, : stack.inputs]
