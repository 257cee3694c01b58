"""An adapter computes what its oracle does with the adapter merged into the weights, beside any other."""

import json
import math

import pytest
import torch

from firstlight.engine.core import Core
from firstlight.kernels.cpu.adapters import NativeBank
from firstlight.kernels.reference import TorchKernels
from firstlight.kernels.self_test import WrongResult, self_test
from firstlight.worker.speculation.ledger import Choice, Ledger
from tests.support.adapters import LORA, with_adapter, write_adapter
from tests.support.checkpoints import random_tokens
from tests.support.engine import as_table, engine_config, job, random_jobs, run
from tests.support.launched import LaunchedKernels
from tests.support.pretend_gpu import PretendGpu
from tests.support.published import make
from tests.support.shards import native, serve, split_config

FULL = pytest.mark.full
PROMPT = random_tokens(19)
GQA = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 2}
HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2, "linear_num_value_heads": 12}
LATENT = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 2}
SIZES = {
    "llama": GQA | {"attention_bias": True, "mlp_bias": True},
    "qwen3.5": HYBRID,
    "qwen3.5-moe": HYBRID,
    "deepseek-v3": LATENT,
    "deepseek-v3-no-q-lora": LATENT,
    "ling": {"num_hidden_layers": 3},
}


def assert_match_oracles(published, tmp_path, shards=1, stages=1, **how):
    """Two adapters and the plain model, all in the same steps."""
    folder, weights = published.write(tmp_path / "model"), published.dequantized or published.tensors
    written = [
        write_adapter(tmp_path / "all", weights, rank=17),
        write_adapter(tmp_path / "some", weights, seed=1, only=r"layers\.1\.|\.(v|up)_proj", dtype=torch.bfloat16),
    ]
    config = split_config(folder, shards, stages, **LORA, max_num_batched_tokens=48, max_num_seqs=4)
    size, adapters = config.spec.vocab_size, [*(each.read(folder) for each in written), None]
    jobs = [with_adapter(job(PROMPT, i, prompt_logprobs=size, logprobs=size), each) for i, each in enumerate(adapters)]
    oracles = [*(each.merged_into(published) for each in written), published]
    expected = [each.logits(PROMPT).log_softmax(-1) for each in oracles]
    assert min((each - expected[-1]).abs().max() for each in expected[:-1]) > 0.05
    for result, logprobs in zip(serve(config, *jobs, **how), expected, strict=True):
        # Float32 sums in another order move logprobs by a few millionths.
        torch.testing.assert_close(as_table(result.prompt_scores + result.scores, size), logprobs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "format", "shards", "stages"),
    [
        ("llama", None, 1, 1),
        ("llama", "awq", 2, 2),
        pytest.param("llama", None, 4, 1, marks=FULL),  # shards that share a KV head
        pytest.param("llama", "ct-int4-actorder", 2, 1, marks=FULL),  # they gather their inputs
        pytest.param("llama", "fp8-block", 1, 1, marks=FULL),
        pytest.param("qwen3.5", None, 1, 1, marks=FULL),
        pytest.param("qwen3.5-moe", "gptq-int4-desc-act", 2, 1, marks=FULL),
        pytest.param("deepseek-v3", None, 2, 1, marks=FULL),
        pytest.param("deepseek-v3-no-q-lora", None, 1, 1, marks=FULL),
        pytest.param("ling", None, 2, 1, marks=FULL),
    ],
)
def test_adapters_in_one_batch_match_their_merged_models(family, format, shards, stages, tmp_path, caplog):
    assert_match_oracles(make(family, format, **SIZES[family]), tmp_path, shards, stages)
    assert "outside the kernels" not in caplog.text


@FULL
def test_the_pytorch_rung_matches_them_too(tmp_path):
    assert_match_oracles(make("llama", **SIZES["llama"]), tmp_path, new_kernels=TorchKernels)


@pytest.fixture(scope="module", params=["llama", pytest.param("qwen3.5", marks=FULL)])
def tuned(request, tmp_path_factory):
    """A model, and three adapters of different ranks."""
    folder, published = tmp_path_factory.mktemp("tuned"), make(request.param, **SIZES[request.param])
    model = published.write(folder / "model")
    written = (write_adapter(folder / str(rank), published.tensors, seed=rank, rank=rank) for rank in (3, 8, 20))
    return model, [each.read(model) for each in written]


def mixed_jobs(adapters, count):
    choices = [*adapters, None]
    return [with_adapter(each, choices[each.id % len(choices)]) for each in random_jobs(count, max_tokens=6)]


