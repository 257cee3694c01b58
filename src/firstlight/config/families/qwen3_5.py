"""Qwen3.5, dense or with experts: gated delta nets, gated attention in every few layers, and a vision tower."""

import math
import re

from firstlight.config.checkpoint import file_that_lacks
from firstlight.config.families import parts, towers
from firstlight.config.families.family import Family
from firstlight.config.model_config import COUNT, ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.source import Source
from firstlight.config.spec import DeltaNetSpec, EncoderSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, Names
from firstlight.config.vision import Area, Filming, TowerSpec, VisionSpec
from firstlight.exceptions import ModelError
from firstlight.log import logger
from firstlight.readers import Integer, OneOf

# As published, for files that do not say.
_PICTURE_AREA, _VIDEO_AREA = Area(65536, 16777216), Area(4096, 25165824)


def _delta_net(config: ModelConfig) -> DeltaNetSpec:
    config.get("output_gate_type", OneOf("silu", swish="silu"), "silu")
    key_heads, value_heads = config.get("linear_num_key_heads", COUNT), config.get("linear_num_value_heads", COUNT)
    if value_heads % key_heads:
        raise ModelError(
            f"{config.origin} has {key_heads} `linear_num_key_heads` and {value_heads} `linear_num_value_heads`",
            note="the key heads must divide the value heads",
        )
    key_dim, value_dim = config.get("linear_key_head_dim", COUNT), config.get("linear_value_head_dim", COUNT)
    return DeltaNetSpec(key_heads, value_heads, key_dim, value_dim, config.get("linear_conv_kernel_dim", Integer(2, 8)))


def _hybrid(config: ModelConfig, mlp: MlpSpec | MoeSpec) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=32768, head_dim=256, partial_rotary_factor=0.25)
    config.require(attn_output_gate=True, mlp_only_layers=[])
    biases = parts.read_attention_biases(config)
    attention = parts.read_attention(config, partial_rope=True, qk_norm=True, gated=True, **biases)
    delta_net = _delta_net(config)
    if types := parts.read_layer_types(config, "linear_attention", "full_attention"):
        is_full = [kind == "full_attention" for kind in types]
    else:
        interval = config.get("full_attention_interval", COUNT, 4)
        is_full = [(index + 1) % interval == 0 for index in range(parts.count_layers(config))]
    layers = (LayerSpec(attention if full else delta_net, mlp) for full in is_full)
    spec = parts.read_model(config, layers, names=Names(shared_expert="shared_expert"), norm_offset=1.0)
    if not config.values.get("vision_config"):
        return spec  # for text, all three axes hold the token's position, which makes it plain rope
    return towers.with_rope_axes(spec, config, [11, 11, 10], interleaved=True)


def _dense(config: ModelConfig) -> ModelSpec:
    return _hybrid(config.with_defaults(num_key_value_heads=4), parts.read_mlp(config))


def _moe(config: ModelConfig) -> ModelSpec:
    config.require(norm_topk_prob=True)
    router = parts.read_router(config, config.get("num_experts", COUNT), renormalize=True)
    width, shared = config.get("moe_intermediate_size", COUNT), config.get("shared_expert_intermediate_size", COUNT)
    return _hybrid(config.with_defaults(num_key_value_heads=2), MoeSpec(router, width, shared, shared_gate=True))


def _read_tower(config: ModelConfig, preprocessor: ModelConfig) -> TowerSpec:
    sizes = {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 2304}
    vision = towers.read_vision_config(config, **sizes)
    patch, frames, merge, positions = (vision.get(key, COUNT) for key in sizes)
    outputs = config.get("hidden_size", COUNT)
    vision.require(deepstack_visual_indexes=[], out_hidden_size=outputs)
    preprocessor.require(patch_size=patch, temporal_patch_size=frames, merge_size=merge)
    blocks = towers.read_blocks(vision, "depth", "num_heads", has_rope=True)
    return TowerSpec(
        blocks,
        patch,
        frames,
        merge,
        table_side=math.isqrt(positions),
        rope_theta=towers.read_tower_theta(vision),
        projector_width=merge**2 * blocks.width,
        outputs=outputs,
        **towers.read_colours(preprocessor),
    )


def _read_encoder(config: ModelConfig, source: Source, options: EngineOptions) -> EncoderSpec | None:
    """Fine-tunes for text often keep `vision_config`, and drop the tower or its preprocessor."""
    if not config.values.get("vision_config"):
        return None
    if options.load_format != "dummy" and (file := file_that_lacks(source, towers.PREFIX)):
        logger.warning("%s lists no tensor of the vision tower", file)
        return None
    if (preprocessor := towers.find_preprocessor(source)) is None:
        logger.warning("the model has no preprocessor_config.json: for pictures, copy in that of its base model")
        return None
    tower, area = _read_tower(config, preprocessor), _PICTURE_AREA.with_settings(preprocessor)
    filming = Filming(_VIDEO_AREA, towers.asked_context(options))
    if video := towers.find_preprocessor(source, "video_processor"):
        video.require(image_mean=list(tower.mean), image_std=list(tower.std), cap_pixels_per_frame=False)
        filming = filming.with_settings(video)
    with towers.launch_settings(options) as settings:
        filming.with_settings(settings)
    resample = towers.read_resample(preprocessor, towers.BICUBIC)
    spec = VisionSpec(tower, resample, towers.count_planned_tokens(options, tower, area), area, filming)
    return towers.describe(spec, "firstlight.frontend.media.qwen3_5:Qwen3_5Processor")


def _rename(name: str, spec: ModelSpec) -> str | None:
    name = re.sub(r"^model\.(language_model\.)+", "model.", name)  # transformers 5.4 and 5.5 saved it repeated
    if name.startswith(("model.visual.", towers.PREFIX)):
        return name.removeprefix("model.") if spec.encoder else None
    return None if name.startswith("mtp.") else name  # the draft head


FAMILIES = {
    stem + task: Family(read, _rename, "firstlight.models.qwen3_5:Qwen3_5", read_encoder=_read_encoder)
    for stem, read in (("Qwen3_5", _dense), ("Qwen3_5Moe", _moe))
    for task in ("ForCausalLM", "ForConditionalGeneration")
}
