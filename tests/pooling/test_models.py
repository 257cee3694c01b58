"""Each architecture against transformers, and the same bits under any load."""

import math

import pytest
import torch
import transformers
from torch.nn.functional import normalize
from torch.testing import assert_close

from firstlight.engine.jobs import new_canary
from firstlight.kernels.self_test import WrongResult, self_test
from firstlight.pooling_params import PoolingParams
from tests.support.checkpoints import copy_of, edit_tensors, random_tokens
from tests.support.engine import run
from tests.support.pooling import TEXTS, Pooled, oracle, write_pooling_model
from tests.support.published import make
from tests.support.shards import native

CLOSE = {"atol": 1e-4, "rtol": 1e-4}  # float32 sums in another order, through a few layers
POOLS = {
    "cls_token": lambda x: x[0],
    "mean_tokens": lambda x: x.mean(0),
    "max_tokens": lambda x: x.amax(0),
    "lasttoken": lambda x: x[-1],
}
full = pytest.mark.full


@pytest.mark.parametrize(
    ("architecture", "mode", "config"),
    [
        ("BertModel", "max_tokens", {"hidden_act": "gelu_new"}),
        pytest.param("XLMRobertaModel", "cls_token", {"type_vocab_size": 1}, marks=full),
        ("Qwen3Model", "lasttoken", {"head_dim": 16}),
        pytest.param("BertForMaskedLM", "lasttoken", {}, marks=full),
        pytest.param("RobertaForMaskedLM", "mean_tokens", {}, marks=full),
        pytest.param("LlamaForCausalLM", "lasttoken", {}, marks=full),
        pytest.param("Qwen2ForCausalLM", "lasttoken", {"tie_word_embeddings": True}, marks=full),
    ],
)
def test_embeddings_are_transformers_states_pooled_as_the_files_say(tmp_path, architecture, mode, config):
    folder = write_pooling_model(tmp_path, architecture, mode=mode, normalize=False, **config)
    want = [POOLS[mode](states) for states in oracle(folder, *TEXTS)]
    assert_close(Pooled(folder, native()).pool(TEXTS), want, **CLOSE)


def test_the_native_and_the_plain_rung_give_the_normalised_mean(embedder):
    want = [normalize(states.mean(0), dim=0) for states in oracle(embedder, *TEXTS)]
    for rung in (native(), None):
        assert_close(Pooled(embedder, rung).pool(TEXTS), want, **CLOSE)


@pytest.mark.parametrize(
    ("architecture", "config", "activation"),
    [
        ("RobertaForSequenceClassification", {"num_labels": 3}, lambda x: x.softmax(0)),
        pytest.param("LlamaForSequenceClassification", {"num_labels": 1}, torch.sigmoid, marks=full),
        pytest.param("BertForSequenceClassification", {"problem_type": "regression"}, lambda x: x, marks=full),
        pytest.param(
            "XLMRobertaForSequenceClassification",
            {"problem_type": "multi_label_classification"},
            torch.sigmoid,
            marks=full,
        ),
    ],
)
def test_classifiers_give_transformers_logits_and_their_activation(tmp_path, architecture, config, activation):
    folder = write_pooling_model(tmp_path, architecture, **config)
    model, logits = Pooled(folder, native()), oracle(folder, *TEXTS)
    assert_close(model.pool(TEXTS, PoolingParams(use_activation=False)), logits, **CLOSE)
    assert_close(model.pool(TEXTS), list(map(activation, logits)), **CLOSE)


def test_pairs_get_their_token_types_and_are_cut_as_the_tokenizer_would(reranker):
    model, pairs = Pooled(reranker, native()), [(a, b) for a in TEXTS[:3] for b in TEXTS[:3]]
    for limit in (20, 21):
        want = [logit.sigmoid() for logit in oracle(reranker, *pairs, max_length=limit)]
        assert_close(model.score(*zip(*pairs, strict=True), truncate_prompt_tokens=limit), want, **CLOSE)


def test_an_embedding_model_scores_by_cosine_and_embeds_its_query_once(embedder):
    model = Pooled(embedder, native())
    query, *documents = model.pool(TEXTS)
    model.engine.steps.clear()
    assert_close(model.score(TEXTS[:1], TEXTS[1:]), [(query @ each)[None] for each in documents], **CLOSE)
    assert sum(map(len, model.engine.steps)) == len(TEXTS)


