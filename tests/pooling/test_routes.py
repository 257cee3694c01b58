"""The routes, through the real application and an engine in the test's own process."""

import base64
import json

import numpy as np
import openai
import pytest
from starlette.testclient import TestClient

from firstlight.config.server_options import ServerOptions
from tests.support.pooling import TEXTS, Pooled, application, write_pooling_model
from tests.support.shards import native


def client_of(folder, server=None, **options):
    model = Pooled(folder, native(), **options)
    client = TestClient(application(model.frontend, ServerOptions(**server or {})))
    client.model = model
    return client


@pytest.fixture(scope="module")
def embedding(embedder):
    return client_of(embedder, {"max_n_sequences": 8}, hf_overrides={"matryoshka_dimensions": [8, 16]})


@pytest.fixture(scope="module")
def reranking(reranker):
    return client_of(reranker)


def post(client, path, **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def embed(client, **body):
    return [each["embedding"] for each in post(client, "/v1/embeddings", **body)["data"]]


def test_openais_client_gets_every_form_of_input_in_order(embedding):
    sdk = openai.OpenAI(base_url="http://testserver/v1", api_key="none", http_client=embedding, max_retries=0)
    want, tokenizer = [each.tolist() for each in embedding.model.pool(TEXTS)], embedding.model.frontend.tokenizer
    token_ids = [tokenizer.encode(text, add_special_tokens=True) for text in TEXTS]
    for given, count in ((TEXTS, 5), (token_ids, 5), (TEXTS[0], 1), (token_ids[0], 1)):
        reply = sdk.embeddings.create(model="", input=given)  # it asks for base64
        assert [(each.index, each.embedding) for each in reply.data] == list(enumerate(want[:count]))
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, token_ids[:count]))
    assert embed(embedding, input=TEXTS) == want
    assert [each["data"] for each in post(embedding, "/pooling", input=TEXTS)["data"]] == want


def test_dimensions_come_before_the_norm_and_base64_has_the_asked_form(embedding):
    (raw,) = np.array(embed(embedding, input="a b", use_activation=False), np.float32)
    (short,) = embed(embedding, input="a b", dimensions=8)
    assert short == pytest.approx(raw[:8] / np.linalg.norm(raw[:8]), abs=1e-6)
    form = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    (packed,) = embed(embedding, input="a b", normalize=False, **form)
    assert base64.b64decode(packed) == raw.astype(">f2").tobytes()


def test_truncation_keeps_the_special_tokens_and_a_text_may_fill_the_context(embedding):
    assert embed(embedding, input="a b c d", truncate_prompt_tokens=4) == embed(embedding, input="a b")
    left = embed(embedding, input="a b c d", truncate_prompt_tokens=4, truncation_side="left")
    assert left == embed(embedding, input="c d")
    assert embed(embedding, input="a " * 10**5, truncate_prompt_tokens=-1) == embed(embedding, input="a " * 298)


