"""Idefics3, which SmolVLM is: a SigLIP tower for square tiles, before a Llama."""

import re

from firstlight.config.families import llama, towers
from firstlight.config.families.family import Family
from firstlight.config.model_config import COUNT, ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.source import Source
from firstlight.config.spec import EncoderSpec, ModelSpec
from firstlight.config.vision import Tiling, TowerSpec, VisionSpec
from firstlight.exceptions import ModelError
from firstlight.readers import Integer, JsonObject

_TOWER = re.compile(r"model\.(?:vision_model\.|(?=connector\.))(.*)")


def _read_spec(config: ModelConfig) -> ModelSpec:
    text = ModelConfig(config.get("text_config", JsonObject()), f"`text_config` of {config.origin}")
    text.require(model_type="llama")
    return llama.read_llama(config)


def _read_encoder(config: ModelConfig, source: Source, options: EngineOptions) -> EncoderSpec:
    # Published configs leave out the values that are transformers' defaults.
    sizes = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
    vision = towers.read_vision_config(config, image_size=224, patch_size=32, **sizes)
    preprocessor = towers.read_preprocessor(source)
    patch, merge = vision.get("patch_size", COUNT), config.get("scale_factor", COUNT, 2)
    side = vision.get("image_size", Integer(patch))
    if side // patch % merge:
        raise ModelError(f"`scale_factor` is {merge} in {config.origin}, and a tile has {side // patch} patches a side")
    preprocessor.require(max_image_size={"longest_edge": side})
    tower = TowerSpec(
        towers.read_blocks(vision, "num_hidden_layers", "num_attention_heads", has_rope=False),
        patch,
        frames=1,
        merge=merge,
        table_side=side // patch,
        rope_theta=None,
        projector_width=0,
        outputs=config.get("hidden_size", COUNT),
        **towers.read_colours(preprocessor),
    )
    tiling = Tiling(side, longest_edge=4 * side).with_settings(preprocessor)
    with towers.launch_settings(options) as settings:
        tiling.with_settings(settings)
    resample = towers.read_resample(preprocessor, towers.LANCZOS)
    spec = VisionSpec(tower, resample, max_tokens=(side // tower.token_side) ** 2, tiling=tiling)
    return towers.describe(spec, "firstlight.frontend.media.idefics3:Idefics3Processor")


def _rename(name: str, spec: ModelSpec) -> str | None:
    if match := _TOWER.fullmatch(name):
        return towers.PREFIX + match[1] if spec.encoder else None
    return name.replace("model.text_model.", "model.")


FAMILIES = {
    "Idefics3ForConditionalGeneration": Family(
        _read_spec, _rename, "firstlight.models.idefics3:Idefics3", read_encoder=_read_encoder
    )
}
