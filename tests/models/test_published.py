"""The hybrids and the mixtures of experts, in the layouts they are published in, against their oracles."""

import functools
import math
import re
from dataclasses import replace

import pytest
import torch

from firstlight.exceptions import ModelError
from firstlight.kernels.reference import TorchKernels
from tests.support.checkpoints import random_tokens
from tests.support.engine import as_table, job, new_core, random_jobs, run
from tests.support.published import VARIANTS, make

MAIN = ("qwen3-moe", "qwen3.5", "qwen3.5-moe", "deepseek-v3", "ling")
MAIN_FIRST = [pytest.param(name, marks=() if name in MAIN else pytest.mark.full) for name in VARIANTS]
QWEN_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
RESHAPED = {
    "only-recurrent": ("qwen3.5-text", {"num_hidden_layers": 2}),
    "windowed-experts": ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 23, "attention_bias": True}),
    "one-group": ("deepseek-v3", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "first_k_dense_replace": 0}),
    "unfinished-group": ("ling", {"num_hidden_layers": 4, "num_shared_experts": 2, "q_lora_rank": None}),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name):
        published = make(name)
        return published, published.write(tmp_path_factory.mktemp("published"))

    return write


def worst_error(published, folder, kernels=None, **options):
    """Of every logprob at every position, over a chunked prompt and the decoding that follows it."""
    prompt, vocab = random_tokens(140), 333
    core = new_core(folder, kernels, max_num_batched_tokens=50, **options)
    (result,) = run(core, job(prompt, max_tokens=12, logprobs=vocab, prompt_logprobs=vocab))
    expected = published.logits(prompt + result.token_ids[:-1]).log_softmax(-1)
    assert result.token_ids == expected[-12:].argmax(-1).tolist()
    return float((as_table(result.prompt_scores + result.scores, vocab) - expected).abs().max())


@pytest.mark.parametrize("name", VARIANTS)
def test_the_fastest_rung_matches_the_oracle(written, name):
    assert worst_error(*written(name)) < 1e-3


@pytest.mark.parametrize("name", MAIN_FIRST)
def test_the_pytorch_rung_matches_the_oracle(written, name):
    assert worst_error(*written(name), TorchKernels()) < 1e-3


@pytest.mark.full
@pytest.mark.parametrize("name", VARIANTS)
def test_every_cpp_rung_matches_the_oracle(written, name, kernels):
    assert worst_error(*written(name), kernels) < 1e-3


def test_qwen_as_transformers_5_4_saved_it(tmp_path):
    published = make("qwen3.5")
    deeper = {
        "model.language_model.": "model." + "language_model." * 3,
        "model.visual.": "model.language_model.visual.",
    }
    tensors = {
        re.sub(r"^model\.\w+\.", lambda start: deeper[start[0]], name): each for name, each in published.tensors.items()
    }
    assert worst_error(published, replace(published, tensors=tensors).write(tmp_path)) < 1e-3


def test_fp8_experts_may_be_stacked(tmp_path):
    published = make("qwen3.5-moe-per-expert", "fp8-block", moe_intermediate_size=128)
    tensors, stacks = {}, {}
    for name, tensor in published.tensors.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)_proj\.weight(.*)", name):
            stack = f"{match[1]}.{'down' if match[3] == 'down' else 'gate_up'}_proj{match[4]}"
            stacks.setdefault(stack, {}).setdefault(int(match[2]), {})[match[3]] = tensor
        else:
            tensors[name] = tensor
    for name, experts in stacks.items():
        tensors[name] = torch.stack(
            [torch.cat([parts[key] for key in sorted(parts)]) for _, parts in sorted(experts.items())]
        )
    assert any(name.endswith("gate_up_proj_scale_inv") for name in tensors)
    assert worst_error(published, replace(published, tensors=tensors).write(tmp_path)) < 1e-3


@pytest.mark.parametrize("shape", RESHAPED)
def test_shapes_that_nobody_has_published_match_too(tmp_path, shape):
    name, changes = RESHAPED[shape]
    published = make(name, **changes)
    assert worst_error(published, published.write(tmp_path)) < 1e-3


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5", "qwen3.5-moe", "qwen3.5-moe-text", "deepseek-v3", "glm-4.5"])
def test_a_fine_tune_saved_by_transformers_matches_too(written, tmp_path, name):
    published, _ = written(name)
    published.oracle().save_pretrained(tmp_path)  # respells the config, and may rename and unstack tensors
    assert worst_error(published, tmp_path) < 1e-3


def test_yarn_added_as_qwen_describes_reaches_the_language_model(written):
    _, folder = written("qwen3.5")
    stretched = make("qwen3.5", rope_parameters={"rope_theta": 500, "partial_rotary_factor": 0.25, **QWEN_YARN})
    overrides = {"text_config": {"rope_parameters": stretched.config["text_config"]["rope_parameters"]}}
    assert worst_error(stretched, folder, hf_overrides=overrides) < 1e-3


@pytest.mark.parametrize("name", MAIN)
def test_replay_equals_eager(written, name, caplog):
    _, folder = written(name)
    replayed, eager = (
        run(new_core(folder, dtype="auto", max_num_batched_tokens=70, enforce_eager=eager), *random_jobs(4))
        for eager in (False, True)
    )
    assert replayed == eager
    assert "outside the kernels" not in caplog.text


@pytest.mark.parametrize("name", MAIN)
def test_dummy_weights_give_finite_logits(written, name):
    (result,) = run(new_core(written(name)[1], load_format="dummy", dtype="auto"), *random_jobs(1))
    assert (result.error, len(result.token_ids)) == (None, 24)
    assert all(math.isfinite(score.logprob) for scores in result.scores for score in scores)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen3.5", "model.language_model.layers.1.linear_attn.A_log"),
        ("qwen3.5-moe", "model.language_model.layers.0.mlp.shared_expert_gate.weight"),
        ("qwen3-moe", "model.layers.2.mlp.experts.6.up_proj.weight"),
        ("deepseek-v3", "model.layers.0.self_attn.kv_b_proj.weight"),
        ("ling", "model.layers.5.mlp.gate.expert_bias"),
    ],
)
def test_a_missing_misshapen_or_unexpected_tensor_is_named(tmp_path, name, tensor):
    published = make(name)
    whole = published.tensors
    damages = {
        "lacks 1 of": {key: value for key, value in whole.items() if key != tensor},
        "has the shape": whole | {tensor: torch.cat([whole[tensor]] * 2)},
        "no place for 1 of": whole | {f"{tensor}_2": whole[tensor].clone()},
    }
    for complaint, published.tensors in damages.items():
        with pytest.raises(ModelError, match=re.escape(tensor.partition("layers.")[2])) as raised:
            new_core(published.write(tmp_path / complaint))
        assert complaint in str(raised.value)


@pytest.mark.parametrize("name", ["deepseek-v3", "ling"])
def test_layers_beyond_the_draft_head_are_not_dropped_in_silence(written, name):
    with pytest.raises(ModelError, match="no place for"):
        new_core(written(name)[1], hf_overrides={"num_hidden_layers": 2})
