"""From a config to the published tensors' names, shapes, dtypes and distributions. Only `Spec.draw` allocates."""

import zlib
from typing import NamedTuple

import torch

DRAW_ELEMENTS = 1 << 24  # bounds the float32 scratch behind a large tensor


class Spec(NamedTuple):
    shape: tuple[int, ...]
    std: float
    mean: float = 0.0
    dtype: torch.dtype = torch.bfloat16

    def draw(self, name, seed=0):
        """Exact in bfloat16 whatever the dtype, and independent of which other tensors are drawn."""
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        values = torch.empty(self.shape, dtype=torch.bfloat16)
        for piece in values.view(-1).split(DRAW_ELEMENTS):
            piece.copy_(torch.empty(len(piece)).normal_(self.mean, self.std, generator=generator))
        return values.to(self.dtype)


def under(prefix, specs):
    return {prefix + name: spec for name, spec in specs.items()}


def linear(name, rows, columns, *, bias=False, gain=1.0):
    weight = {f"{name}.weight": Spec((rows, columns), gain * columns**-0.5)}
    return weight | ({f"{name}.bias": Spec((rows,), 0.5)} if bias else {})


def norms(width, *names, mean=1.0):
    """Qwen3.5 adds one to most norm weights, so there their mean is zero."""
    return {f"{name}.weight": Spec((width,), 0.25, mean) for name in names}


def mlp(prefix, hidden, width, *, bias=False):
    specs = linear("gate_proj", width, hidden, bias=bias) | linear("up_proj", width, hidden, bias=bias)
    return under(prefix, specs | linear("down_proj", hidden, width, bias=bias))


def routed_experts(config, count, *, stacked=False):
    """The router's gain spreads the scores widely, yet short of where a sigmoid saturates and they tie."""
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    specs = linear("mlp.gate", count, hidden, gain=1.5)
    if stacked:
        specs["mlp.experts.gate_up_proj"] = Spec((count, 2 * width, hidden), hidden**-0.5)
        specs["mlp.experts.down_proj"] = Spec((count, hidden, width), width**-0.5)
    else:
        for expert in range(count):
            specs |= mlp(f"mlp.experts.{expert}.", hidden, width)
    return specs


def attention(config, *, qkv_bias=False, o_bias=False, gated=False):
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    q_width, kv_width = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    specs = linear("q_proj", 2 * q_width if gated else q_width, hidden, bias=qkv_bias, gain=1.5)
    specs |= linear("k_proj", kv_width, hidden, bias=qkv_bias) | linear("v_proj", kv_width, hidden, bias=qkv_bias)
    return under("self_attn.", specs | linear("o_proj", hidden, q_width, bias=o_bias))


def latent_attention(config, output_name):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    if q_rank is None:
        specs = linear("q_proj", heads * (nope + rope), hidden, gain=1.5)
    else:
        specs = linear("q_a_proj", q_rank, hidden) | norms(q_rank, "q_a_layernorm")
        specs |= linear("q_b_proj", heads * (nope + rope), q_rank, gain=1.5)
    specs |= linear("kv_a_proj_with_mqa", kv_rank + rope, hidden) | norms(kv_rank, "kv_a_layernorm")
    return specs | linear("kv_b_proj", heads * (nope + value), kv_rank) | linear(output_name, hidden, heads * value)


def layer_norms(config, mean=1.0):
    return norms(config["hidden_size"], "input_layernorm", "post_attention_layernorm", mean=mean)


def decoder(config, layer, *, prefix="model.", embedding="embed_tokens", norm_mean=1.0):
    vocab, hidden, tied = config["vocab_size"], config["hidden_size"], config["tie_word_embeddings"]
    specs = {f"{embedding}.weight": Spec((vocab, hidden), hidden**-0.5 if tied else 1.0)}
    for index in range(config["num_hidden_layers"]):
        specs |= under(f"layers.{index}.", layer_norms(config, norm_mean) | layer(index))
    specs = under(prefix, specs | norms(hidden, "norm", mean=norm_mean))
    return specs if tied else specs | linear("lm_head", vocab, hidden)


