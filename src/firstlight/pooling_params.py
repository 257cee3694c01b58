"""How one request's embeddings, probabilities or scores are finished."""

from dataclasses import dataclass, replace

from firstlight.readers import Boolean, Integer, Maybe, Reader, Text, read_field

_READERS: dict[str, Reader] = {
    "use_activation": Maybe(Boolean()),
    "dimensions": Maybe(Integer(1)),
    "task": Maybe(Text(64)),
}


@dataclass(kw_only=True)
class PoolingParams:
    """None leaves a choice to the model and `--pooler-config`."""

    use_activation: bool | None = None  # normalise an embedding, or turn logits into probabilities
    dimensions: int | None = None  # cut an embedding to this length, before it is normalised
    task: str | None = None  # `embed` or `classify`; it has to be the model's

    def __post_init__(self) -> None:
        for name, reader in _READERS.items():
            setattr(self, name, read_field(name, reader, getattr(self, name)))

    def clone(self) -> "PoolingParams":
        """Checked again, in case a field was set since."""
        return replace(self)
