"""The pre-norm decoder. A family's spec says what goes in its layers."""

from torch import Tensor, nn

from firstlight.config.spec import AttentionSpec, DeltaNetSpec, LatentAttentionSpec, LightningSpec, ModelSpec, MoeSpec
from firstlight.layers.attention import SelfAttention
from firstlight.layers.base import Absent, Backend
from firstlight.layers.delta_net import GatedDeltaNet
from firstlight.layers.exchange import pass_on, take_over
from firstlight.layers.latent_attention import LatentAttention
from firstlight.layers.lightning import LightningAttention
from firstlight.layers.linear import Linear
from firstlight.layers.mlp import GatedMLP
from firstlight.layers.moe import MixtureOfExperts
from firstlight.layers.norm import RMSNorm
from firstlight.layers.rotary import Rotary
from firstlight.layers.step import Cache, Step
from firstlight.layers.vocabulary import Embedding, Head
from firstlight.models.base import CausalModel


class Decoder(CausalModel):
    can_be_split = True

    def __init__(self, backend: Backend, spec: ModelSpec) -> None:
        super().__init__(backend, spec)
        share, sizes, count = backend.share, (spec.hidden_size, spec.vocab_size), len(spec.layers)
        self._place, self._own_layers = share.place, share.layers(count)
        self._embedding_name = spec.names.embedding.removeprefix("model.")
        embedding = Embedding(backend, *sizes) if share.holds_embedding(spec) else Absent()
        layers = (DecoderLayer(self, index) if index in self._own_layers else Absent() for index in range(count))
        norm = self.new_norm() if self._place.is_last_stage else Absent()
        self.model = nn.ModuleDict({self._embedding_name: embedding, "layers": nn.ModuleList(layers), "norm": norm})
        self.lm_head: nn.Module = Absent()
        if self._place.is_last_stage:
            self.lm_head = embedding if spec.tied_embeddings else Head(backend, *sizes)
        self.score: nn.Module = Absent()
        if self._place.is_last_stage and spec.pooling and spec.pooling.num_labels:
            self.score = Linear(backend, spec.hidden_size, spec.pooling.num_labels, dtype=backend.dtype)
        self._rotaries = {rope: Rotary(backend, rope) for rope in share.of_model(spec).ropes}

    def new_mixer(self, index: int) -> tuple[str, nn.Module]:
        """Its name in the checkpoint, and a module that takes x, the rotation of its rope, and its cache."""
        backend, model, mixer = self.backend, self.spec, self.spec.layers[index].mixer
        match mixer:
            case AttentionSpec():
                return model.names.attention, SelfAttention(backend, model, mixer)
            case LatentAttentionSpec():
                return model.names.attention, LatentAttention(backend, model, mixer)
            case DeltaNetSpec():
                return model.names.recurrent, GatedDeltaNet(backend, model, mixer)
            case LightningSpec():
                return model.names.recurrent, LightningAttention(backend, model, mixer)

    def new_mlp(self, index: int) -> nn.Module:
        if isinstance(mlp := self.spec.layers[index].mlp, MoeSpec):
            return MixtureOfExperts(self.backend, self.spec, mlp)
        return GatedMLP(self.backend, self.spec, mlp)

    def new_norm(self) -> RMSNorm:
        return RMSNorm(self.backend, self.spec.hidden_size, self.spec.rms_norm_eps, self.spec.norm_offset)

    def embed(self, token_ids: Tensor) -> Tensor:
        embedding = self.model[self._embedding_name]
        if isinstance(embedding, Embedding) and self._place.is_first_stage:
            return embedding.look_up(token_ids)
        return self.backend.kernels.new_rows(len(token_ids), self.spec.hidden_size)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        rotations = {rope: rotary(step.positions, step.rope_positions) for rope, rotary in self._rotaries.items()}
        if not self._place.is_first_stage:
            x = take_over(self.backend, len(x), self.spec.hidden_size)
        layers, residual = list(self.model["layers"].children()), None
        for index in self._own_layers:
            rope = self.spec.layers[index].mixer.rope
            x, residual = layers[index](x, residual, rope and rotations[rope], step.caches[index])
        if not self._place.is_last_stage:
            assert residual is not None
            pass_on(self.backend, x, residual)
            return x
        hidden: Tensor = self.model["norm"](x, residual)[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm_head.forward(hidden)
        return logits

    def pooled(self, hidden: Tensor) -> Tensor:
        return self.score.forward(hidden) if isinstance(self.score, Linear) else hidden


class DecoderLayer(nn.Module):
    def __init__(self, decoder: Decoder, index: int) -> None:
        super().__init__()
        self.input_layernorm = decoder.new_norm()
        self._mixer_name, mixer = decoder.new_mixer(index)
        self.add_module(self._mixer_name, mixer)
        self.post_attention_layernorm = decoder.new_norm()
        self.mlp = decoder.new_mlp(index)

    def forward(
        self, x: Tensor, residual: Tensor | None, rotation: Tensor | None, cache: Cache
    ) -> tuple[Tensor, Tensor]:
        mixer = getattr(self, self._mixer_name)
        x, stream = self.input_layernorm(x, residual)
        x, stream = self.post_attention_layernorm(mixer(x, rotation, cache), stream)
        return self.mlp(x), stream
