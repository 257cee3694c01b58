from collections.abc import Callable
from dataclasses import dataclass

from firstlight.config.model_config import ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.source import Source
from firstlight.config.spec import EncoderSpec, ModelSpec


def _same_name(name: str, spec: ModelSpec) -> str:
    return name


@dataclass(frozen=True)
class Family:
    """All that the front knows of an architecture. It imports no torch: only the engine imports `model_class`."""

    # Reads the language model's config, and raises `ModelError` for a value that the model would not honour.
    read_spec: Callable[[ModelConfig], ModelSpec]
    # From a tensor's name in the checkpoint to its name in the model, or to None if it is not loaded.
    rename: Callable[[str, ModelSpec], str | None] = _same_name
    # As `module:Class`: a subclass of `firstlight.models.base.CausalModel`. This one builds what the spec describes.
    model_class: str = "firstlight.models.decoder:Decoder"
    # For checkpoints that ship no tokenizer: the model whose tokenizer they were trained with.
    borrowed_tokenizer: str | None = None
    # Reads the whole config, and the preprocessor's files. None if this checkpoint has no encoder.
    # The options may bound the largest medium.
    read_encoder: Callable[[ModelConfig, Source, EngineOptions], EncoderSpec | None] | None = None