@pytest.mark.parametrize("options", [{}, {"enforce_eager": True}, {"async_scheduling": True, "max_num_seqs": 3}])
def test_a_text_has_the_same_bits_alone_and_in_a_crowd(reranker, options):
    alone, crowd = Pooled(reranker, native()), Pooled(reranker, native(), max_num_batched_tokens=1, **options)
    texts = TEXTS + ["x y"] * 70 + TEXTS  # more than one head's worth of rows
    want = {text: alone.pool([text])[0] for text in set(texts)}
    assert_close(crowd.pool(texts), [want[text] for text in texts], atol=0, rtol=0)
    assert max(map(len, crowd.engine.steps)) > 2


def test_a_decoder_has_the_same_bits_in_chunks_and_from_its_cache(tiny_llama):
    whole = Pooled(tiny_llama, native(), convert="embed", enable_prefix_caching=False).pool(TEXTS)
    model = Pooled(tiny_llama, native(), task="embed", max_num_batched_tokens=50, async_scheduling=True)
    for _ in range(2):
        model.engine.steps.clear()
        assert_close(model.pool(TEXTS), whole, atol=0, rtol=0)
    assert len(model.engine.steps) <= 2  # the long text came from the cache


def test_a_text_that_gives_nan_fails_alone(embedder, tmp_path):
    folder = copy_of(embedder, tmp_path)
    edit_tensors(folder / "model.safetensors", lambda t: t["embeddings.word_embeddings.weight"][4].fill_(math.nan))
    good, bad, _ = Pooled(folder, native()).pool(["b c", "b a", "c"])
    assert torch.equal(good, Pooled(embedder, native()).pool(["b c"])[0])
    assert "NaN or infinite" in str(bad)


def test_old_names_of_norms_are_read(reranker, tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace(".weight", ".gamma").replace(".bias", ".beta")] = tensors.pop(name)

    edit_tensors((folder := copy_of(reranker, tmp_path)) / "model.safetensors", rename)
    assert Pooled(folder).pool(["a b"]) == Pooled(reranker).pool(["a b"])


def test_the_canary_runs_while_steps_overlap(embedder):
    model = Pooled(embedder, native(), async_scheduling=True)
    assert run(model.engine.core, new_canary(0, model.frontend.config).job)[0].error is None


def test_the_self_test_catches_attention_across_texts(embedder, monkeypatch):
    config, kernels = Pooled(embedder).frontend.config, native()
    self_test(kernels, config)
    attend = kernels.attend_within_texts
    monkeypatch.setattr(
        kernels, "attend_within_texts", lambda qkv, texts, heads: attend(qkv, type(texts)(texts.positions + 1), heads)
    )
    with pytest.raises(WrongResult, match="attention within texts"):
        self_test(kernels, config)


@full
@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_an_encoder_can_be_quantized(tmp_path, quantization):
    folder = write_pooling_model(tmp_path, "BertModel", mode="mean_tokens", hidden_size=96, intermediate_size=128)
    exact, rounded = (torch.stack(Pooled(folder, native(), quantization=q).pool(TEXTS)) for q in (None, quantization))
    assert not torch.equal(exact, rounded)
    assert (exact * rounded).sum(1).min() > 0.99


@full
def test_a_hybrid_embeds_by_its_last_token(tmp_path):

    folder, tokens = make("qwen3.5-text").write(tmp_path), [random_tokens(40)]
    settings = {"convert": "embed", "skip_tokenizer_init": True, "pooler_config": {"use_activation": False}}
    model = Pooled(folder, native(), max_num_batched_tokens=16, **settings)
    with torch.no_grad():
        reference = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
        want = reference(torch.tensor(tokens)).last_hidden_state[0, -1]
    assert_close(model.pool(tokens * 2), [want] * 2, **CLOSE)


@full
def test_an_encoder_on_a_gpu_waits_only_for_its_results(reranker):
    from firstlight.kernels.cuda.operators import OperatorKernels
    from tests.support.pretend_gpu import DEVICE, PretendGpu

    want = Pooled(reranker).score(TEXTS[:1], TEXTS[:2] * 2)
    with PretendGpu() as gpu:
        model = Pooled(reranker, OperatorKernels(DEVICE), max_num_seqs=3)
        gpu.waits.clear()
        got = model.score(TEXTS[:1], TEXTS[:2] * 2)
        assert gpu.waits == ["event"] * 2  # for each step's results
    assert_close(got, want, **CLOSE)
