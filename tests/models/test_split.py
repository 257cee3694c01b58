"""A model split between ranks computes what one rank does. Other tests hold that rank to the oracles."""

import functools

import pytest
import torch

from firstlight.kernels.cuda.operators import OperatorKernels
from firstlight.kernels.reference import TorchKernels
from firstlight.loader import files, unpacking
from tests.support.checkpoints import random_tokens
from tests.support.engine import job
from tests.support.pretend_gpu import DEVICE, PretendGpu
from tests.support.published import FORMATS, make
from tests.support.shards import logprobs_of, serve, split_config

PROMPT = [0, 332, *random_tokens(11)]  # a step of 12 rows, with both ends of the vocabulary, and a step of one
FULL = pytest.mark.full
GQA = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 2}
HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2, "linear_num_value_heads": 12}
FAMILIES = {
    "llama": GQA | {"attention_bias": True, "mlp_bias": True},
    "qwen2": GQA | {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3-moe": GQA,
    "qwen3.5-tied": HYBRID,
    "qwen3.5-moe": HYBRID,
    "deepseek-v3": {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 2},
    "deepseek-v3-no-q-lora": {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 2},
    "glm-4.5": GQA,
    "ling": {"num_hidden_layers": 3},
}
MIXTURES = ["qwen3-moe", "qwen3.5-moe", "deepseek-v3", "ling"]
MAIN_FORMATS = ("fp8-block", "ct-int4-channel-asym", "awq", "gptq-int4-desc-act")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family, format=None, **sizes):
        return make(family, format, **FAMILIES[family] | sizes).write(tmp_path_factory.mktemp("split"))

    return write


@functools.cache
def on_one_rank(folder, **options):
    return logprobs_of(split_config(folder, **options), PROMPT)


def assert_matches_one_rank(folder, *split, **options):
    """Only float32 sums change their order, which moves logprobs by a few millionths."""
    expected = on_one_rank(folder, **options)
    found = logprobs_of(split_config(folder, *split, **options), PROMPT)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shards", [4, pytest.param(2, marks=FULL)])
@pytest.mark.parametrize("family", FAMILIES)
def test_shards_match_one_rank(written, family, shards):
    assert_matches_one_rank(written(family), shards)


@pytest.mark.parametrize("family", FAMILIES)
def test_stages_give_the_very_bits_of_one_rank(written, family):
    config = split_config(written(family), stages=FAMILIES[family]["num_hidden_layers"])
    assert torch.equal(logprobs_of(config, PROMPT), on_one_rank(written(family)))


@pytest.mark.parametrize("split", [(4, 1), pytest.param((2, 1), marks=FULL), pytest.param((2, 2), marks=FULL)])
@pytest.mark.parametrize("family", MIXTURES)
def test_whole_experts_match_one_rank(written, family, split):
    assert_matches_one_rank(written(family), *split, True)


@pytest.mark.parametrize("family", ["qwen2", "ling"])
def test_replay_of_stages_of_shards_equals_eager(written, family, caplog):
    folder, whole = written(family), family in MIXTURES
    replayed, eager = (logprobs_of(split_config(folder, 2, 2, whole, enforce_eager=each), PROMPT) for each in (0, 1))
    assert torch.equal(replayed, eager)
    assert "outside the kernels" not in caplog.text
    assert_matches_one_rank(folder, 2, 2, whole)


@pytest.mark.parametrize("shards", [4, pytest.param(2, marks=FULL)])
@pytest.mark.parametrize("format", [pytest.param(name, marks=() if name in MAIN_FORMATS else FULL) for name in FORMATS])
def test_a_hybrid_mixture_matches_one_rank_in_every_format(written, format, shards):
    assert_matches_one_rank(written("qwen3.5-moe", format, num_experts=5), shards)


