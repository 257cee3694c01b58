"""What each rank reads, holds and checks."""

import functools
from dataclasses import replace

import pytest

from firstlight.config.weight_bytes import CountedBytes, EstimatedBytes
from firstlight.exceptions import ModelError
from firstlight.kernels.cpu.library import load_library
from firstlight.kernels.cpu.native import NativeKernels
from firstlight.kernels.cuda.operators import OperatorKernels
from firstlight.kernels.cuda.operators.matrices import tensors as tensors_of
from firstlight.loader import files
from firstlight.parallel.group import Group
from firstlight.worker.building import build_model
from tests.kernels.rungs import HERE
from tests.support.published import make
from tests.support.shards import native, split_config

FULL = pytest.mark.full
MIXTURE = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64, "vocab_size": 512}
MIXTURE |= {"moe_intermediate_size": 256, "num_experts": 4, "num_hidden_layers": 2, "mlp_only_layers": [0]}
MIXTURE |= {"intermediate_size": 1024}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return functools.cache(lambda format: make("qwen3-moe", format, **MIXTURE).write(tmp_path_factory.mktemp("moe")))


def build(config, rank, kernels=None):
    own = config.for_rank(rank)
    return build_model(own, kernels or native(), Group(own.place))


@pytest.fixture
def bytes_read(monkeypatch):
    """By each rank."""
    sizes, read = [], files.Files._read
    monkeypatch.setattr(files.Files, "_read", lambda *call: sizes.append(len(call[-1])) or read(*call))

    def count(config, rank):
        sizes.clear()
        build(config, rank)
        return sum(sizes)

    return lambda config: [count(config, rank) for rank in range(config.place.split.num_ranks)]


@pytest.mark.parametrize(
    ("format", "split"),
    [
        ("fp8-block", (2, 2)),
        ("awq", (2, 1, True)),
        pytest.param(None, (4, 2), marks=FULL),
        pytest.param("ct-int4-group-asym", (4, 1), marks=FULL),
        pytest.param("gptq-int4-desc-act", (2, 2), marks=FULL),
    ],
)
def test_the_ranks_together_read_the_checkpoint_once(mixture, bytes_read, monkeypatch, format, split):
    """But for norms, routers and g_idx, which every shard of a stage needs."""
    monkeypatch.setattr(files, "PAGE_BYTES", 1)  # at these sizes every gap is less than a page
    (whole,), parts = (bytes_read(split_config(mixture(format), *each)) for each in ((), split))
    assert whole <= sum(parts) < 1.03 * whole
    assert max(parts[: split[0]]) < 1.01 * min(parts[: split[0]])


def test_only_gaps_of_less_than_a_page_are_read_through(tmp_path, bytes_read):
    published = make("llama", num_hidden_layers=1, hidden_size=16, intermediate_size=4096, vocab_size=320)
    sizes = {name.split(".")[-2]: tensor.nbytes for name, tensor in published.tensors.items()}
    in_full = sum(size for name, size in sizes.items() if name == "o_proj" or name.endswith("norm"))
    assert bytes_read(split_config(published.write(tmp_path), 2)) == [(sum(sizes.values()) + in_full) // 2] * 2


@pytest.mark.parametrize(
    ("format", "split"),
    [
        ("ct-int4-experts", (2, 2)),
        pytest.param(None, (8, 1), marks=FULL),  # with copies of KV heads
        pytest.param("fp8-block", (4, 2, True), marks=FULL),
        pytest.param("gptq-int4-desc-act", (2, 1), marks=FULL),
    ],
)
def test_the_memory_plan_counts_what_each_rank_holds(mixture, format, split):
    class Counting(NativeKernels):
        held = 0

        def new_matrix(self, *shape, **traits):
            matrix = super().new_matrix(*shape, **traits)
            self.held += matrix.data.nbytes + (0 if matrix.order is None else matrix.order.nbytes)
            return matrix

    config = split_config(mixture(format), *split, dtype="bfloat16")
    random = split_config(mixture(format), *split, dtype="bfloat16", load_format="dummy").weights
    counted = CountedBytes(config.spec, config.weights, "bfloat16")
    estimated = EstimatedBytes(config.spec, random, "bfloat16", random=True)
    for rank in (0, config.place.split.num_ranks - 1):
        kernels, share = Counting(load_library(), HERE[0], 1), config.for_rank(rank).share
        build(config, rank, kernels)
        # This tiny model's router is padded from 4 rows to 16, which is up to 4% of a rank.
        assert [counted.of(share, False), estimated.of(share, False)] == [pytest.approx(kernels.held, rel=0.05)] * 2


@pytest.mark.parametrize(
    ("format", "shards"),
    [("ct-int4-group-asym", 4), pytest.param(None, 8, marks=FULL), pytest.param("fp8-block", 1, marks=FULL)],
)
def test_the_memory_plan_counts_the_padding_of_a_gpus_rungs(mixture, format, shards):
    """A shard's experts are half as wide as what they are padded to."""

    class Keeping(OperatorKernels):
        def new_matrix(self, *shape, **traits):
            matrices.append(super().new_matrix(*shape, **traits))
            return matrices[-1]

    matrices, kernels = [], Keeping()
    config = split_config(mixture(format), shards, dtype="bfloat16")
    kernels.prepare(config)
    build(config, 0, kernels)
    storages = (tensor.untyped_storage() for matrix in matrices for tensor in tensors_of(matrix).values())
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    counted = CountedBytes(config.spec, config.weights, "bfloat16")
    assert counted.of(config.share, True) == pytest.approx(held, rel=0.03)
    assert counted.of(config.share, False) < 0.97 * held or shards == 1


@pytest.mark.parametrize(
    ("tensor", "holder", "bystander"),
    [
        pytest.param("model.embed_tokens.weight", 1, 3, marks=FULL),
        ("model.layers.0.self_attn.o_proj.bias", 0, 2),
        ("model.layers.2.mlp.experts.6.up_proj.weight", 3, 2),
        pytest.param("lm_head.weight", 2, 0, marks=FULL),
    ],
)
def test_a_missing_or_unexpected_tensor_is_named_by_the_ranks_concerned(tmp_path, tensor, holder, bystander):
    published = make("qwen3-moe", attention_bias=True, hidden_size=16, moe_intermediate_size=4)
    whole = published.tensors
    damages = {
        "lacks 1 of": {name: each for name, each in whole.items() if name != tensor},
        "has the shape": whole | {tensor: whole[tensor][1:].clone()},
        "no place for 1 of": whole | {f"{tensor}_2": whole[tensor].clone()},
    }
    for complaint, tensors in damages.items():
        config = split_config(replace(published, tensors=tensors).write(tmp_path / complaint), 2, 2, True)
        with pytest.raises(ModelError, match=f"(?s)(?=.*{tensor}).*{complaint}"):
            build(config, holder)
        build(config, bystander)


def test_an_activation_order_that_the_config_denies_is_refused_where_it_would_be_cut(tmp_path):
    published = make("llama", "gptq-int4-desc-act", num_hidden_layers=1)
    published.config["quantization_config"]["desc_act"] = False
    folder = published.write(tmp_path)
    build(split_config(folder), 0)
    with pytest.raises(ModelError, match=r"(?s)o_proj is in activation order, and the config.*`desc_act`"):
        build(split_config(folder, 2), 0)
