"""`--quantization int8` and `int4`, and `--integer-products`."""

from dataclasses import replace

import pytest
import torch

from firstlight.config.quantization.scheme import is_delicate, is_vocabulary
from firstlight.exceptions import OptionError
from firstlight.kernels.interface import Quantized
from firstlight.kernels.reference import TorchKernels
from tests.quantization.support import PROMPT, assert_matches_oracle, logprobs
from tests.support.engine import engine_config, new_core, random_jobs, run
from tests.support.published import make
from tests.support.shards import logprobs_of, native, split_config

LAYOUTS = {kind: Quantized(kind, size, scale_dtype=torch.float16) for kind, size in (("int8", 64), ("int4", 32))}
FAMILIES = ["llama", *(pytest.param(name, marks=pytest.mark.full) for name in ("qwen3.5-moe-per-expert", "ling"))]
# A router's near tie can fall either way, and a recurrent layer carries that to all later tokens.
EVERY_EXPERT = {"ling": {"num_experts": 8, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}}


def rounded(published, kind, *, vocabulary):
    """With the weights that the loader's codes stand for."""

    def held(module, weight):
        layout = LAYOUTS["int8" if is_vocabulary(module) else kind]
        if weight.ndim != 2 or is_delicate(module) or (is_vocabulary(module) and not vocabulary):
            return weight
        return layout.dequantize(*native().round_weights(weight, layout), None)

    weights = {name: held(name.removesuffix(".weight"), weight) for name, weight in published.tensors.items()}
    return replace(published, dequantized=weights)


def typical_error(got, published):
    """The median: a router's near tie may fall the other way for some token."""
    return (got - published.logits(PROMPT).log_softmax(-1)).abs().median()


@pytest.mark.parametrize("family", FAMILIES)
def test_with_float_inputs_a_model_is_its_rounded_weights(family, tmp_path):
    plain = make(family)
    expected = rounded(plain, "int4", vocabulary=False)
    assert_matches_oracle(expected, plain.write(tmp_path), native(), quantization="int4", integer_products=False)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", LAYOUTS)
def test_rounding_the_inputs_costs_a_small_part_of_what_rounding_the_weights_does(family, kind, tmp_path):
    """Inputs have 8 bits more than int8 weights and 4 more than int4, so 1/256 and 1/16 of their error."""
    plain, share = make(family, **EVERY_EXPERT.get(family, {})), {"int8": 1 / 64, "int4": 1 / 4}[kind]
    folder, expected = plain.write(tmp_path), rounded(plain, kind, vocabulary=True)
    for kernels in (native(), TorchKernels()):
        got = logprobs(folder, kernels, quantization=kind)
        assert typical_error(got, expected) < share * typical_error(got, plain)


@pytest.mark.parametrize(
    "format",
    ["gptq-int4-desc-act", *(pytest.param(name, marks=pytest.mark.full) for name in ("awq", "ct-w8a8-channel"))],
)
def test_a_quantized_checkpoint_is_multiplied_as_integers_only_when_asked(format, tmp_path):
    plain, published = make("llama", hidden_size=128), make("llama", format, hidden_size=128)
    folder = published.write(tmp_path)
    assert not any(layout.integer for layout in engine_config(folder).weights.layouts)
    assert all(layout.integer for layout in engine_config(folder, integer_products=True).weights.layouts)
    got = logprobs(folder, native(), integer_products=True)
    assert typical_error(got, published) < typical_error(got, plain) / 4


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_request_has_the_same_bits_alone_and_in_a_crowd(tiny_llama, kind):
    jobs = random_jobs(5, max_tokens=5)
    core = new_core(tiny_llama, quantization=kind, max_num_batched_tokens=37)
    assert run(core, *jobs)[2:3] == run(new_core(tiny_llama, quantization=kind), jobs[2])


def test_shards_hold_the_codes_of_one_rank(tmp_path):
    folder = make("llama", num_hidden_layers=1, tie_word_embeddings=True).write(tmp_path)
    one, two = (logprobs_of(split_config(folder, shards, quantization="int8"), PROMPT) for shards in (1, 2))
    torch.testing.assert_close(two, one, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("format", "what"), [(None, "not quantized"), ("fp8-block", "fp8 in groups of 128")])
def test_integer_products_are_refused_where_there_are_no_integers(format, what, tmp_path):
    with pytest.raises(OptionError, match=f"`--integer-products` needs integer weights.*these are {what}"):
        engine_config(make("llama", format, num_hidden_layers=1).write(tmp_path), integer_products=True)