@pytest.mark.parametrize("options", [{}, pytest.param({"async_scheduling": True, "dtype": "bfloat16"}, marks=FULL)])
def test_more_adapters_than_slots_give_the_bits_that_each_gives_alone(tuned, options):
    model, adapters = tuned
    jobs, limits = mixed_jobs(adapters, 8), {"max_model_len": 256, "num_gpu_blocks_override": 20}
    crowded = Core(engine_config(model, **LORA | limits | options), native())
    lonely = Core(engine_config(model, **LORA | options | {"max_loras": 1}, enable_prefix_caching=False), native())
    assert run(crowded, *jobs) == [run(lonely, each)[0] for each in jobs]


def test_enabling_lora_changes_no_bit_of_the_plain_model(tuned):
    model, adapters = tuned
    plain, other = random_jobs(2, max_tokens=4)
    with_lora = run(Core(engine_config(model, **LORA), native()), plain, with_adapter(other, adapters[0]))
    assert with_lora[:1] == run(Core(engine_config(model), native()), plain)


def test_the_prefix_cache_serves_only_the_adapter_that_filled_it(tuned):
    model, (first, second, _) = tuned
    core, prompt = Core(engine_config(model, **LORA), native()), random_tokens(40)
    order = [first, second, None, first, second, None]
    results = [run(core, with_adapter(job(prompt, i, logprobs=3), each))[0] for i, each in enumerate(order)]
    assert [result.num_cached_tokens >= 32 for result in results] == [False] * 3 + [True] * 3
    assert results[:3] == results[3:]
    assert len({json.dumps([score.logprob for score in result.scores[0]]) for result in results}) == 3


@FULL
def test_a_gpus_graphs_serve_whichever_adapters_are_in_the_slots(tuned):
    model, adapters = tuned
    config = engine_config(model, **LORA, max_model_len=128, num_gpu_blocks_override=40, max_num_seqs=4)
    jobs = [job(PROMPT, i, max_tokens=4, logprobs=0, adapter=each) for i, each in enumerate([*adapters, None])]

    def logprobs(kernels):
        return torch.tensor([[row[0].logprob for row in each.scores] for each in run(Core(config, kernels), *jobs)])

    expected = logprobs(native())
    with PretendGpu() as gpu:
        found = logprobs(LaunchedKernels(gpu))
    assert (gpu.num_replays > 0, torch.pdist(expected).min() > 1e-3) == (True, True)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)  # plain PyTorch sums in another order


def test_the_self_test_names_a_wrong_adapter_product(tiny_llama, monkeypatch):
    config, add = engine_config(tiny_llama, **LORA, dtype="bfloat16"), NativeBank.add
    self_test(native(), config)
    monkeypatch.setattr(NativeBank, "add", lambda self, x, slots, out: add(self, x, slots.clamp(max=0), out))
    with pytest.raises(WrongResult, match="adapters' product"):
        self_test(native(), config)


@FULL
def test_a_draft_model_without_the_adapter_changes_no_bit(tuned, monkeypatch):
    """The ledger is told to draft whatever that costs."""
    monkeypatch.setattr(Ledger, "choose", lambda _, offers, *rest: Choice([each.most for each in offers], math.inf))
    monkeypatch.setattr(Ledger, "_earn", lambda ledger, _: setattr(ledger, "credit_s", math.inf))
    model, adapters = tuned
    jobs, drafting = mixed_jobs(adapters[:2], 3), {"model": str(model), "num_speculative_tokens": 3}
    core = Core(engine_config(model, **LORA, speculative_config=drafting), native())
    assert run(core, *jobs) == run(Core(engine_config(model, **LORA), native()), *jobs)
    assert core.stats().drafts.num_drafts > 0


@FULL
def test_an_adapter_does_the_same_over_weights_that_multiply_as_integers(tmp_path):
    """Rounding blurs the logits, so the change that the adapter makes is compared by its direction."""
    published = make("llama", **GQA, hidden_size=128, intermediate_size=128, head_dim=16)
    folder, written = published.write(tmp_path / "model"), write_adapter(tmp_path / "adapter", published.tensors)
    config = engine_config(folder, **LORA, quantization="int8")
    assert all(layout.integer for layout in config.weights.layouts)
    size, adapters = config.spec.vocab_size, (written.read(folder), None)
    jobs = [job(PROMPT, i, prompt_logprobs=size, logprobs=size, adapter=each) for i, each in enumerate(adapters)]
    changed, plain = (as_table(each.prompt_scores + each.scores, size) for each in run(Core(config, native()), *jobs))
    merged, base = (each.logits(PROMPT).log_softmax(-1) for each in (written.merged_into(published), published))
    assert torch.cosine_similarity((changed - plain).flatten(), (merged - base).flatten(), dim=0) > 0.99