def llama(config):
    bias = config.get("attention_bias", False)
    specs = attention(config, qkv_bias=bias or config["model_type"] == "qwen2", o_bias=bias)
    specs |= mlp("mlp.", config["hidden_size"], config["intermediate_size"], bias=config.get("mlp_bias", False))
    return decoder(config, lambda _: specs)


def qwen3_moe(config):
    def layer(index):
        specs = attention(config, qkv_bias=config["attention_bias"], o_bias=config["attention_bias"])
        specs |= norms(config["head_dim"], "self_attn.q_norm", "self_attn.k_norm", mean=1.25)
        if index in config["mlp_only_layers"] or (index + 1) % config["decoder_sparse_step"]:
            return specs | mlp("mlp.", config["hidden_size"], config["intermediate_size"])
        return specs | routed_experts(config, config["num_experts"])

    return decoder(config, layer)


def delta_net(config):
    """The decay rates leave some heads a memory of a few tokens and others one of hundreds."""
    hidden, heads, value_dim = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * value_dim
    specs = linear("in_proj_qkv", channels, hidden) | linear("in_proj_z", heads * value_dim, hidden)
    specs |= linear("in_proj_b", heads, hidden) | linear("in_proj_a", heads, hidden)
    specs["conv1d.weight"] = Spec((channels, 1, config["linear_conv_kernel_dim"]), 0.5)
    specs["A_log"] = Spec((heads,), 1.5, -2.0, torch.float32)
    specs["dt_bias"] = Spec((heads,), 1.0, -1.0)
    specs["norm.weight"] = Spec((value_dim,), 0.25, 1.0, torch.float32)
    return under("linear_attn.", specs | linear("out_proj", hidden, heads * value_dim))


def vision_tower(config):
    hidden, width, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    merged = hidden * config["spatial_merge_size"] ** 2

    def layer_norm(name):
        return norms(hidden, name) | {f"{name}.bias": Spec((hidden,), 0.25)}

    specs = {
        "patch_embed.proj.weight": Spec(
            (hidden, config["in_channels"], config["temporal_patch_size"], patch, patch), 0.5 / patch
        ),
        "patch_embed.proj.bias": Spec((hidden,), 0.5),
        "pos_embed.weight": Spec((config["num_position_embeddings"], hidden), 1.0),
    }
    block = layer_norm("norm1") | layer_norm("norm2")
    block |= linear("attn.qkv", 3 * hidden, hidden, bias=True) | linear("attn.proj", hidden, hidden, bias=True)
    block |= linear("mlp.linear_fc1", width, hidden, bias=True) | linear("mlp.linear_fc2", hidden, width, bias=True)
    for index in range(config["depth"]):
        specs |= under(f"blocks.{index}.", block)
    specs |= layer_norm("merger.norm") | linear("merger.linear_fc1", merged, merged, bias=True)
    return specs | linear("merger.linear_fc2", config["out_hidden_size"], merged, bias=True)


def qwen3_5(config, *, prefix="model.language_model.", stacked=True, mtp=True):
    text = config.get("text_config", config)
    hidden = text["hidden_size"]
    full = attention(text, gated=True) | norms(text["head_dim"], "self_attn.q_norm", "self_attn.k_norm", mean=0.25)
    mixers = {"full_attention": full, "linear_attention": delta_net(text)}
    if "num_experts" in text:
        feed_forward = routed_experts(text, text["num_experts"], stacked=stacked)
        feed_forward |= mlp("mlp.shared_expert.", hidden, text["shared_expert_intermediate_size"])
        feed_forward |= linear("mlp.shared_expert_gate", 1, hidden)
    else:
        feed_forward = mlp("mlp.", hidden, text["intermediate_size"])
    specs = decoder(text, lambda index: mixers[text["layer_types"][index]] | feed_forward, prefix=prefix, norm_mean=0.0)
    if "vision_config" in config:
        specs |= under("model.visual.", vision_tower(config["vision_config"]))
    if mtp and text["mtp_num_hidden_layers"]:
        draft = norms(hidden, "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden", mean=0.0)
        draft |= linear("fc", hidden, 2 * hidden) | under("layers.0.", layer_norms(text, 0.0) | full | feed_forward)
        specs |= under("mtp.", draft)
    return specs


