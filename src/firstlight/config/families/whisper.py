"""Whisper: an encoder of a fixed window of sound, and a decoder that attends to it in every layer."""

from typing import Any

import msgspec

from firstlight.config.encoder_blocks import BlocksSpec
from firstlight.config.families.family import Family
from firstlight.config.kv_dtype import float_kv_dtype
from firstlight.config.model_config import COUNT, TOKEN_IDS, ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.source import Source
from firstlight.config.spec import AttentionSpec, EncoderSpec, LayerSpec, MlpSpec, ModelSpec, Names
from firstlight.config.text_files import read_json
from firstlight.exceptions import ModelError, OptionError
from firstlight.readers import Boolean, Integer

CONVOLUTION_SIZE = 3
FRAMES_PER_POSITION = 2  # the stride of the second convolution
_EPS = 1e-5
_ENGLISH_VOCABULARY = 51864  # of the checkpoints named `.en`
_GENERATION = "generation_config.json"


class WhisperSettings(msgspec.Struct, frozen=True):
    blocks: BlocksSpec
    mel_bins: int
    positions: int  # that a window is encoded to
    decoder_depth: int
    context_dtype: str  # of the keys and values that the decoder attends to
    is_multilingual: bool
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    latest_first_timestamp: int | None  # counted from the first of them

    @classmethod
    def of(cls, encoder: EncoderSpec) -> "WhisperSettings":
        return msgspec.convert(encoder.settings, cls)

    @property
    def frames(self) -> int:
        return FRAMES_PER_POSITION * self.positions

    @property
    def multiplies(self) -> int:
        """For one window: the convolutions, the blocks, and the keys and values for each layer of the decoder."""
        width = self.blocks.width
        convolutions = CONVOLUTION_SIZE * width * (self.frames * self.mel_bins + self.positions * width)
        return (
            convolutions + self.blocks.multiplies(self.positions) + self.decoder_depth * self.positions * 2 * width**2
        )

    @property
    def encoded_bytes(self) -> int:
        per_position = 2 * self.blocks.width * (4 if self.context_dtype == "float32" else 2)
        return self.decoder_depth * per_position * (self.positions + -self.positions % 16)


def _read_heads(config: ModelConfig, key: str) -> int:
    width, heads = config.get("d_model", COUNT), int(config.get(key, COUNT))
    if width % (2 * heads):
        raise ModelError(
            f"{config.origin} has a `d_model` of {width}, and `{key}` is {heads}",
            note="the heads must divide it, into parts of even size",
        )
    return heads


def _count_positions(config: ModelConfig) -> int:
    return int(config.get("max_target_positions", COUNT, 448))


def _check_context(config: ModelConfig, options: EngineOptions) -> None:
    """Its positions are a table, so no setting lets it go past the last."""
    if (options.max_model_len or 0) > (limit := _count_positions(config)):
        raise OptionError(
            f"`--max-model-len` is {options.max_model_len}, and Whisper has positions for {limit} tokens",
            note="that is for each window of a recording, which may have any number of them",
            hint="leave it out",
        )


def _read_spec(config: ModelConfig) -> ModelSpec:
    config.require(activation_function="gelu", scale_embedding=False)
    width, heads = config.get("d_model", COUNT), _read_heads(config, "decoder_attention_heads")
    attention = AttentionSpec(heads, heads, width // heads, rope=None, qkv_bias=True, output_bias=True)
    # This MLP has no gate, but attention to the encoder has as many weights as the gate would.
    layer = LayerSpec(attention, MlpSpec(config.get("decoder_ffn_dim", COUNT), bias=True))
    return ModelSpec(
        vocab_size=config.get("vocab_size", COUNT),
        hidden_size=width,
        layers=(layer,) * config.get("decoder_layers", Integer(1, 4096)),
        max_positions=_count_positions(config),
        rms_norm_eps=_EPS,
        tied_embeddings=config.get("tie_word_embeddings", Boolean(), True),
        names=Names(embedding="model.decoder.embed_tokens"),
    )


def _read_encoder(config: ModelConfig, source: Source, options: EngineOptions) -> EncoderSpec:
    _check_context(config, options)
    width, vocab_size = config.get("d_model", COUNT), config.get("vocab_size", COUNT)
    generation = ModelConfig(read_json(source.folder / _GENERATION, optional=True), _GENERATION)

    def token_ids(key: str) -> tuple[int, ...]:
        listed: list[Any] = generation.get(key, TOKEN_IDS, config.get(key, TOKEN_IDS, []))
        return tuple(token_id for token_id in listed if 0 <= token_id < vocab_size)

    blocks = BlocksSpec(
        depth=config.get("encoder_layers", Integer(1, 4096)),
        width=width,
        heads=_read_heads(config, "encoder_attention_heads"),
        mlp_width=config.get("encoder_ffn_dim", COUNT),
        eps=_EPS,
        exact_gelu=True,
        key_bias=False,
    )
    settings = WhisperSettings(
        blocks,
        mel_bins=config.get("num_mel_bins", Integer(1, 1024), 80),
        positions=config.get("max_source_positions", Integer(50, 2**16), 1500),
        decoder_depth=config.get("decoder_layers", COUNT),
        context_dtype=float_kv_dtype(options),
        is_multilingual=generation.get("is_multilingual", Boolean(), vocab_size != _ENGLISH_VOCABULARY),
        suppressed=token_ids("suppress_tokens"),
        suppressed_first=token_ids("begin_suppress_tokens"),
        latest_first_timestamp=generation.get("max_initial_timestamp_index", Integer(), None),
    )
    convolved_bytes = 4 * settings.frames * (2 * width + settings.mel_bins) * CONVOLUTION_SIZE
    return EncoderSpec(
        kinds=("audio",),
        processor="firstlight.frontend.media.whisper:WhisperProcessor",
        prefixes=("model.encoder.",),
        num_weights=blocks.num_weights + width * (CONVOLUTION_SIZE * (settings.mel_bins + width) + settings.positions),
        max_encoded_bytes=settings.encoded_bytes,
        max_working_bytes=max(convolved_bytes, blocks.working_bytes(settings.positions)),
        width=blocks.mlp_width,
        head_dim=blocks.head_dim,
        settings=msgspec.to_builtins(settings),
        is_attended_to=True,
    )


def _rename(name: str, spec: ModelSpec) -> str:
    return "lm_head.weight" if name == "proj_out.weight" else name


FAMILIES = {
    "WhisperForConditionalGeneration": Family(
        _read_spec, _rename, "firstlight.models.whisper:Whisper", read_encoder=_read_encoder
    )
}
