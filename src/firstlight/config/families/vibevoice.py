"""VibeVoice-ASR: two convolutional encoders of sound in front of Qwen2, as first published and as transformers has it.

The model's tensors go by the names of the second.
"""

import math
import re

import msgspec
from msgspec import Struct

from firstlight.config.families import llama
from firstlight.config.families.family import Family
from firstlight.config.model_config import COUNT, POSITIVE, ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.sound_convolutions import ConvolutionsSpec
from firstlight.config.source import Source
from firstlight.config.spec import EncoderSpec, ModelSpec
from firstlight.config.text_files import read_json
from firstlight.exceptions import ModelError
from firstlight.readers import Boolean, Integer, JsonObject, ListOf, Number

MAX_SECONDS = 61 * 60  # it was trained on an hour
_PREFIXES = ("acoustic_tokenizer_encoder.", "semantic_tokenizer_encoder.", "multi_modal_projector.")
_LATENT_WIDTHS = {"acoustic": 64, "semantic": 128}
_RATIOS, _DEPTHS = [2, 2, 4, 5, 5, 8], [3, 3, 3, 3, 3, 3, 8]
_RATIO_LIST, _DEPTH_LIST = ListOf(Integer(1, 4096), longest=12), ListOf(Integer(0, 256))


class Hearing(Struct, frozen=True):
    """The settings of the encoder's spec."""

    acoustic: ConvolutionsSpec
    semantic: ConvolutionsSpec
    hidden_size: int
    # How a last frame that is not whole is filled: with silence, or else with zeros at each convolution's input.
    pads_samples: bool
    rate: int
    loudness_db: float | None  # to which a recording is brought
    loudness_eps: float

    @classmethod
    def of(cls, encoder: EncoderSpec) -> "Hearing":
        return msgspec.convert(encoder.settings, cls)

    @property
    def hop(self) -> int:
        return self.acoustic.hop

    @property
    def projector_multiplies(self) -> int:
        """For each frame."""
        return self.hidden_size * (self.acoustic.latent_width + self.semantic.latent_width + 2 * self.hidden_size)

    def frames(self, samples: int) -> int:
        return math.ceil(samples / self.hop)

    def encoded_bytes(self, samples: int) -> int:
        return 4 * self.frames(samples) * self.hidden_size

    def multiplies(self, samples: int) -> int:
        frames = self.frames(samples)
        heard = frames * self.hop if self.pads_samples else samples
        return self.acoustic.multiplies(heard) + self.semantic.multiplies(heard) + frames * self.projector_multiplies


def _section(config: ModelConfig, key: str) -> ModelConfig:
    return ModelConfig(config.get(key, JsonObject(), {}), f"`{key}` of {config.origin}")


def _original_convolutions(config: ModelConfig, name: str) -> ConvolutionsSpec:
    own = _section(config, f"{name}_tokenizer_config")
    own.require(channels=1, causal=True, mixer_layer="depthwise_conv", conv_norm="none", pad_mode="constant")
    own.require(conv_bias=True, layernorm="RMSNorm", layernorm_elementwise_affine=True, disable_last_norm=True)
    if isinstance(depths := own.values.get("encoder_depths"), str) and re.fullmatch(r"\d{1,3}(-\d{1,3})*", depths):
        own = ModelConfig({**own.values, "encoder_depths": [int(depth) for depth in depths.split("-")]}, own.origin)
    return ConvolutionsSpec(
        filters=own.get("encoder_n_filters", COUNT, 32),
        ratios=tuple(reversed(own.get("encoder_ratios", _RATIO_LIST, _RATIOS[::-1]))),  # the depths are in order
        depths=tuple(own.get("encoder_depths", _DEPTH_LIST, _DEPTHS)),
        size=own.get("kernel_size", Integer(1, 64), 7),
        expansion=4,
        latent_width=own.get("vae_dim", COUNT, _LATENT_WIDTHS[name]),
        eps=own.get("layernorm_eps", POSITIVE, 1e-5),
    )


def _converted_convolutions(config: ModelConfig, name: str) -> ConvolutionsSpec:
    own = _section(config, f"{name}_tokenizer_encoder_config")
    own.require(channels=1, hidden_act="gelu")
    return ConvolutionsSpec(
        filters=own.get("num_filters", COUNT, 32),
        ratios=tuple(own.get("downsampling_ratios", _RATIO_LIST, _RATIOS)),
        depths=tuple(own.get("depths", _DEPTH_LIST, _DEPTHS)),
        size=own.get("kernel_size", Integer(1, 64), 7),
        expansion=own.get("ffn_expansion", Integer(1, 64), 4),
        latent_width=own.get("hidden_size", COUNT, _LATENT_WIDTHS[name]),
        eps=own.get("rms_norm_eps", POSITIVE, 1e-5),
    )


