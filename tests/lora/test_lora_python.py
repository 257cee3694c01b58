"""An adapter through each of Python's ways in, on a running engine."""

import asyncio

import pytest
from safetensors.torch import load_file

from firstlight import LLM, SamplingParams
from firstlight.lora.request import LoRARequest
from firstlight.sampling_params import BeamSearchParams
from firstlight.v1.engine.async_llm import AsyncLLM
from tests.support.adapters import LORA, write_adapter

pytestmark = pytest.mark.full


def test_an_adapter_holds_in_beams_and_streams_with_drafts_and_after_a_sleep(tiny_llama, tmp_path):
    weights = {name: each for file in tiny_llama.glob("*.safetensors") for name, each in load_file(file).items()}
    tuned = LoRARequest("tuned", 1, str(write_adapter(tmp_path, weights).folder))
    prompt, greedy = [5, 6, 7] * 6, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    with LLM(tiny_llama, speculative_config={"method": "ngram"}, **LORA) as llm:
        plain, adapted = (
            each.outputs[0].token_ids for each in llm.generate([prompt] * 2, greedy, lora_request=[None, tuned])
        )
        beams = llm.beam_search([prompt] * 2, BeamSearchParams(1, 12, ignore_eos=True), [None, tuned])
        assert [each.sequences[0].tokens for each in beams] == [prompt + plain, prompt + adapted]
        assert plain != adapted

        async def main():
            engine = AsyncLLM(llm._session)
            await engine.sleep(1)
            await engine.wake_up()
            return [each async for each in engine.generate(prompt, greedy, "a", lora_request=tuned)][-1]

        assert asyncio.run(main()).outputs[0].token_ids == adapted
