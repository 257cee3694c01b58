"""BERT, RoBERTa and XLM-RoBERTa: encoders in which every token sees its whole text."""

import re
from functools import partial

from msgspec import Struct, to_builtins

from firstlight.config.families import parts
from firstlight.config.families.family import Family
from firstlight.config.model_config import COUNT, POSITIVE, ModelConfig
from firstlight.config.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, Names
from firstlight.exceptions import ModelError
from firstlight.readers import Integer, OneOf

_ACTIVATIONS = OneOf("gelu", "gelu_new", gelu_pytorch_tanh="gelu_new")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
# The heads that the encoder was pretrained with, and buffers that older transformers saved.
_UNUSED = ("cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids")


class BertSettings(Struct, frozen=True):
    is_roberta: bool
    exact_gelu: bool
    num_token_types: int
    first_position: int  # the row of the table that a text's first token takes


def _read(config: ModelConfig, *, is_roberta: bool) -> ModelSpec:
    config.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    hidden, heads = config.get("hidden_size", COUNT), config.get("num_attention_heads", COUNT)
    if hidden % heads:
        raise ModelError(f"{config.origin} has {heads} heads, which do not divide its hidden size of {hidden}")
    settings = BertSettings(
        is_roberta=is_roberta,
        exact_gelu=config.get("hidden_act", _ACTIVATIONS, "gelu") == "gelu",
        num_token_types=config.get("type_vocab_size", Integer(1, 16), 2),
        first_position=config.get("pad_token_id", Integer(), 1) + 1 if is_roberta else 0,
    )
    attention = AttentionSpec(heads, heads, hidden // heads, rope=None, qkv_bias=True, output_bias=True)
    mlp = MlpSpec(config.get("intermediate_size", COUNT), bias=True, gated=False)
    table_rows = config.get("max_position_embeddings", Integer(settings.first_position + 1, 2**20), 512)
    return ModelSpec(
        vocab_size=config.get("vocab_size", Integer(1, 2**26)),  # times the types, it has to fit an int32
        hidden_size=hidden,
        layers=(LayerSpec(attention, mlp),) * parts.count_layers(config),
        max_positions=table_rows - settings.first_position,
        rms_norm_eps=config.get("layer_norm_eps", POSITIVE, 1e-12),
        tied_embeddings=True,  # it has no head of its own
        names=Names(embedding="embeddings.word_embeddings"),
        settings=to_builtins(settings),
        is_bidirectional=True,
    )


def _rename(name: str, spec: ModelSpec) -> str | None:
    path, dot, last = re.sub(r"^(bert|roberta)\.", "", name).rpartition(".")
    name, classifies = path + dot + _OLD_NAMES.get(last, last), bool(spec.pooling and spec.pooling.num_labels)
    unused = _UNUSED + ("classifier.",) * (not classifies)
    if not classifies or spec.settings["is_roberta"]:
        unused += ("pooler.",)
    return None if name.startswith(unused) else name


ENCODERS = {
    stem + task: Family(partial(_read, is_roberta=stem != "Bert"), _rename, "firstlight.models.bert:Bert")
    for stem in ("Bert", "Roberta", "XLMRoberta")
    for task in ("Model", "ForMaskedLM", "ForSequenceClassification")
}