def test_messages_go_through_the_chat_template(tiny_llama):
    client = client_of(tiny_llama, convert="embed")
    chat = embed(client, messages=[{"role": "user", "content": "a time"}])
    assert chat == embed(client, input="<s>[user] a time</s>", add_special_tokens=False)
    response = client.post("/v1/embeddings", json={"messages": [], "chat_template": "x"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "chat_template")


def test_score_and_rerank_agree_under_every_spelling(reranking):
    query, documents = "a b", TEXTS[:2] + TEXTS[3:]
    want = [each.item() for each in reranking.model.score([query], documents)]
    for path, body in (
        ("/score", {"queries": query, "documents": documents}),
        ("/v1/score", {"text_1": [query] * 4, "text_2": documents}),
        ("/score", {"data_1": [query], "items": documents}),
    ):
        assert [each["score"] for each in post(reranking, path, **body)["data"]] == want
    best = sorted(zip(want, documents, range(4), strict=True), reverse=True)[:3]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = post(reranking, path, query=query, documents=documents, top_n=3)["results"]
        assert [(each["relevance_score"], each["document"]["text"], each["index"]) for each in results] == best
    cut = post(reranking, "/score", queries="a b c", documents="a b", max_tokens_per_query=2, max_tokens_per_doc=1)
    assert (cut["data"][0]["score"], cut["usage"]["prompt_tokens"]) == (want[0], 6)


def test_classify_names_the_likeliest_label_and_several_labels_give_no_score(tmp_path):
    labels = ["no", "maybe", "yes"]
    folder = write_pooling_model(tmp_path, "BertForSequenceClassification", id2label=dict(enumerate(labels)))
    client = client_of(folder, pooler_config={"logit_mean": 1, "logit_sigma": 0.5})
    (logits,) = client_of(folder, pooler_config={"use_activation": False}).model.pool(["a b"])
    (result,) = post(client, "/classify", input="a b")["data"]
    assert result["probs"] == pytest.approx((2 * logits).softmax(0).tolist(), abs=1e-6)
    assert (result["label"], result["num_classes"]) == (labels[logits.argmax()], 3)
    assert "has 3 labels" in client.post("/score", json={"queries": "a", "documents": "b"}).text


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": []}, "missing or empty"),
        ("/v1/embeddings", {"input": [[]]}, "the input is empty"),
        ("/v1/embeddings", {"input": ["a", [70]]}, "token ids end at 69"),
        ("/v1/embeddings", {"input": [1, "a"]}, "token ids end at 69"),
        ("/v1/embeddings", {"input": ["a", 1]}, "must be a string, token ids"),
        ("/v1/embeddings", {"input": ["a", "a " * 299]}, "maximum context length is 300 tokens. The prompt has 301 "),
        ("/v1/embeddings", {"input": "a " * 10**6}, "2000000 characters, so at least"),
        ("/v1/embeddings", {"input": ["a"] * 9}, "9 inputs, and the limit is 8"),
        ("/v1/embeddings", {"input": "a", "dimensions": 9}, "allows only 8, 16, 72"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "`dimensions` must be"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "the special tokens take 2"),
        ("/v1/embeddings", {"input": "a", "padding": "max_length"}, "`padding` is not supported"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "priority": 1}, "in order of arrival"),
        ("/pooling", {"input": "a", "task": "token_embed"}, "'token_embed' is not supported"),
        ("/classify", {"input": "a"}, "cannot classify"),
        ("/score", {"queries": ["a", "b"], "documents": "c"}, "2 queries for 1 documents"),
        ("/score", {"queries": "a", "text_1": "b", "documents": "c"}, "exactly one of"),
        ("/rerank", {"query": "a", "documents": []}, "at least one document"),
        ("/rerank", {"query": "a", "documents": "b", "instruction": "c"}, "`instruction` is not supported"),
        ("/v1/completions", {"prompt": "a"}, "does not generate text"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "does not generate text"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(embedding, path, body, message):
    embedding.model.engine.steps.clear()
    response = embedding.post(path, json=body)
    assert (response.status_code, embedding.model.engine.steps) == (400, [])
    assert message in response.json()["error"]["message"]


def test_the_document_lists_the_routes_that_work_and_metrics_count_the_texts(embedding, reranking):
    for client, absent in ((embedding, "/classify"), (reranking, "/v1/embeddings")):
        paths = client.get("/openapi.json").json()["paths"]
        assert "/v2/rerank" in paths
        assert not paths.keys() & {absent, "/v1/completions"}
        for path in [path for path in paths if "post" in paths[path] and path != "/detokenize"]:
            post(client, path, **paths[path]["post"]["requestBody"]["content"]["application/json"]["example"])

    def counted():
        line = next(each for each in embedding.get("/metrics").text.splitlines() if "vllm:prompt_tokens_total{" in each)
        return json.loads(line.split()[-1])

    before = counted()
    embed(embedding, input=["a b", "c"])
    assert counted() - before == 7


def test_a_small_request_cannot_grow_without_bound(embedding, reranking, monkeypatch):
    monkeypatch.setattr("firstlight.server.pooling._MAX_VALUES", 150)
    assert "the limit is 2" in embedding.post("/v1/embeddings", json={"input": ["a"] * 3}).text
    assert "over 150 tokens" in reranking.post("/rerank", json={"query": "a " * 50, "documents": ["b"] * 3}).text


def test_a_model_that_generates_says_why_it_does_not_embed(server):
    response = server.request("/v1/embeddings", {"input": "a"})
    assert response.status == 400
    assert "--convert embed" in response.body
