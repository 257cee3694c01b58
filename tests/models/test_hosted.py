"""transformers' modules under our scheduler, against the same modules run the ordinary way."""

import io
import json
import runpy
import sys

import msgspec
import pytest
import torch

from firstlight import LLM, SamplingParams
from firstlight.config.families import hosted
from firstlight.exceptions import ModelError, OptionError
from firstlight.kernels.reference import TorchKernels
from tests.support.checkpoints import TINY, edit_json, edit_tensors, oracle_logits, random_tokens, write_checkpoint
from tests.support.engine import as_table, engine_config, job, new_core, run
from tests.support.pretend_gpu import DEVICE, PretendGpu

VOCAB = TINY["vocab_size"]
SLIDING = ["sliding_attention", "full_attention", "sliding_attention"]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6, "rope_theta": 500.0}
FAMILIES = {
    "gemma3": (
        "Gemma3",
        {"head_dim": 20, "sliding_window": 21, "layer_types": SLIDING, "final_logit_softcapping": 3.0},
    ),
    "phi3": ("Phi3", {"pad_token_id": 0, "sliding_window": 33}),
    "phi3-longrope": (
        "Phi3",
        {"pad_token_id": 0, "rope_parameters": LONGROPE, "original_max_position_embeddings": 256},
    ),
    "mixtral": ("Mixtral", {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "mixtral-gelu": ("Mixtral", {"num_local_experts": 3, "hidden_act": "relu"}),
    "granite": ("Granite", {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.1}),
    "opt": ("OPT", {"ffn_dim": 50, "word_embed_proj_dim": 40, "num_key_value_heads": 6}),
}
REMOTE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class Own(LlamaForCausalLM):
    config_class = OwnConfig
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, x: {})
"""


@pytest.fixture
def describe_here(monkeypatch):
    """Spares a test the start of the child that reads the shapes."""

    def describe(settings):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(msgspec.json.encode(settings))))
            patch.setattr(sys, "stdout", output := io.StringIO())
            patch.delitem(sys.modules, "firstlight.models.hosted.describe", raising=False)
            runpy.run_module("firstlight.models.hosted.describe", run_name="__main__")
        return msgspec.json.decode(output.getvalue(), type=hosted.Description)

    monkeypatch.setattr(hosted, "_describe", describe)


def worst_error(folder, expect=oracle_logits, **options):
    """Three sequences at once, chunked, two of them behind one prefix."""
    prompts = [random_tokens(90), random_tokens(7, seed=1), random_tokens(70) + random_tokens(9, seed=2)]
    jobs = [job(prompt, index, max_tokens=8, logprobs=VOCAB) for index, prompt in enumerate(prompts)]
    results = run(new_core(folder, max_num_batched_tokens=40, **options), *jobs)
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        expected = expect(folder, prompt + result.token_ids[:-1])[-8:].log_softmax(-1)
        errors.append(float((as_table(result.scores, VOCAB) - expected).abs().max()))
    assert results[2].num_cached_tokens == 64
    return max(errors)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_unknown_family_matches_transformers_and_says_how_it_runs(name, tmp_path, describe_here, caplog):
    family, config = FAMILIES[name]
    assert worst_error(write_checkpoint(tmp_path, family, **config)) < 1e-3
    assert [f"running '{family}ForCausalLM' through transformers" in line for line in caplog.messages] == [True]


def test_every_matrix_is_ours(tmp_path, describe_here):
    model = new_core(write_checkpoint(tmp_path, "Mixtral", num_local_experts=3))._worker._runner._model
    left = {name.split(".")[-2] for name, weight in model.named_parameters() if weight.dim() > 1}
    assert left == {"gate"}


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma3", "mixtral", "opt"])
def test_a_hosted_model_runs_on_a_device(name, describe_here, tmp_path):
    family, config = FAMILIES[name]
    folder, prompt = write_checkpoint(tmp_path, family, **config), random_tokens(9)
    with PretendGpu():
        core = new_core(folder, TorchKernels(DEVICE), max_model_len=32, max_num_seqs=2)
        (result,) = run(core, job(prompt, logprobs=VOCAB))
    expected = oracle_logits(folder, prompt)[-1:].log_softmax(-1)
    torch.testing.assert_close(as_table(result.scores, VOCAB), expected, rtol=0, atol=1e-3)


def test_a_built_in_family_can_be_forced_through_it_with_overrides(tiny_llama, describe_here, tmp_path):
    changed = write_checkpoint(tmp_path, "Llama", rms_norm_eps=0.5)
    options = {"model_impl": "transformers", "hf_overrides": {"rms_norm_eps": 0.5}}
    assert worst_error(tiny_llama, lambda _, ids: oracle_logits(changed, ids), **options) < 1e-3
    assert engine_config(tiny_llama, **options).spec.is_hosted


@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        (
            {"rope_scaling": {"type": "linear", "factor": 4.0}},
            {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0},
        ),
        ({"rope_theta": 7.0}, {"rope_type": "default", "rope_theta": 7.0}),
        ({"sliding_window": 5}, {"rope_type": "default", "rope_theta": 50.0}),  # which Granite never reads
    ],
)
def test_overrides_mean_what_they_would_in_config_json(tmp_path, describe_here, overrides, meant):
    folder = write_checkpoint(
        tmp_path / "given", "Granite", rope_parameters={"rope_type": "default", "rope_theta": 50.0}
    )
    changed = write_checkpoint(tmp_path / "meant", "Granite", rope_parameters=meant)
    assert worst_error(folder, lambda _, ids: oracle_logits(changed, ids), hf_overrides=overrides) < 1e-3


def test_longrope_ends_the_context_where_it_would_depend_on_the_batch(tmp_path, describe_here):
    family, config = FAMILIES["phi3-longrope"]
    assert engine_config(write_checkpoint(tmp_path, family, **config)).memory.max_model_len == 256
    with pytest.raises(OptionError, match=r"limited to 256 tokens\nnote: .*`longrope`"):
        engine_config(tmp_path, max_model_len=300)


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("Gemma2", {"head_dim": 20}, "no `attn_logit_softcapping`"),
        ("Mamba", {}, "recurrent layers|another attention"),
        ("Bloom", {}, "does not let another attention"),
        ("GptOss", {"num_local_experts": 4, "head_dim": 20}, "no `s_aux`"),
    ],
)
def test_what_it_would_get_wrong_is_refused_by_name(family, config, reason, tmp_path, describe_here):
    with pytest.raises(ModelError, match=f"(?s)cannot run through transformers.*({reason})"):
        new_core(write_checkpoint(tmp_path, family, **config))


def test_a_model_is_not_run_as_another_that_shares_its_type(tmp_path, describe_here):
    edit_json(write_checkpoint(tmp_path, "Llama") / "config.json", architectures=["OtherForCausalLM"])
    with pytest.raises(ModelError, match="gives a LlamaForCausalLM, which `architectures` does not name"):
        new_core(tmp_path)


def test_loading_is_strict_and_random_weights_work(tmp_path, describe_here):
    folder = write_checkpoint(tmp_path, "Granite")
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(ModelError, match=r"missing keys: \['model.norm.weight'\]"):
        new_core(folder)
    assert run(new_core(folder, load_format="dummy", dtype="bfloat16"), job([5]))[0].error is None


def with_own_code(folder, change):
    write_checkpoint(folder, "Llama")
    (folder / "own.py").write_text(REMOTE.format(change) + f"pathlib.Path({str(folder / 'ran')!r}).touch()")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_json(folder / "config.json", model_type="own", architectures=["Own"], auto_map=auto_map)
    return folder


def test_remote_code_runs_only_when_trusted(tiny_llama, tmp_path, describe_here):
    folder = with_own_code(tmp_path / "doubles", "2 * x")
    with pytest.raises(OptionError, match="pass `--trust-remote-code`"):
        new_core(folder)
    assert not (folder / "ran").exists()
    assert worst_error(folder, lambda _, ids: 2 * oracle_logits(tiny_llama, ids), trust_remote_code=True) < 1e-3


def test_transformers_own_class_wins_over_the_checkpoints_code(tmp_path, describe_here):
    folder = write_checkpoint(tmp_path, "Phi3", pad_token_id=0)
    (folder / "old.py").write_text("raise SystemExit")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "old.Config", "AutoModelForCausalLM": "old.Model"})
    assert run(new_core(folder, trust_remote_code=True), job([5]))[0].error is None


def test_a_model_whose_tokens_meet_outside_attention_is_refused(tmp_path, describe_here):
    with pytest.raises(ModelError, match="affect each other outside attention"):
        new_core(with_own_code(tmp_path / "mixes", "x.cumsum(1)"), trust_remote_code=True)


def test_without_transformers_the_refusal_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["GPT2LMHeadModel"]}))
    monkeypatch.setattr(hosted, "is_installed", lambda: False)
    with pytest.raises(ModelError, match=r"(?s)'GPT2LMHeadModel' is not supported.*pip install 'transformers>="):
        engine_config(tmp_path)


@pytest.mark.full
def test_the_real_gpt2_in_a_batch():
    name, prompts = "openai-community/gpt2", ["The capital of France is", "def add(a, b):", "Once upon a time, " * 9]
    with LLM(name, dtype="float32") as llm:
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=16, logprobs=0))
    for output in outputs:
        (choice,) = output.outputs
        expected = oracle_logits(name, output.prompt_token_ids + choice.token_ids[:-1])[-16:].log_softmax(-1).max(-1)
        found = torch.tensor(
            [each[token].logprob for each, token in zip(choice.logprobs, choice.token_ids, strict=True)]
        )
        assert choice.token_ids == expected.indices.tolist()
        assert (found - expected.values).abs().max() < 1e-3
