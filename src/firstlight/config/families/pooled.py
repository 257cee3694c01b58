"""The family of a model that embeds or classifies: an encoder, or a decoder without its vocabulary's head."""

import re
from dataclasses import replace

from msgspec import structs

from firstlight.config.families.bert import ENCODERS
from firstlight.config.families.family import Family
from firstlight.config.families.registry import families
from firstlight.config.model_config import ModelConfig
from firstlight.config.spec import ModelSpec, PoolingSpec
from firstlight.exceptions import ModelError
from firstlight.log import quote
from firstlight.readers import Boolean

_SUFFIX = re.compile(r"(Model|ForCausalLM|ForConditionalGeneration|ForSequenceClassification)$")
_IN_THE_BODY = ("layers.", "norm.", "embed_tokens.", "word_embeddings.")  # a bare decoder is saved without `model.`


def decoder_behind(architecture: str) -> Family | None:
    return families().get(_SUFFIX.sub("ForCausalLM", architecture))


def check_can_pool(architecture: str) -> None:
    if architecture not in ENCODERS and decoder_behind(architecture) is None:
        stems = [name.removesuffix("ForCausalLM") for name in families() if name.endswith("ForCausalLM")]
        raise ModelError(
            f"the architecture {quote(architecture)} is not supported for embedding or classifying",
            note=f"BERT, RoBERTa and XLM-RoBERTa are, and these decoders: {', '.join(stems)}",
            hint="choose a model of one of those; transformers' modules serve only to generate",
            kind="unknown-architecture",
        )


def pooled_family(architecture: str, config: ModelConfig, pooling: PoolingSpec) -> Family:
    """For an architecture that has passed `check_can_pool`."""
    base = ENCODERS.get(architecture) or _without_head(architecture, config)

    def read_spec(config: ModelConfig) -> ModelSpec:
        return structs.replace(base.read_spec(config), pooling=pooling, tied_embeddings=True)

    return replace(base, read_spec=read_spec, read_encoder=None)


def _without_head(architecture: str, config: ModelConfig) -> Family:
    config.require(is_causal=True, use_bidirectional_attention=False)
    base, is_tied = decoder_behind(architecture), config.get("tie_word_embeddings", Boolean(), False)
    assert base is not None

    def rename(name: str, spec: ModelSpec) -> str | None:
        if name.startswith("score."):
            return name if spec.pooling and spec.pooling.num_labels else None
        if name.startswith("lm_head.") and not is_tied:  # a tied one may stand in for the embedding
            return None
        return base.rename(f"model.{name}" if name.startswith(_IN_THE_BODY) else name, spec)

    return replace(base, rename=rename)
