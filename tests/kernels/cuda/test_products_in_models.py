"""Whole models on the products of the GPU's rungs. The mixers are the plain rung's, which keeps these quick."""

import pytest
from msgspec.structs import replace

from firstlight.config.spec import HOSTED_CLASS
from firstlight.kernels.cuda.compiled import products
from firstlight.kernels.cuda.launching import CARDS
from firstlight.kernels.cuda.operators import banks
from firstlight.kernels.cuda.operators.products import ProductOperators
from firstlight.kernels.self_test import self_test
from tests.support.checkpoints import random_tokens
from tests.support.compiling import compiled
from tests.support.engine import as_table, engine_config, job, new_core, run
from tests.support.interpreter import Interpreter
from tests.support.published import make


class InterpretedProducts(products.CompiledProducts):
    """A launch of any variant that `variants_for` does not name fails."""

    def __init__(self):
        super().__init__()
        self.launcher = Interpreter()

    def prepare(self, config):
        super().prepare(config)
        self.launcher.load(set(products.variants_for(config, self.launcher.card)))


@pytest.mark.parametrize(
    ("rung", "name", "form"),
    [
        (ProductOperators, "qwen3-moe", "gptq-int4-desc-act"),
        pytest.param(ProductOperators, "qwen3.5-moe-per-expert", "fp8-block", marks=pytest.mark.full),
        pytest.param(ProductOperators, "ling", "ct-int4-experts", marks=pytest.mark.full),
        pytest.param(InterpretedProducts, "qwen3-moe", "gptq-int4-desc-act", marks=pytest.mark.full),
        pytest.param(InterpretedProducts, "deepseek-v3", "fp8-block-f32", marks=pytest.mark.full),
    ],
)
def test_a_quantized_mixture_matches_its_oracle_and_is_stacked_as_it_loads(monkeypatch, tmp_path, rung, name, form):
    published, kernels, prompt, vocab = make(name, form), rung(), random_tokens(3), 333
    kernels.prepare(engine_config(folder := published.write(tmp_path), max_num_seqs=1))
    core = new_core(folder, kernels, max_num_seqs=1)
    monkeypatch.delattr(banks, "join")
    (result,) = run(core, job(prompt, max_tokens=2, logprobs=vocab, prompt_logprobs=vocab))
    expected = published.logits(prompt + result.token_ids[:-1]).log_softmax(-1)
    assert (as_table(result.prompt_scores + result.scores, vocab) - expected).abs().max() < 1e-3


@pytest.mark.full
@pytest.mark.parametrize("rung", [ProductOperators, InterpretedProducts])
@pytest.mark.parametrize(("form", "dtype"), [("fp8-block", "bfloat16"), ("gptq-int4-desc-act", "float16")])
def test_the_self_test_passes_in_16_bits(tmp_path, rung, form, dtype):
    self_test(rung(), engine_config(make("qwen3-moe", form).write(tmp_path), dtype=dtype))


def test_a_hosted_model_gets_the_experts_kernels_since_its_spec_does_not_tell(tmp_path):
    config, card = engine_config(make("qwen3.5-text").write(tmp_path), dtype="bfloat16"), CARDS[86]
    hosted = replace(config, spec=replace(config.spec, model_class=HOSTED_CLASS))
    assert {variant.program for variant in products.variants_for(config, card)} == {"rows:rms_norm", "rows:finish"}
    assert "products:multiply_pairs" in {variant.program for variant in products.variants_for(hosted, card)}
    assert set(products.variants_for(hosted, card)) <= set(products.common_variants(card))


@pytest.mark.full
def test_the_float32_products_which_no_pack_has_compile_and_use_no_tf32(tmp_path):
    config, card = engine_config(make("qwen3-moe", "fp8-block-f32").write(tmp_path)), CARDS[86]
    binaries = compiled(set(products.variants_for(config, card)) - set(products.common_variants(card)), 86)
    assert len(binaries) == 5
    for binary in binaries.values():
        assert binary.signature.shared_bytes <= card.shared_bytes
        assert "mma." not in binary.ptx
