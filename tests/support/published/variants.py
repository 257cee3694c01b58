"""Each family's config.json, in its publisher's spelling, at tiny and awkward sizes.

Rope bases are far below the published ones, so that every frequency turns within a few hundred tokens.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field

COMMON = {
    "vocab_size": 333,
    "hidden_size": 136,  # one whole FP8 block and a sliver
    "num_hidden_layers": 3,
    "hidden_act": "silu",
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "use_cache": True,
}
FLAT = COMMON | {
    "intermediate_size": 150,
    "rope_theta": 500.0,
    "rope_scaling": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "bfloat16",
}
GQA = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 28}
MLA = {"q_lora_rank": 44, "kv_lora_rank": 52, "qk_nope_head_dim": 20, "qk_rope_head_dim": 12, "v_head_dim": 28}
GROUPED_ROUTER = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 42,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
NO_WINDOW = {"use_sliding_window": False, "sliding_window": None, "max_window_layers": 3}

LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **FLAT, **GQA}
LLAMA |= {"num_attention_heads": 4, "head_dim": 44, "attention_bias": False, "mlp_bias": False}
QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", **FLAT, **GQA, **NO_WINDOW}
QWEN3_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    **FLAT,
    **GQA,
    **NO_WINDOW,
    "attention_bias": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 42,
    "norm_topk_prob": True,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.001,
}
YARN = {
    "type": "yarn",
    "factor": 4,
    "original_max_position_embeddings": 256,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "auto_map": {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    },
    **FLAT,
    **MLA,
    **GROUPED_ROUTER,
    "attention_bias": False,
    "ep_size": 1,
    "moe_layer_freq": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "rope_scaling": YARN,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
GLM4_MOE = {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    **FLAT,
    **GROUPED_ROUTER,
    "attention_bias": True,
    "head_dim": 16,
    "n_group": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.5,
    "topk_group": 1,
    "use_qk_norm": True,
}
LING = {
    "architectures": ["BailingMoeV2_5ForCausalLM"],
    "model_type": "bailing_hybrid",
    "auto_map": {
        "AutoConfig": "configuration_bailing_moe_v2_5.BailingMoeV2_5Config",
        "AutoModelForCausalLM": "modeling_bailing_moe_v2_5.BailingMoeV2_5ForCausalLM",
    },
    **FLAT,
    **MLA,
    **GROUPED_ROUTER,
    "num_hidden_layers": 6,
    "layer_group_size": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_kv_heads_for_linear_attn": 8,
    "head_dim": 24,
    "group_norm_size": 4,
    "linear_silu": False,
    "max_window_layers": 2,
    "moe_router_enable_expert_bias": True,
    "moe_shared_expert_intermediate_size": 42,
    "num_experts": 12,
    "num_shared_experts": 1,
    "partial_rotary_factor": 0.5,
    "rope_interleave": True,
    "router_dtype": "fp32",
    "score_function": "sigmoid",
    "use_bias": False,
    "use_qk_norm": True,
    "use_qkv_bias": False,
}
QWEN3_5_SHARED = COMMON | {
    "num_hidden_layers": 5,
    "full_attention_interval": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "attention_bias": False,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 28,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500, "partial_rotary_factor": 0.25},
    "eos_token_id": 0,  # as published, not the token that ends a turn: only the tokenizer names that one
    "dtype": "bfloat16",
}
QWEN3_5 = {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", **QWEN3_5_SHARED}
QWEN3_5 |= {"intermediate_size": 150}
QWEN3_5_MOE = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    **QWEN3_5_SHARED,
    "moe_intermediate_size": 42,
    "shared_expert_intermediate_size": 70,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "router_aux_loss_coef": 0.001,
}
VISION = {
    "depth": 1,
    "hidden_size": 24,
    "intermediate_size": 44,
    "num_heads": 2,
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 36,
    "deepstack_visual_indexes": [],
}
VISION_TOKENS = {
    "vision_start_token_id": 329,
    "vision_end_token_id": 330,
    "image_token_id": 331,
    "video_token_id": 332,
}

# Overrides that turn the "qwen3.5" variant into the published 9B.
QWEN3_5_9B = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25},
    "eos_token_id": 248044,
    "vision_start_token_id": 248053,
    "vision_end_token_id": 248054,
    "image_token_id": 248056,
    "video_token_id": 248057,
    "vision_config": {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "num_position_embeddings": 2304,
    },
}


def qwen3_5_text(config):
    """Adds the keys that follow from the sizes."""
    interval = config["full_attention_interval"]
    kinds = ["linear_attention"] * (interval - 1) + ["full_attention"]
    layer_types = [kinds[index % interval] for index in range(config["num_hidden_layers"])]
    frequencies = int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"]) // 2
    mrope = {"mrope_interleaved": True, "mrope_section": [len(range(axis, frequencies, 3)) for axis in range(3)]}
    return {"layer_types": layer_types} | config | {"rope_parameters": mrope | config["rope_parameters"]}


def qwen3_5_with_vision(config):
    """Nests the text model's keys under `text_config`."""
    text = qwen3_5_text(config)
    model_type = text["model_type"].removesuffix("_text")
    vision = {"model_type": model_type, "out_hidden_size": text["hidden_size"], **VISION}
    return {
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": model_type,
        "tie_word_embeddings": text["tie_word_embeddings"],
        **{key: text.pop(key, default) for key, default in VISION_TOKENS.items()},
        "vision_config": vision | text.pop("vision_config", {}),
        "text_config": text,
    }


