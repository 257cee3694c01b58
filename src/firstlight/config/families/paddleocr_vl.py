"""PaddleOCR-VL: a SigLIP tower for pictures of any shape, before ERNIE 4.5, which is Llama with rope on three axes."""

import re

from firstlight.config.families import parts, towers
from firstlight.config.families.family import Family
from firstlight.config.model_config import COUNT, ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.source import Source
from firstlight.config.spec import EncoderSpec, LayerSpec, ModelSpec
from firstlight.config.vision import Area, TowerSpec, VisionSpec
from firstlight.readers import Integer

_FIRST_AREA = Area(147384, 2822400)  # of the first release. Later ones say less, and their clients ask for more
_TOWER = re.compile(r"(?:model\.)?visual\.vision_model\.(.*)|(?:mlp_AR|model\.projector)\.(.*)")
_UNUSED = ("head.", "embeddings.packing_position_embedding.")


def _read_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=131072,
        num_key_value_heads=2,
        head_dim=128,
        rms_norm_eps=1e-5,
        rope_theta=500000.0,
        tie_word_embeddings=True,
    )
    config.require(use_bias=False, rope_is_neox_style=True)
    layer = LayerSpec(parts.read_attention(config), parts.read_mlp(config))
    spec = parts.read_model(config, [layer] * parts.count_layers(config))
    return towers.with_rope_axes(spec, config, [16, 24, 24], interleaved=False)


def _read_encoder(config: ModelConfig, source: Source, options: EngineOptions) -> EncoderSpec:
    vision = towers.read_vision_config(config, patch_size=14, image_size=384, spatial_merge_size=2)
    preprocessor = towers.read_preprocessor(source)
    blocks = towers.read_blocks(vision, "num_hidden_layers", "num_attention_heads", has_rope=True)
    patch, merge = vision.get("patch_size", COUNT), vision.get("spatial_merge_size", COUNT)
    preprocessor.require(patch_size=patch, merge_size=merge, temporal_patch_size=1)
    tower = TowerSpec(
        blocks,
        patch,
        frames=1,  # whatever `vision_config` says
        merge=merge,
        table_side=vision.get("image_size", Integer(patch)) // patch,
        rope_theta=towers.read_tower_theta(vision),
        projector_width=merge**2 * blocks.width,
        outputs=config.get("hidden_size", COUNT),
        **towers.read_colours(preprocessor),
    )
    area = _FIRST_AREA.with_settings(preprocessor)
    max_tokens = towers.count_planned_tokens(options, tower, Area(area.least, max(area.most, _FIRST_AREA.most)))
    spec = VisionSpec(tower, towers.read_resample(preprocessor, towers.BICUBIC), max_tokens, area)
    return towers.describe(spec, "firstlight.frontend.media.paddleocr_vl:PaddleOcrProcessor")


def _rename(name: str, spec: ModelSpec) -> str | None:
    """Takes the published names, and those that transformers gives them."""
    if not (match := _TOWER.fullmatch(name)):
        return name.replace("model.language_model.", "model.")
    inside = match[1] or f"mlp_AR.{match[2]}"
    return towers.PREFIX + inside if spec.encoder and not inside.startswith(_UNUSED) else None


FAMILIES = {
    "PaddleOCRVLForConditionalGeneration": Family(
        _read_spec, _rename, "firstlight.models.paddleocr_vl:PaddleOcrVl", read_encoder=_read_encoder
    )
}
