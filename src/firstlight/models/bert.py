"""BERT, RoBERTa and XLM-RoBERTa. A step holds whole texts, and nothing is cached."""

from collections.abc import Iterator

import msgspec
import torch
from torch import Tensor, nn

from firstlight.config.families.bert import BertSettings
from firstlight.config.spec import AttentionSpec, LayerSpec, ModelSpec
from firstlight.kernels.interface import Texts
from firstlight.layers.base import Backend, Layer, Weight, tensor_weight
from firstlight.layers.encoder import attach
from firstlight.layers.linear import Linear
from firstlight.layers.norm import LayerNorm
from firstlight.layers.step import Step
from firstlight.layers.vocabulary import Embedding
from firstlight.models.base import CausalModel


class Bert(CausalModel):
    def __init__(self, backend: Backend, spec: ModelSpec) -> None:
        super().__init__(backend, spec)
        assert spec.pooling is not None
        settings, hidden = msgspec.convert(spec.settings, BertSettings), spec.hidden_size
        self._mode = spec.pooling.mode
        self.embeddings = BertEmbeddings(backend, spec, settings)
        layers = nn.ModuleList(BertLayer(backend, spec, layer, settings) for layer in spec.layers)
        self._layers = tuple(attach(self, "encoder.layer", layers))
        self._classifier: tuple[Linear, Linear] | None = None
        if num_labels := spec.pooling.num_labels:
            names = (
                ("classifier.dense", "classifier.out_proj") if settings.is_roberta else ("pooler.dense", "classifier")
            )
            self._classifier = (
                attach(self, names[0], Linear(backend, hidden, hidden, bias=True, dtype=backend.dtype)),
                attach(self, names[1], Linear(backend, hidden, num_labels, bias=True, dtype=backend.dtype)),
            )

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embeddings.look_up(token_ids)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        """Each text's last row is left holding its pooled vector."""
        texts = Texts(step.positions, step.sequences)
        x = self.embeddings.forward(x, step.positions)
        for layer in self._layers:
            x = layer(x, texts)
        if self._mode != "last":
            self.backend.kernels.pool_texts(x, texts, self._mode)
        return x

    def pooled(self, hidden: Tensor) -> Tensor:
        if self._classifier is None:
            return hidden
        dense, out = self._classifier
        x = dense.forward(hidden)
        self.backend.kernels.call_out(_tanh_in_place, x)
        return out.forward(x)

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError("an encoder is only ever pooled")


def _tanh_in_place(x: Tensor) -> None:
    x.tanh_()


class BertEmbeddings(Layer):
    """A token's id comes with its type, which tells the texts of a pair apart, as id + type * vocab_size."""

    def __init__(self, backend: Backend, spec: ModelSpec, settings: BertSettings) -> None:
        super().__init__()
        self.kernels, width = backend.kernels, spec.hidden_size
        self._vocab_size, self._first_position = spec.vocab_size, settings.first_position
        self.word_embeddings = Embedding(backend, width, spec.vocab_size)
        self.LayerNorm = LayerNorm(backend, width, spec.rms_norm_eps)
        self._types = torch.zeros(settings.num_token_types, width, device=self.kernels.device)
        self._positions = torch.zeros(settings.first_position + spec.max_positions, width, device=self.kernels.device)

    def look_up(self, token_ids: Tensor) -> Tensor:
        words = self.kernels.new_rows(len(token_ids), 1).view(torch.int32).view(-1)
        self.kernels.call_out(self._find_words, token_ids, words)
        x = self.word_embeddings.look_up(words)
        self.kernels.call_out(self._add_types, token_ids, x)
        return x

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        places = self.kernels.new_rows(*x.shape)
        self.kernels.call_out(self._find_places, positions, places)
        return self.LayerNorm.forward(places, x)

    def weights(self, path: str) -> Iterator[Weight]:
        yield tensor_weight(f"{path}.token_type_embeddings.weight", self._types)
        yield tensor_weight(f"{path}.position_embeddings.weight", self._positions)

    def _find_words(self, token_ids: Tensor, words: Tensor) -> None:
        torch.remainder(token_ids, self._vocab_size, out=words)

    def _add_types(self, token_ids: Tensor, x: Tensor) -> None:
        x += self._types.index_select(0, token_ids // self._vocab_size)

    def _find_places(self, positions: Tensor, places: Tensor) -> None:
        torch.index_select(self._positions[self._first_position :], 0, positions, out=places)


class BertLayer(nn.Module):
    """Each norm comes after its sum, and is itself the next residual."""

    def __init__(self, backend: Backend, model: ModelSpec, spec: LayerSpec, settings: BertSettings) -> None:
        super().__init__()
        assert isinstance(spec.mixer, AttentionSpec)
        self.kernels, self._heads, self._exact_gelu = backend.kernels, spec.mixer.heads, settings.exact_gelu
        width, eps = model.hidden_size, model.rms_norm_eps
        parts = dict.fromkeys(("query", "key", "value"), width)
        self._attention = (
            attach(self, "attention.self.qkv", Linear(backend, width, parts, bias=True)),
            attach(self, "attention.output.dense", Linear(backend, width, width, bias=True)),
            attach(self, "attention.output.LayerNorm", LayerNorm(backend, width, eps)),
        )
        self._mlp = (
            attach(self, "intermediate.dense", Linear(backend, width, spec.mlp.width, bias=True)),
            attach(self, "output.dense", Linear(backend, spec.mlp.width, width, bias=True)),
            attach(self, "output.LayerNorm", LayerNorm(backend, width, eps)),
        )

    def forward(self, x: Tensor, texts: Texts) -> Tensor:
        qkv, out, norm = self._attention
        x = norm.forward(out.forward(self.kernels.attend_within_texts(qkv.forward(x), texts, self._heads)), x)
        up, down, norm = self._mlp
        return norm.forward(down.forward(self.kernels.gelu(up.forward(x), exact=self._exact_gelu)), x)