def _read_extractor(source: Source) -> ModelConfig:
    """The original has neither file."""
    nested, flat = "processor_config.json", "preprocessor_config.json"
    own = _section(ModelConfig(read_json(source.folder / nested, optional=True), nested), "feature_extractor")
    return own if own.values else ModelConfig(read_json(source.folder / flat, optional=True), flat)


def _read_encoder(config: ModelConfig, source: Source, options: EngineOptions) -> EncoderSpec:
    is_original = "decoder_config" in config.values
    read = _original_convolutions if is_original else _converted_convolutions
    acoustic, semantic = both = read(config, "acoustic"), read(config, "semantic")
    for each in both:
        if len(each.depths) != len(each.ratios) + 1:
            raise ModelError(
                f"{config.origin} gives an encoder of sound {len(each.depths)} depths and {len(each.ratios)} ratios",
                note="there must be one depth more than ratios",
            )
    if acoustic.hop != semantic.hop:
        raise ModelError(
            f"{config.origin} gives the two encoders of sound frames of {acoustic.hop} and {semantic.hop} samples",
            note="their ratios must have the same product",
        )
    extractor, rates = _read_extractor(source), Integer(1000, 192_000)
    is_normalised = extractor.get("normalize_audio", Boolean(), True)
    hearing = Hearing(
        acoustic,
        semantic,
        hidden_size=config.get("hidden_size", COUNT),
        pads_samples=not is_original,
        rate=extractor.get("sampling_rate", rates, extractor.get("target_sample_rate", rates, 24000)),
        loudness_db=float(extractor.get("target_dB_FS", Number(-120, 0), -25)) if is_normalised else None,
        loudness_eps=extractor.get("eps", POSITIVE, 1e-6),
    )
    return EncoderSpec(
        kinds=("audio",),
        processor="firstlight.frontend.media.vibevoice:VibeVoiceProcessor",
        prefixes=_PREFIXES,
        num_weights=sum(each.num_weights for each in both) + hearing.projector_multiplies + 6 * hearing.hidden_size,
        max_encoded_bytes=hearing.encoded_bytes(MAX_SECONDS * hearing.rate),
        max_working_bytes=max(each.working_bytes for each in both),
        width=max(stage.width for each in both for stage in each.stages),
        head_dim=None,
        settings=msgspec.to_builtins(hearing),
    )


def _stage(number: str) -> str:
    return f"conv_layers.{int(number) - 1}" if int(number) else "stem"


def _rename_original(name: str) -> str:
    if match := re.fullmatch(r"(acoustic|semantic)_connector\.(.+)", name):
        return f"multi_modal_projector.{match[1]}_{re.sub('^fc', 'linear_', match[2])}"
    name = name.replace("_tokenizer.encoder.", "_tokenizer_encoder.")
    name = re.sub(r"\.(head|mixer)(\.conv)+\.", r".\1.conv.", name)
    name = re.sub(r"\.downsample_layers\.(\d{1,3})\.0\.", lambda match: f".{_stage(match[1])}.", name)
    return re.sub(r"\.stages\.(\d{1,3})\.", lambda match: f".{_stage(match[1])}.stage.", name)


def _rename(name: str, spec: ModelSpec) -> str | None:
    inner = name.removeprefix("model.")
    if match := re.fullmatch(r"language_model\.(?:model\.)*(.+)", inner):
        return match[1] if match[1].startswith("lm_head.") else f"model.{match[1]}"
    if inner.startswith("acoustic_tokenizer.decoder."):  # it makes sound, which a transcriber never does
        return None
    if (renamed := _rename_original(inner)).startswith(_PREFIXES):
        return renamed if spec.encoder else None
    return name


FAMILIES = dict.fromkeys(
    (f"VibeVoice{end}" for end in ("", "ForASRTraining", "AsrForConditionalGeneration", "ASRForConditionalGeneration")),
    Family(
        llama.read_qwen2,
        _rename,
        "firstlight.models.vibevoice:VibeVoiceAsr",
        read_encoder=_read_encoder,
        borrowed_tokenizer="Qwen/Qwen2.5-7B",
    ),
)
