"""Attention over keys and values, and over latents."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from firstlight.config.rope import RopeSpec
from firstlight.config.spec import KvSpec, LatentAttentionSpec, elements_per_token
from firstlight.kernels.interface import HeadNorms, KvCache, Norm
from tests.kernels.common import DTYPES, ROUNDING, TWIN, replayed, side_by_side


def run_paged(kernels, operation, spec, sequences, *, dtype, block_size, chunks, turned, replay=False):
    """Calls operation(rows, rotation, cache) on the sequences side by side, in a shuffled cache that starts as NaN."""
    per_sequence = max(map(len, sequences)) // block_size + 1
    table = torch.randperm(per_sequence * len(sequences)).int()
    shape = len(table), 2, block_size * elements_per_token(spec, str(dtype).removeprefix("torch."))
    data = torch.full(shape, -1 if dtype == torch.int8 else math.nan, dtype=dtype)[:, 1]  # four such bytes are NaN

    def apply(x, rotation, positions, starts):
        return operation(x, rotation if turned else None, KvCache(spec, data, positions, starts, table))

    apply = replayed(kernels, apply) if replay else apply

    def step(x, positions, owners):
        rotation = TWIN.rotation(positions, torch.linspace(1, 0, turned // 2), 1.0)
        return apply(x, rotation, positions, owners * per_sequence)

    return side_by_side(sequences, chunks, step)


def attend(kernels, spec, sequences, *, norms=None, turned=None, scale=None, gated=False, **how):
    def operation(x, rotation, cache):
        return kernels.attention(x, rotation, cache, norms, scale, gated)

    return run_paged(kernels, operation, spec, sequences, turned=spec.head_dim if turned is None else turned, **how)


@pytest.mark.parametrize("window", [None, 1, 23, 300])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"), [(1, 1, 2, 16), (6, 2, 20, 48), (7, 1, 80, 256), (50, 1, 8, 16)]
)
def test_attention_matches_its_twin(kernels, window, heads, kv_heads, head_dim, block_size):
    spec = KvSpec(kv_heads, head_dim, window)
    sequences = [torch.randn(length, (heads + 2 * kv_heads) * head_dim) for length in (530, 1, 257)]
    norms = HeadNorms(torch.randn(head_dim), torch.randn(head_dim), 1e-6) if heads % 2 == 0 else None
    how = {"dtype": torch.float32, "block_size": block_size, "chunks": [255, 1, 1, 19], "norms": norms}
    assert_close(attend(kernels, spec, sequences, **how), attend(TWIN, spec, sequences, **how), **ROUNDING)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_cache_rounds_as_torch_does(kernels, dtype):
    # With a window of one token, the output is the value as it was stored.
    qkv = torch.randn(400, 3 * 24)
    qkv[:, 48:] *= 10.0 ** torch.randint(-9, 4, (400, 24))
    qkv[0, 48:52] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65519])  # ties, and the largest float16
    out = attend(kernels, KvSpec(1, 24, 1), [qkv], dtype=dtype, block_size=16, chunks=[400])
    assert torch.equal(out, qkv[:, 48:].to(dtype).float())


def test_an_8_bit_cache_keeps_each_value_within_half_a_step_of_its_own_head(kernels):
    qkv = torch.randn(60, 6, 20)
    qkv[:, 4:] *= 10.0 ** torch.randint(-8, 9, (60, 2, 1))
    qkv[7, 2:] = 0
    out = attend(kernels, KvSpec(2, 20, 1), [qkv.flatten(1)], dtype=torch.int8, block_size=16, chunks=[60])
    step = qkv[:, 4:].abs().amax(-1, keepdim=True) / 127
    assert ((out.view(60, 2, 20) - qkv[:, 4:]).abs() <= 0.5001 * step).all()


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "window"), [(6, 2, 20, None), (7, 1, 80, 23)])
def test_an_8_bit_cache_gives_the_attention_of_its_rounded_keys_and_values(kernels, heads, kv_heads, head_dim, window):
    spec, qkv = KvSpec(kv_heads, head_dim, window), torch.randn(530, heads + 2 * kv_heads, head_dim)
    codes = torch.randint(-126, 127, (530, 2 * kv_heads, head_dim))
    codes[..., 3] = -127
    scales = torch.rand(530, 2 * kv_heads, 1) / 50 + 0.001
    exact, off = qkv.clone(), qkv
    exact[:, heads:] = codes * scales
    off[:, heads:] = (codes + (torch.rand(codes.shape) - 0.5) * 0.9 * (codes > -127)) * scales
    how = {"block_size": 32, "chunks": [511, 1, 1, 17], "turned": 0}
    ours = attend(kernels, spec, [off.flatten(1)], dtype=torch.int8, **how)
    assert_close(ours, attend(TWIN, spec, [exact.flatten(1)], dtype=torch.float32, **how), **ROUNDING)


@pytest.mark.parametrize("slope", [-3.0, -0.05, 0.05, 3.0])
def test_scores_may_rise_or_fall_by_any_amount_along_the_context(kernels, slope):
    qkv = torch.randn(560, 3, 16)
    qkv[:, 0], qkv[:, 1, 1:] = torch.eye(16)[0], 0
    qkv[:, 1, 0] += slope * (torch.arange(560) - 540)
    how = {"dtype": torch.float32, "block_size": 16, "chunks": [559, 1], "turned": 0, "scale": 1.0}
    ours, twin = (attend(each, KvSpec(1, 16), [qkv.flatten(1)], **how) for each in (kernels, TWIN))
    # A score carries a rounding of 2^-24 of itself into its weight.
    assert_close(ours, twin, rtol=0, atol=2e-5 + 4 * 2**-23 * 540 * abs(slope))


@pytest.mark.parametrize("seed", range(6))
def test_attention_has_the_same_bits_in_any_crowd(open_rung, seed):
    rng = random.Random(seed)
    kv_heads, group, head_dim = rng.randint(1, 4), rng.choice([1, 3, 4, 7]), rng.choice([8, 24, 80])
    spec, dtype = KvSpec(kv_heads, head_dim, rng.choice([None, 5, 520])), [torch.float16, torch.int8][seed % 2]
    lengths = [rng.randint(513, 1100), *(rng.randint(1, 200) for _ in range(3))]
    sequences = [2 * torch.randn(length, kv_heads * (group + 2) * head_dim) for length in lengths]
    alone = [attend(open_rung(1), spec, [each], dtype=dtype, block_size=16, chunks=[1100]) for each in sequences]
    chunks = [rng.choice([1, 2, 5, 9, 30, 200]) for _ in range(19)] + [100]
    crowd = attend(open_rung(rng.choice([2, 5])), spec, sequences, dtype=dtype, block_size=48, chunks=chunks)
    assert torch.equal(crowd, torch.cat(alone))


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8])
@pytest.mark.parametrize("window", [None, 270])
def test_attention_has_the_same_bits_however_it_is_cut(open_rung, dtype, window):
    spec, sequences = KvSpec(2, 24, window), [torch.randn(length, 10 * 24) for length in (600, 40)]
    whole = attend(open_rung(1), spec, sequences, dtype=dtype, block_size=16, chunks=[600])
    for threads, block_size, chunks in ((2, 16, [1]), (5, 256, [7, 1, 250]), (1, 32, [255, 2])):
        cut = attend(open_rung(threads), spec, sequences, dtype=dtype, block_size=block_size, chunks=chunks)
        assert torch.equal(cut, whole)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize("column", [0, 16, 32], ids=["query", "key", "value"])
def test_nan_in_attention_reaches_the_output_of_its_own_sequence_alone(kernels, column, dtype):
    sequences = [torch.randn(300, 48), torch.randn(300, 48)]
    sequences[0][299 if column == 0 else 5, column] = math.nan
    out = attend(kernels, KvSpec(1, 16), sequences, dtype=dtype, block_size=16, chunks=[300])
    assert out[299].isnan().any()
    assert out[300:].isfinite().all()


@pytest.mark.parametrize(("turned", "scale", "gated"), [(0, None, False), (20, 0.1, False), (6, None, True)])
def test_partial_rotation_a_scale_and_a_gate_match_the_twin(kernels, turned, scale, gated):
    sequences = [torch.randn(length, (6 * (1 + gated) + 4) * 20) for length in (270, 3)]
    norms = HeadNorms(torch.randn(20), torch.randn(20), 1e-6)
    how = {"dtype": torch.float32, "block_size": 16, "norms": norms, "turned": turned, "scale": scale, "gated": gated}
    ours = attend(kernels, KvSpec(2, 20), sequences, chunks=[300], **how)
    assert_close(ours, attend(TWIN, KvSpec(2, 20), sequences, chunks=[300], **how), **ROUNDING)
    assert torch.equal(attend(kernels, KvSpec(2, 20), sequences, chunks=[1, 2, 130], replay=True, **how), ours)


class Latent:
    def __init__(self, heads, rank, nope_dim, rope_dim, value_dim):
        rope, scale = RopeSpec(dims=rope_dim, theta=1e4), 0.8 / math.sqrt(nope_dim + rope_dim)
        self.spec = LatentAttentionSpec(heads, None, rank, nope_dim, value_dim, rope, scale)
        self.kv_b = torch.randn(heads * (nope_dim + value_dim), rank) / math.sqrt(rank)
        self.norm, self.widths = Norm(torch.randn(rank), 1e-6), [self.spec.q_size, rank + rope_dim]
        self.sequences = [torch.randn(length, sum(self.widths)) for length in (520, 1, 33)]

    def run(self, kernels, dtype=torch.float32, **how):
        spec, maps = self.spec, kernels.new_latent_maps(self.spec, dtype)
        kernels.write_latent_maps(maps, self.kv_b)

        def operation(x, rotation, cache):
            return kernels.latent_attention(spec, *x.split(self.widths, dim=1), rotation, cache, self.norm, maps)

        return run_paged(kernels, operation, spec.cache, self.sequences, dtype=dtype, turned=spec.rope.dims, **how)


@pytest.mark.parametrize("shape", [(1, 1, 1, 2, 1), (3, 21, 9, 6, 13), (50, 16, 4, 4, 4), (2, 512, 128, 64, 128)])
def test_latent_attention_matches_its_twin(kernels, shape):
    layer, how = Latent(*shape), {"block_size": 48, "chunks": [255, 1, 1, 19]}
    assert_close(layer.run(kernels, **how), layer.run(TWIN, **how), **ROUNDING)


@pytest.mark.parametrize("dtype", DTYPES)
def test_latent_attention_has_the_same_bits_however_it_is_cut(open_rung, dtype):
    layer = Latent(5, 40, 9, 6, 13)
    whole = layer.run(open_rung(1), dtype, block_size=16, chunks=[300])
    for threads, block_size, chunks, replay in ((2, 16, [1], True), (5, 256, [7, 1, 250], False)):
        assert torch.equal(
            layer.run(open_rung(threads), dtype, block_size=block_size, chunks=chunks, replay=replay), whole
        )
