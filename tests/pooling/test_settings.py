"""What the checkpoint's files and the options decide, and what they refuse."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.config.options import EngineOptions
from firstlight.config.resolve import Model
from firstlight.exceptions import FirstlightError
from firstlight.frontend.framing import cut_to_fit
from firstlight.plan import Update
from firstlight.scheduler.cache_manager import CacheManager
from firstlight.scheduler.encoding_cache import EncodingCache
from firstlight.scheduler.pacing import CPU_PACE, Pacer
from firstlight.scheduler.whole_prompts import WholePromptScheduler
from tests.support.checkpoints import copy_of
from tests.support.engine import engine_config, job


def pooling_of(folder, **options):
    return Model(EngineOptions(model=str(folder), **options)).pooling


def test_what_a_model_does_follows_its_checkpoint_and_then_the_options(embedder, reranker, tiny_llama):
    def summary(folder, **options):
        pooling = pooling_of(folder, **options)
        return pooling and (pooling.task, pooling.spec.mode, pooling.use_activation and pooling.activation)

    assert summary(tiny_llama) is summary(tiny_llama, runner="generate", convert="none") is None
    for options in ({"runner": "pooling"}, {"convert": "embed"}, {"task": "embedding"}):
        assert summary(tiny_llama, **options) == ("embed", "last", "normalize")
    assert summary(embedder) == ("embed", "mean", "normalize")
    assert summary(embedder, pooler_config={"pooling_type": "CLS", "normalize": False}) == ("embed", "first", False)
    assert summary(reranker) == summary(reranker, task="score") == ("classify", "first", "sigmoid")
    assert summary(reranker, convert="embed") == ("embed", "first", "normalize")
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    assert summary(reranker, hf_overrides=identity) == ("classify", "first", "identity")


def test_an_encoder_says_that_it_has_no_cache_to_set(embedder, caplog):
    caplog.set_level("INFO", "firstlight")
    engine_config(embedder, kv_cache_dtype="int8", num_gpu_blocks_override=4)
    assert "which has no KV cache: --kv-cache-dtype, --num-gpu-blocks-override" in caplog.text


def test_files_with_a_bom_and_crlf_set_the_mode_and_the_context(embedder, tmp_path):
    folder = copy_of(embedder, tmp_path)
    files = {
        "modules.json": json.loads((folder / "modules.json").read_text())[:2],
        "1_Pooling/config.json": {"pooling_mode": "max"},
        "sentence_bert_config.json": {"max_seq_length": 40},
    }
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value, indent=1) + "\n\n", encoding="utf-8-sig", newline="\r\n")
    config = engine_config(folder, max_num_batched_tokens=8)
    assert (config.spec.pooling.mode, pooling_of(folder).use_activation) == ("max", False)
    assert (config.memory.max_model_len, config.max_num_batched_tokens, config.memory.kv_bytes) == (40, 40, 0)
    assert engine_config(folder, max_model_len=300).memory.max_model_len == 300


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("embedder", {"runner": "generate"}, "cannot generate text"),
        ("embedder", {"convert": "classify"}, "no head to classify with"),
        ("embedder", {"tensor_parallel_size": 3}, "runs on one rank only"),
        ("embedder", {"max_model_len": 301}, "a table of 300 positions"),
        ("embedder", {"model_impl": "transformers"}, "`--model-impl transformers` is not supported"),
        ("embedder", {"enable_lora": True}, "`--enable-lora` is not supported"),
        ("embedder", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "`--speculative-con"),
        ("embedder", {"hf_overrides": {"architectures": ["MPNetModel"]}}, "'MPNetModel' is not supported for emb"),
        ("embedder", {"hf_overrides": {"position_embedding_type": "relative_key"}}, "`position_embedding_type`"),
        ("embedder", {"pooler_config": {"enable_chunked_processing": True}}, "cannot set 'enable_chunked_pro"),
        ("embedder", {"pooler_config": {"pooling_type": "ALL"}}, "must be one of CLS, MEAN, MAX, LAST"),
        ("embedder", {"pooler_config": {"dimensions": 8}}, "allows only 72"),
        ("reranker", {"pooler_config": {"dimensions": 8}}, "is not for a model that is to classify"),
        ("tiny_llama", {"runner": "generate", "convert": "embed"}, "contradict each other"),
        ("tiny_llama", {"pooler_config": {"pooling_type": "LAST"}}, "the model generates"),
        ("tiny_llama", {"task": "embed", "pooler_config": {"pooling_type": "MEAN"}}, "pooling by 'mean' is not"),
        ("tiny_llama", {"task": "embed", "hf_overrides": {"is_causal": False}}, "`is_causal`"),
        ("tiny_llama", {"task": "score", "hf_overrides": {"classifier_from_token": ["no"]}}, "`classifier_from_tok"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(request, model, options, message):
    with pytest.raises(FirstlightError, match=message):
        engine_config(request.getfixturevalue(model), **options)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "a 'Dense' module"),
        ("modules.json", [{"type": "Pooling", "path": "../other"}], "outside the model's folder"),
        ("modules.json", {"type": 1}, "is no list of modules"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "pooling by 'cls and mean'"),
    ],
)
def test_a_recipe_that_would_not_be_followed_is_refused(embedder, tmp_path, name, value, message):
    ((folder := copy_of(embedder, tmp_path)) / name).write_text(json.dumps(value))
    with pytest.raises(FirstlightError, match=message):
        pooling_of(folder)


@settings(max_examples=50)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=2), st.integers(1, 15), st.booleans())
def test_cutting_fills_the_room_and_spares_the_shorter_text(lengths, room, keep_start):
    texts = [list(range(length)) for length in lengths]
    cut = cut_to_fit(texts, room, keep_start=keep_start)
    assert sum(map(len, cut)) == min(room, sum(lengths))
    for text, kept in zip(texts, cut, strict=True):
        assert kept == (text[: len(kept)] if keep_start else text[len(text) - len(kept) :])
        assert len(kept) >= min(len(text), room // 2)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 300), st.integers(0, 3)), min_size=1, max_size=25), st.integers(1, 8))
def test_each_text_gets_one_whole_step_whatever_arrives_meanwhile(embedder, arrivals, max_num_seqs):
    cache = CacheManager(engine_config(embedder).memory, 300, prefix_caching=False)
    limits = {"max_num_seqs": max_num_seqs, "max_step_tokens": 300, "max_ahead": 4}
    scheduler, served = WholePromptScheduler(cache, EncodingCache(0, 0), Pacer(1000, CPU_PACE), **limits), {}

    def step():
        plan = scheduler.schedule()
        assert 0 < len(plan.advances) <= max_num_seqs
        assert sum(len(each.token_ids) for each in plan.advances) <= 300
        assert not plan.is_burst
        assert not served.keys() & set(plan.job_ids)
        served.update({each.job_id: (each.start, len(each.token_ids)) for each in plan.advances})
        scheduler.commit(plan, [Update(each, pooled=b"1234", finish_reason="stop") for each in plan.job_ids])

    for job_id, (length, action) in enumerate(arrivals):
        scheduler.add(job([1] * length, job_id, priority=action % 2))
        if action == 0:
            step()
    while scheduler.has_work:
        step()
    assert served == {job_id: (0, length) for job_id, (length, _) in enumerate(arrivals)}
