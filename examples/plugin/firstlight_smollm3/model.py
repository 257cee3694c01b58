"""SmolLM3 is Llama with no rotary positions in some layers."""

from typing import Any

from torch import Tensor, nn

from firstlight.modeling import Decoder, SelfAttention


class UnrotatedAttention(SelfAttention):
    def forward(self, x: Tensor, rotation: Tensor | None, cache: Any) -> Tensor:
        return super().forward(x, None, cache)


class SmolLM3(Decoder):
    def new_mixer(self, index: int) -> tuple[str, nn.Module]:
        if self.spec.settings["no_rope_layers"][index]:  # despite its name, 1 for a layer with rope
            return super().new_mixer(index)
        return "self_attn", UnrotatedAttention(self.backend, self.spec, self.spec.layers[index].mixer)
