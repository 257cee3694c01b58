"""The 8-bit KV cache, from the option to the tokens."""

import json
import logging

import pytest

from firstlight.config.host import Memory
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Gpu, Seat
from firstlight.config.resolve import Model
from firstlight.exceptions import OptionError
from firstlight.kernels.cpu.native import NativeKernels
from firstlight.kernels.reference import TorchKernels
from firstlight.kernels.self_test import WrongResult, self_test
from tests.support.checkpoints import random_tokens
from tests.support.engine import as_table, engine_config, job, new_core, random_jobs, run
from tests.support.published import make


def published_config(folder, name, **options):
    (folder / "config.json").write_text(json.dumps(make(name, None).config))
    return engine_config(folder, 100, load_format="dummy", max_model_len=64, **options)


@pytest.mark.parametrize("asked", ["int8", "int8_per_token_head", "fp8", "fp8_e4m3", "fp8_e5m2"])
def test_every_8_bit_name_is_int8_and_fp8_says_so(tiny_llama, caplog, asked):
    with caplog.at_level(logging.INFO, "firstlight"):
        assert engine_config(tiny_llama, kv_cache_dtype=asked).kv_dtype == "int8"
    assert caplog.text.count(f"`--kv-cache-dtype {asked}` is served by int8") == asked.startswith("fp8")


def test_the_plan_counts_codes_and_scales(tiny_llama):
    config = engine_config(tiny_llama, kv_cache_dtype="int8", num_gpu_blocks_override=40, max_model_len=64)
    cache, layers = config.spec.layers[0].cache, len(config.spec.layers)
    assert cache.head_dim <= 16
    assert config.memory.kv_bytes == 40 * 16 * layers * cache.heads * 2 * (16 + 4)


def test_a_gpu_refuses_it(tiny_llama):
    model = Model(EngineOptions(model=str(tiny_llama), kv_cache_dtype="fp8"))
    with pytest.raises(OptionError, match="`--kv-cache-dtype fp8` works only on a CPU"):
        model.engine_config(None, (), seats=[Seat(Memory(2**34, 2**34), 1, gpu=Gpu(0, "RTX 3090"))])


def test_latent_attention_refuses_it(tmp_path):
    with pytest.raises(OptionError, match="`--kv-cache-dtype int8` does not work with DeepseekV3"):
        published_config(tmp_path, "deepseek-v3", kv_cache_dtype="int8")


def test_the_self_test_covers_it(kernels, tiny_whisper, monkeypatch):
    config, original = engine_config(tiny_whisper, kv_cache_dtype="int8"), NativeKernels.attention
    self_test(kernels, config)

    def wrong(self, qkv, rotation, cache, *rest):
        return original(self, qkv, rotation, cache, *rest) * (1.1 if cache.is_scaled else 1)

    monkeypatch.setattr(NativeKernels, "attention", wrong)
    with pytest.raises(WrongResult, match="attention"):
        self_test(kernels, config)


@pytest.mark.parametrize("rung", [None, TorchKernels()], ids=["native", "torch"])
def test_logprobs_stay_near_those_of_a_float32_cache(tiny_llama, rung):
    vocab = engine_config(tiny_llama).spec.vocab_size
    probe = job(random_tokens(80), prompt_logprobs=vocab)
    exact, rounded = (
        as_table(run(new_core(tiny_llama, rung, kv_cache_dtype=dtype), probe)[0].prompt_scores, vocab)
        for dtype in ("auto", "int8")
    )
    # A key or a value moves by under 1/254 of its head's largest.
    assert 0 < (rounded - exact).std() < 0.02 * exact.std()


def test_the_answer_has_the_same_bits_in_a_crowd_and_from_a_copied_block(tiny_llama):
    prompt, sampling = random_tokens(80), {"max_tokens": 12, "logprobs": 3}
    (alone,) = run(new_core(tiny_llama, kv_cache_dtype="int8"), job(prompt, 100, **sampling))
    core = new_core(tiny_llama, kv_cache_dtype="int8", max_num_batched_tokens=23)
    assert run(core, *random_jobs(3), job(prompt, 100, **sampling))[-1] == alone
    (cached,) = run(core, job(prompt, 101, **sampling))
    assert (cached, cached.num_cached_tokens) == (alone, 79)
