"""The pre-norm decoder that all built-in families share. A family says what goes in its layers."""

from abc import abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from firstlight.config.spec import LayerSpec, MixerSpec, MlpSpec, ModelSpec, MoeSpec
from firstlight.layers.base import Absent, Backend
from firstlight.layers.exchange import pass_on, take_over
from firstlight.layers.linear import Linear
from firstlight.layers.norm import RMSNorm
from firstlight.layers.rotary import Rotary
from firstlight.layers.step import Cache, Step
from firstlight.layers.vocabulary import Embedding, Head
from firstlight.models.base import CausalModel

Mixer = TypeVar("Mixer", bound=MixerSpec)
Mlp = TypeVar("Mlp", bound=MlpSpec | MoeSpec)


class Decoder(CausalModel, Generic[Mixer, Mlp]):
    """Its type arguments are the kinds of mixer and MLP that the family's specs hold."""

    can_be_split = True
    embedding_name: ClassVar[str] = "embed_tokens"
    norm_class: ClassVar[type[RMSNorm]] = RMSNorm

    def __init__(self, backend: Backend, spec: ModelSpec) -> None:
        super().__init__(backend, spec)
        share, sizes = backend.share, (spec.hidden_size, spec.vocab_size)
        self._place, self._own_layers = share.place, share.layers(len(spec.layers))
        embedding = Embedding(backend, *sizes) if share.holds_embedding(spec) else Absent()
        # Other stages' layers are made and dropped, since a family may count its calls to know which layer is next.
        made = enumerate(DecoderLayer(self, layer) for layer in spec.layers)
        layers = nn.ModuleList(layer if index in self._own_layers else Absent() for index, layer in made)
        norm = self.new_norm() if self._place.is_last_stage else Absent()
        self.model = nn.ModuleDict({self.embedding_name: embedding, "layers": layers, "norm": norm})
        self.lm_head: nn.Module = Absent()
        if self._place.is_last_stage:
            self.lm_head = embedding if spec.tied_embeddings else Head(backend, *sizes)
        self.score: nn.Module = Absent()
        if self._place.is_last_stage and spec.pooling and spec.pooling.num_labels:
            self.score = Linear(backend, spec.hidden_size, spec.pooling.num_labels, dtype=backend.dtype)
        self._rotaries = {rope: Rotary(backend, rope) for rope in share.of_model(spec).ropes}

    @abstractmethod
    def new_mixer(self, spec: Mixer) -> tuple[str, nn.Module]:
        """Its name in the checkpoint, and a module that takes x, the rotation of `spec.rope`, and its cache."""

    @abstractmethod
    def new_mlp(self, spec: Mlp) -> nn.Module: ...

    def new_norm(self) -> RMSNorm:
        return self.norm_class(self.backend, self.spec.hidden_size, self.spec.rms_norm_eps)

    def embed(self, token_ids: Tensor) -> Tensor:
        embedding = self.model[self.embedding_name]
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
    def __init__(self, family: Decoder[Any, Any], spec: LayerSpec) -> None:
        super().__init__()
        self.input_layernorm = family.new_norm()
        self._mixer_name, mixer = family.new_mixer(spec.mixer)
        self.add_module(self._mixer_name, mixer)
        self.post_attention_layernorm = family.new_norm()
        self.mlp = family.new_mlp(spec.mlp)

    def forward(
        self, x: Tensor, residual: Tensor | None, rotation: Tensor | None, cache: Cache
    ) -> tuple[Tensor, Tensor]:
        mixer = getattr(self, self._mixer_name)
        x, stream = self.input_layernorm(x, residual)
        x, stream = self.post_attention_layernorm(mixer(x, rotation, cache), stream)
        return self.mlp(x), stream