@pytest.mark.parametrize("format", [pytest.param(name, marks=() if name in MAIN_FORMATS else FULL) for name in FORMATS])
def test_cuts_inside_words_and_blocks_survive_reading_in_small_pieces(written, format, monkeypatch):
    """A shard's KV heads end inside a word of eight codes, and inside a block of FP8 scales."""
    sizes = {"head_dim": 4, "num_attention_heads": 32, "num_hidden_layers": 1}
    folder = written("qwen3-moe", format, **sizes, mlp_only_layers=() if "experts" in format else (0,))
    on_one_rank(folder)
    monkeypatch.setattr(files, "PIECE_VALUES", 1)
    monkeypatch.setattr(files, "PAGE_BYTES", 1)
    monkeypatch.setattr(unpacking, "BAND_VALUES", 5000)
    assert_matches_one_rank(folder, 4)


@pytest.mark.parametrize(
    ("family", "format", "shards"),
    [
        ("llama", "ct-int4-actorder", 2),  # biases of projections that gather their inputs
        ("ling", "ct-int4-experts", 4),
        pytest.param("ling", "gptq-int4-desc-act", 2, marks=FULL),
        pytest.param("deepseek-v3", "fp8-block-f32", 4, marks=FULL),
        pytest.param("deepseek-v3", "awq", 2, marks=FULL),
        pytest.param("qwen2", "gptq-zero-biases", 4, marks=FULL),
        pytest.param("qwen3.5-tied", "fp8-block", 2, marks=FULL),
    ],
)
def test_other_families_match_one_rank_when_quantized(written, family, format, shards):
    assert_matches_one_rank(written(family, format), shards, 2)


@pytest.mark.parametrize("quantization", ["fp8", "fp8_per_channel", "fp8_per_block"])
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3.5-moe", marks=FULL)])
def test_fp8_at_load_rounds_as_one_rank_does(written, family, quantization):
    """A scale from a shard's own part would move the logits by hundredths."""
    folder = written(family, intermediate_size=400, head_dim=32) if family == "llama" else written(family)
    assert_matches_one_rank(folder, 4, quantization=quantization)


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3.5-moe", None), ("ling", "ct-int4-experts"), ("llama", "ct-int4-actorder")]
)
def test_random_weights_are_those_of_one_rank(written, family, format):
    assert_matches_one_rank(written(family, format), 2, 2, load_format="dummy")


@pytest.mark.parametrize("rung", [TorchKernels, pytest.param(OperatorKernels, marks=FULL)])
def test_the_rungs_in_pytorch_split_too(written, rung):
    found = logprobs_of(split_config(written("ling"), 2, 2, True), PROMPT, new_kernels=rung)
    torch.testing.assert_close(found, on_one_rank(written("ling")), rtol=0, atol=1e-4)


def test_inputs_that_are_cut_inside_a_word_are_unpacked_from_there(written):
    """With one scale for a row, any cut of the inputs will do: here after every 12."""
    for format in ("ct-int4-channel", "gptq-int4-channel"):
        sizes = {"head_dim": 4, "num_attention_heads": 24, "num_hidden_layers": 1}
        assert_matches_one_rank(written("llama", format, **sizes), 8)


@FULL
@pytest.mark.parametrize(
    ("family", "format", "whole_experts"),
    [("ling", None, True), ("qwen3.5-moe", "gptq-int4-desc-act", False), ("llama", None, False)],
)
def test_every_tensor_of_a_split_model_is_on_its_device(written, family, format, whole_experts):
    folder = written(family, format)
    config = split_config(folder, 2, 2, whole_experts)
    found = logprobs_of(config, PROMPT, new_kernels=lambda: TorchKernels(DEVICE), within=PretendGpu)
    torch.testing.assert_close(found, on_one_rank(folder), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen2", "qwen3.5-moe"])
def test_a_crowd_with_cached_prefixes_gets_the_bits_of_each_request_alone(written, family):
    """Each stage lacks the layers of one pool, and must still copy its blocks and states."""
    config = split_config(written(family), 2, 2, max_num_batched_tokens=24, max_num_seqs=2)
    stem = random_tokens(32)
    jobs = [job(stem + random_tokens(i // 2, seed=i), i, max_tokens=3, logprobs=2) for i in range(3)]
    together = serve(config, *jobs)
    assert any(result.num_cached_tokens for result in together)
    assert together[1:] == [serve(config, each)[0] for each in jobs[1:]]
