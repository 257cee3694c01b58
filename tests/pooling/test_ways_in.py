"""`LLM`, `AsyncLLM` and `run-batch`, on a running engine that embeds."""

import asyncio
import subprocess

import pytest

from firstlight import LLM, PoolingParams
from firstlight.v1.engine.async_llm import AsyncLLM
from tests.support.batches import batch_line, results_in
from tests.support.server import COMMAND

pytestmark = pytest.mark.full


def test_a_text_has_one_embedding_from_python_after_a_sleep_and_in_a_batch_file(embedder, tmp_path):
    with LLM(embedder) as llm:
        expected = llm.embed("a b")[0].outputs.embedding

        async def main():
            engine = AsyncLLM(llm._session)
            await engine.sleep(1)
            waiting = asyncio.ensure_future(anext(engine.encode("a b", PoolingParams(), "a")))
            await engine.wake_up()
            return await waiting

        assert asyncio.run(main()).outputs.data.tolist() == expected
    lines = [batch_line("e", "/v1/embeddings", input="a b"), batch_line("r", "/rerank", query="a", documents=["a"])]
    command = [COMMAND, "run-batch", "-i", "/dev/stdin", "-o", tmp_path / "out.jsonl", "--model", embedder]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    bodies = {each["custom_id"]: each["response"]["body"] for each in results_in(tmp_path / "out.jsonl")}
    assert bodies["e"]["data"][0]["embedding"] == expected
    assert bodies["r"]["results"][0]["relevance_score"] == pytest.approx(1)
