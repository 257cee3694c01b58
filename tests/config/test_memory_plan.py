import re

import pytest

from firstlight.config import cpu_seats
from firstlight.config.host import Memory
from firstlight.config.memory_planner import plan_memory, warn_of_shortfalls
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Seat
from firstlight.config.seat_memory import Occupant
from firstlight.config.sharding import Share
from firstlight.config.spec import AttentionSpec, DeltaNetSpec, LayerSpec, MlpSpec, ModelSpec
from firstlight.exceptions import OptionError, ResourceError
from tests.support.engine import engine_config

GIB = 2**30
SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151936}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}


@pytest.fixture
def plan(tiny_llama, monkeypatch):
    """For 1.4 GiB of weights, and 112 KiB of cache per token."""

    def plan(free_gib, total_gib=64, **options):
        monkeypatch.setattr(cpu_seats, "find_memory", lambda root: Memory(int(total_gib * GIB), int(free_gib * GIB)))
        return engine_config(tiny_llama, hf_overrides=SIZES, load_format="dummy", dtype="bfloat16", **options).memory

    return plan


def test_a_default_context_that_does_not_fit_is_shortened_with_one_line(plan, caplog):
    memory = plan(4)
    assert memory.max_model_len == memory.kv_bytes // (112 * 1024) < 40960
    assert 3 * GIB < memory.kv_bytes + memory.weight_bytes < 3.7 * GIB
    (line,) = caplog.messages
    assert f"shortened from 40960 to {memory.max_model_len} tokens" in line


def test_a_context_that_was_asked_for_is_refused_with_one_that_fits(plan):
    with pytest.raises(
        ResourceError, match=r"40960 tokens\nnote: that takes 4.4 GiB at 112.0 KiB per token"
    ) as refusal:
        plan(4, max_model_len=40960)
    suggested = int(re.search(r"--max-model-len (\d+)", refusal.value.hint)[1])
    assert plan(4, max_model_len=suggested).max_model_len == plan(4, max_model_len="auto").max_model_len == suggested
    with pytest.raises(ResourceError):
        plan(4, max_model_len=suggested + 1)


def test_weights_that_do_not_fit_are_refused_with_the_numbers(plan):
    with pytest.raises(ResourceError, match=r"1.0 GiB is available\nnote: the weights take 1.4 GiB"):
        plan(1)


def test_the_share_of_total_memory_is_honoured(plan):
    assert plan(60, gpu_memory_utilization=4 / 64) == plan(4)


def test_idle_blocks_get_a_modest_budget_unless_the_cache_is_sized_by_hand(plan):
    assert plan(60, max_model_len=4096).pools[0].max_idle_blocks == 4096 // 16
    (pool,) = plan(60, max_model_len=4096, kv_cache_memory_bytes="7G").pools
    assert pool.max_idle_blocks == pool.num_blocks == 4096
    with pytest.raises(ResourceError, match=r"`--kv-cache-memory-bytes` asks for a KV cache of 70.0 GiB"):
        plan(60, kv_cache_memory_bytes="70G")


def test_a_context_beyond_the_models_needs_the_variable(plan, monkeypatch):
    with pytest.raises(OptionError, match="is 50000, and the model was made for 40960"):
        plan(60, max_model_len="50k")
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert plan(60, max_model_len="50k").max_model_len == 50000


MIB = 2**20
DELTA_NET = LayerSpec(DeltaNetSpec(16, 48, 128, 128, 4), MlpSpec(1024))
ATTENTION = LayerSpec(AttentionSpec(24, 4, 256, None), MlpSpec(1024))


def hybrid_plan(free_gib, layers=(DELTA_NET, DELTA_NET, DELTA_NET, ATTENTION) * 16, **given):
    """With the caches of Qwen3.5-27B: 150 MiB of state, and 64 KiB per token."""
    options, spec = EngineOptions(model="m", **given), ModelSpec(1000, 64, layers, 262144, 1e-6, False)
    context, memory = options.max_model_len or 262144, Memory(1000 * GIB, int(free_gib * GIB))
    occupants = [Occupant(Seat(memory, 1), Share(), GIB)]
    plan = plan_memory(spec, options, context=context, kv_dtype="float16", occupants=occupants)
    assert plan.weight_bytes + plan.kv_bytes + plan.state_bytes < memory.free_bytes
    assert plan.states.num_slots == plan.max_num_seqs + plan.states.max_saved
    warn_of_shortfalls(plan, options, context, occupants)
    return plan


def test_saved_states_get_a_modest_budget_beside_the_running_sequences(caplog):
    plan = hybrid_plan(100)
    assert (plan.max_num_seqs, plan.states.max_saved, plan.states.slot_bytes // MIB) == (128, 8, 149)
    assert (len(plan.states.layers), [pool.layers for pool in plan.pools]) == (48, [tuple(range(3, 64, 4))])
    assert hybrid_plan(100, state_cache_memory_bytes="3G").states.max_saved == 20
    assert hybrid_plan(100, enable_prefix_caching=False).states.max_saved == 0
    assert not caplog.messages


def test_a_hybrid_keeps_a_whole_context_of_idle_blocks():
    plan = hybrid_plan(100)
    assert plan.pools[0].max_idle_blocks * plan.block_size == plan.max_model_len == 262144


def test_states_that_do_not_fit_lower_the_concurrency_with_one_line(caplog):
    plan = hybrid_plan(8, max_model_len=4096)
    (line,) = caplog.messages
    assert f"states of 149.6 MiB: at most {plan.max_num_seqs} of 128 sequences run at once, and 8 states are" in line
    assert plan.kv_bytes == pytest.approx(plan.state_bytes, rel=0.1)


def test_a_context_that_was_asked_for_comes_before_concurrency():
    with pytest.raises(ResourceError) as refusal:
        hybrid_plan(8, max_model_len=262144)
    suggested = int(re.search(r"--max-model-len (\d+)", refusal.value.hint)[1])
    assert hybrid_plan(8, max_model_len=suggested).max_num_seqs == 1


def test_a_state_budget_that_cannot_be_kept_is_refused():
    with pytest.raises(ResourceError, match=r"`--state-cache-memory-bytes` asks for a state cache of 9.9 GiB"):
        hybrid_plan(8, state_cache_memory_bytes="10G")
    with pytest.raises(OptionError, match=r"is 100.0 MiB, and one state takes 149.6 MiB"):
        hybrid_plan(8, state_cache_memory_bytes="100M")


@pytest.mark.parametrize("options", [{}, {"kv_cache_memory_bytes": "1G"}, {"num_gpu_blocks_override": 4}])
def test_a_model_without_attention_needs_no_kv_cache(options):
    plan = hybrid_plan(8, layers=(DELTA_NET,) * 8, **options)
    assert (plan.pools, plan.kv_bytes, plan.max_model_len, plan.max_num_seqs) == ((), 0, 262144, 128)
