"""The real MiniLM models beside sentence-transformers, and engines in processes of their own."""

import asyncio

import numpy as np
import psutil
import pytest
import torch

from firstlight import LLM, AsyncEngineArgs, AsyncLLMEngine, PoolingParams
from firstlight.exceptions import ValidationError
from tests.support.pooling import TEXTS, Pooled, write_pooling_model
from tests.support.server import serve

pytestmark = pytest.mark.full

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "Die Hauptstadt zählt über drei Millionen Einwohner. 柏林的人口 🙂",
    "",
    "def count(people):\n\treturn len(people)",
    "New York City has more than eight million residents, more than any other city in the United States. " * 30,
    "The cat sat on the mat.",
]
CUT = {"use_tqdm": False, "tokenization_kwargs": {"truncate_prompt_tokens": -1}}


def test_minilm_embeds_as_the_library_does_and_again_after_its_engine_dies():
    from sentence_transformers import SentenceTransformer

    want, before = SentenceTransformer(EMBEDDER, device="cpu").encode(DOCUMENTS), set(psutil.Process().children())
    with LLM(EMBEDDER) as llm:
        outputs = llm.embed(DOCUMENTS, **CUT)
        got = np.array([each.outputs.embedding for each in outputs])
        assert (got * want).sum(1).min() > 0.9995
        assert np.linalg.norm(got, axis=1) == pytest.approx(1, abs=1e-6)
        assert max(len(each.prompt_token_ids) for each in outputs) == 256
        with pytest.raises(ValidationError, match="in prompt 5 of 7"):
            llm.embed(DOCUMENTS, use_tqdm=False)
        (engine,) = set(psutil.Process().children()) - before
        engine.kill()
        assert [each.outputs.data.tolist() for each in llm.encode(DOCUMENTS, **CUT)] == got.tolist()


def test_minilm_reranks_as_the_library_does(tmp_path):
    from sentence_transformers import CrossEncoder

    want = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in DOCUMENTS])
    with serve(tmp_path, RERANKER) as server:
        results = server.json("/v1/rerank", {"query": QUERY, "documents": DOCUMENTS, "truncate_prompt_tokens": -1})
    assert [each["index"] for each in results["results"]] == np.argsort(-want).tolist()
    # The scores are logits of about 10, and weights held as float16 are off by 2^-11 each.
    assert [each["relevance_score"] for each in results["results"]] == pytest.approx(sorted(want)[::-1], abs=0.02)


def test_a_decoder_classifies_alike_in_stages_and_from_asyncio(tmp_path):
    folder = write_pooling_model(tmp_path, "LlamaForSequenceClassification", num_labels=3)
    want = Pooled(folder).pool(TEXTS)

    async def encode(index):
        return [each.outputs.data async for each in engine.encode(TEXTS[index], PoolingParams(), str(index))]

    async def encode_all():
        return await asyncio.gather(*map(encode, range(len(TEXTS))))

    arguments = AsyncEngineArgs(model=str(folder), dtype="float32", pipeline_parallel_size=2)
    with AsyncLLMEngine.from_engine_args(arguments) as engine:
        torch.testing.assert_close(asyncio.run(encode_all()), [[each] for each in want], atol=1e-4, rtol=0)
