from torch import Tensor, nn

from firstlight.config.spec import AttentionSpec, ModelSpec
from firstlight.kernels.interface import HeadNorms, KvCache
from firstlight.layers.base import Backend
from firstlight.layers.linear import Linear, SummedLinear
from firstlight.layers.norm import RMSNorm


class SelfAttention(nn.Module):
    """Grouped-query attention over the paged cache, with rotary positions, and optionally head norms and a gate."""

    def __init__(self, backend: Backend, model: ModelSpec, spec: AttentionSpec) -> None:
        super().__init__()
        self.kernels = backend.kernels
        self.spec = spec
        heads, kv = (backend.share.heads(count).times(spec.head_dim) for count in (spec.heads, spec.kv_heads))
        parts = {"q_proj": heads.times(1 + spec.gated), "k_proj": kv, "v_proj": kv}
        self.qkv_proj = Linear(backend, model.hidden_size, parts, bias=spec.qkv_bias)
        self.o_proj = SummedLinear(backend, heads, model.hidden_size, bias=spec.output_bias)
        self.norms = None
        if spec.qk_norm:
            self.q_norm = RMSNorm(backend, spec.head_dim, model.rms_norm_eps, model.norm_offset)
            self.k_norm = RMSNorm(backend, spec.head_dim, model.rms_norm_eps, model.norm_offset)
            self.norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, model.rms_norm_eps)

    def forward(self, x: Tensor, rotation: Tensor | None, cache: KvCache) -> Tensor:
        heads = self.kernels.attention(self.qkv_proj(x), rotation, cache, self.norms, gated=self.spec.gated)
        return self.o_proj.forward(heads)
