from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor, nn

from firstlight.config.spec import ModelSpec
from firstlight.layers.base import Backend
from firstlight.layers.step import Encoding, Step
from firstlight.plan import Medium


class CausalModel(nn.Module, ABC):
    """What the runner asks of a family's model class.

    The runner builds it, and the loader then fills every `Layer` in it from the tensors named by that layer's path.
    Tensors passed and returned have one row per token of the step, and activations are float32. A model that does its
    arithmetic only through layers is recorded once and replayed natively; any other runs from Python, and says so.

    `spec` is the whole model's, and `backend.share` says what of it this rank holds. Every stage is asked to `embed`
    and go `forward`, and passes its activations on by itself. Only the last is asked for logits.
    """

    loads_itself: ClassVar[bool] = False  # its constructor reads the weights, and the loader does not
    can_be_split: ClassVar[bool] = False

    def __init__(self, backend: Backend, spec: ModelSpec) -> None:
        super().__init__()
        self.backend = backend
        self.spec = spec

    def encode(self, medium: Medium) -> Encoding:
        """For a model whose spec has an encoder. It is called on the first stage, from Python and never recorded."""
        raise NotImplementedError

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor:
        """From int32 [rows] to [rows, hidden_size]."""

    @abstractmethod
    def forward(self, x: Tensor, step: Step) -> Tensor:
        """From embeddings, which it may overwrite, to final hidden states. Layer i updates `step.caches[i]`."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """From some rows of final hidden states to [rows, vocab_size]."""

    def pooled(self, hidden: Tensor) -> Tensor:
        """In place of `logits` where the spec has `pooling`: from prompts' last rows to their vectors."""
        return hidden