def grouped_feed_forward(config, index, *, count, bias_name, shared_width):
    if index < config["first_k_dense_replace"]:
        return mlp("mlp.", config["hidden_size"], config["intermediate_size"])
    specs = routed_experts(config, count) | {f"mlp.gate.{bias_name}": Spec((count,), 0.1, dtype=torch.float32)}
    return specs | mlp("mlp.shared_experts.", config["hidden_size"], shared_width)


def draft_layers(config, specs):
    """DeepSeek and Ling number their draft layers on from the last real one."""
    hidden, first = config["hidden_size"], config["num_hidden_layers"]
    specs = specs | layer_norms(config) | norms(hidden, "enorm", "hnorm") | linear("eh_proj", hidden, 2 * hidden)
    indices = range(first, first + config["num_nextn_predict_layers"])
    return {f"model.layers.{index}.{name}": spec for index in indices for name, spec in specs.items()}


def deepseek_v3(config, mixer=None):
    vocab, hidden = config["vocab_size"], config["hidden_size"]
    shared_width = config["moe_intermediate_size"] * config["n_shared_experts"]
    mixer = mixer or under("self_attn.", latent_attention(config, "o_proj"))

    def layer(index):
        return mixer | grouped_feed_forward(
            config,
            index,
            count=config["n_routed_experts"],
            bias_name="e_score_correction_bias",
            shared_width=shared_width,
        )

    draft = layer(config["num_hidden_layers"]) | norms(hidden, "shared_head.norm")
    draft |= linear("embed_tokens", vocab, hidden) | linear("shared_head.head", vocab, hidden)
    return decoder(config, layer) | draft_layers(config, draft)


def glm4_moe(config):
    head_norms = norms(config["head_dim"], "self_attn.q_norm", "self_attn.k_norm") if config["use_qk_norm"] else {}
    return deepseek_v3(config, attention(config, qkv_bias=config["attention_bias"]) | head_norms)


def ling(config, *, mtp=True):
    hidden, width = config["hidden_size"], config["num_attention_heads"] * config["head_dim"]
    shared_width = config["moe_shared_expert_intermediate_size"] * config["num_shared_experts"]
    latent = latent_attention(config, "dense")
    lightning = linear("query_key_value", 3 * width, hidden) | linear("g_proj", width, hidden)
    lightning |= norms(config["head_dim"], "query_layernorm", "key_layernorm") | norms(width, "g_norm")
    lightning |= linear("dense", hidden, width)

    def layer(index, mixer=None):
        mixer = mixer or (lightning if (index + 1) % config["layer_group_size"] else latent)
        return under("attention.", mixer) | grouped_feed_forward(
            config, index, count=config["num_experts"], bias_name="expert_bias", shared_width=shared_width
        )

    specs = decoder(config, layer, embedding="word_embeddings")
    draft = layer(config["num_hidden_layers"], latent) | norms(hidden, "final_layernorm")
    return specs | draft_layers(config, draft) if mtp else specs


LAYOUTS = {
    "LlamaForCausalLM": llama,
    "Qwen2ForCausalLM": llama,
    "Qwen3MoeForCausalLM": qwen3_moe,
    "Qwen3_5ForCausalLM": qwen3_5,
    "Qwen3_5ForConditionalGeneration": qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5,
    "DeepseekV3ForCausalLM": deepseek_v3,
    "Glm4MoeForCausalLM": glm4_moe,
    "BailingMoeV2_5ForCausalLM": ling,
}


def layout(config, **quirks):
    """{name: Spec} before quantization. The quirks are the keyword arguments of the family's function."""
    return LAYOUTS[config["architectures"][0]](config, **quirks)