def widened(config, multiple):
    """The sizes to change so that every projection's input width is a multiple of `multiple`."""
    heads = {"head_dim": "num_attention_heads", "v_head_dim": "num_attention_heads"}
    heads["linear_value_head_dim"] = "linear_num_value_heads"
    steps = {key: multiple for key in config if key.endswith(("hidden_size", "intermediate_size", "lora_rank"))}
    for key in heads.keys() & config.keys():
        steps[key] = math.lcm(8, multiple // math.gcd(multiple, config[heads[key]]))  # a quarter must still pair up
    steps["qk_rope_head_dim"] = 8  # AWQ and GPTQ also put eight outputs in a word
    return {key: math.ceil(config[key] / step) * step for key, step in steps.items() if config.get(key)}


@dataclass(frozen=True)
class Variant:
    defaults: dict
    finish: Callable = dict  # from flat keys to config.json
    quirks: dict = field(default_factory=dict)  # what the config does not tell about the tensors: see `layout`
    has_generation_config: bool = True
    mtp_file: str | None = None  # a file of its own for the draft layer
    mtp_file_is_missing: bool = False  # although the index lists it

    def config(self, multiple=1, **overrides):
        flat = copy.deepcopy(self.defaults | overrides)
        return self.finish(flat | widened(flat, multiple) | overrides if multiple > 1 else flat)


def _qwen3_5(defaults, finish, **quirks):
    return Variant(defaults, finish, quirks, has_generation_config=False)


LING_MTP_FILE = "model-mtp-layer.safetensors"
VARIANTS = {
    "llama": Variant(LLAMA),
    "qwen2": Variant(QWEN2 | {"tie_word_embeddings": True}),
    "qwen3-moe": Variant(QWEN3_MOE),
    "qwen3-moe-unnormalized": Variant(QWEN3_MOE | {"norm_topk_prob": False}),
    "qwen3-moe-partly-dense": Variant(QWEN3_MOE | {"mlp_only_layers": [1]}),
    "qwen3-moe-sparse-step": Variant(QWEN3_MOE | {"decoder_sparse_step": 2}),
    "qwen3.5": _qwen3_5(QWEN3_5, qwen3_5_with_vision),
    "qwen3.5-tied": _qwen3_5(QWEN3_5 | {"tie_word_embeddings": True}, qwen3_5_with_vision),
    "qwen3.5-text": _qwen3_5(QWEN3_5, qwen3_5_text, prefix="model.", mtp=False),
    "qwen3.5-text-long-prefix": _qwen3_5(QWEN3_5, qwen3_5_text),
    "qwen3.5-moe": _qwen3_5(QWEN3_5_MOE, qwen3_5_with_vision),
    "qwen3.5-moe-per-expert": _qwen3_5(QWEN3_5_MOE, qwen3_5_with_vision, stacked=False),
    "qwen3.5-moe-text": _qwen3_5(QWEN3_5_MOE, qwen3_5_text, prefix="model.", mtp=False),
    "deepseek-v3": Variant(DEEPSEEK_V3),
    "deepseek-v3-no-q-lora": Variant(DEEPSEEK_V3 | {"q_lora_rank": None, "n_shared_experts": 2, "rope_scaling": None}),
    "deepseek-v3-uneven-mscale": Variant(DEEPSEEK_V3 | {"rope_scaling": YARN | {"mscale_all_dim": 0.707}}),
    "glm-4.5": Variant(GLM4_MOE),
    "ling": Variant(LING, mtp_file=LING_MTP_FILE),
    "ling-no-mtp": Variant(LING, quirks={"mtp": False}),
    "ling-missing-mtp-file": Variant(LING, mtp_file=LING_MTP_FILE, mtp_file_is_missing=True),
}
