"""`AsyncLLM`, `LLMEngine` and `EngineArgs`. Most share the engine of the `smol` fixture."""

import asyncio
import dataclasses

import pytest

from firstlight import AsyncEngineArgs, AsyncLLMEngine, EngineArgs, SamplingParams
from firstlight.config.catalogue import for_llm
from firstlight.exceptions import EngineError, OptionError, ValidationError
from firstlight.sampling_params import RequestOutputKind
from firstlight.utils.argparse_utils import FlexibleArgumentParser
from firstlight.v1.engine.async_llm import AsyncLLM
from tests.support.ranks import client_of, rank_processes
from tests.support.server import is_gone

ENDLESS = SamplingParams(max_tokens=2000, ignore_eos=True)


@pytest.fixture
def engine(smol):
    yield (engine := AsyncLLM(smol._session))
    assert (engine.get_num_unfinished_requests(), client_of(smol).num_held) == (0, 0)


async def collect(outputs):
    return [output async for output in outputs]


def test_each_kind_of_output_adds_up_to_what_generate_gives(smol, engine):
    params = SamplingParams(n=2, seed=4, max_tokens=4, logprobs=1, prompt_logprobs=0)

    async def main():
        kinds = (dataclasses.replace(params, output_kind=kind) for kind in RequestOutputKind)
        return await asyncio.gather(*(collect(engine.generate("One, two,", each, "same id")) for each in kinds))

    cumulative, deltas, (final,) = asyncio.run(main())
    (whole,) = smol.generate("One, two,", params, use_tqdm=False)
    assert final == cumulative[-1] == dataclasses.replace(whole, request_id="same id")
    for outputs in (cumulative, deltas):
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert len(cumulative[0].outputs[0].token_ids) < 4 or len(cumulative) == 1  # an earlier output does not grow
    assert [each.prompt_logprobs for each in deltas if each.prompt_logprobs] == [whole.prompt_logprobs]
    for choice in whole.outputs:
        parts = [part for output in deltas for part in output.outputs if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [position for part in parts for position in part.logprobs] == choice.logprobs
        assert parts[-1].cumulative_logprob == choice.cumulative_logprob


def test_a_request_ends_when_it_is_aborted_closed_or_cancelled(engine):
    async def main():
        early = asyncio.create_task(collect(engine.generate("a", ENDLESS, "early")))
        await asyncio.sleep(0)  # its prompt is being read
        await engine.abort(["early", "unknown"])
        aborted, closed, cancelled = (engine.generate("a", ENDLESS, name) for name in "abc")
        await asyncio.gather(*map(anext, (aborted, closed, cancelled)))
        await engine.abort("a")
        await closed.aclose()
        task = asyncio.create_task(collect(cancelled))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return (await early)[-1], (await collect(aborted))[-1]

    assert [(last.finished, last.outputs[0].finish_reason) for last in asyncio.run(main())] == [(True, "abort")] * 2


def test_a_bad_request_raises_whether_the_front_or_the_engine_finds_it(engine):
    impossible = SamplingParams(allowed_token_ids=[2], min_tokens=1)
    for prompt, params, message in (([5] * 3000, ENDLESS, "maximum context"), ("a", impossible, "no token is left")):
        with pytest.raises(ValidationError, match=message):
            asyncio.run(collect(engine.generate(prompt, params, "a")))


def test_stepping_collects_every_request_and_a_failure_stays_in_its_own(smol):
    engine, last = smol.llm_engine, {}
    engine.add_request("good", "One, two,", SamplingParams(temperature=0, max_tokens=3))
    engine.add_request("bad", "a", SamplingParams(allowed_token_ids=[2], min_tokens=1))
    engine.add_request("dropped", "a", ENDLESS)
    engine.abort_request(["dropped"])
    with pytest.raises(ValidationError):
        engine.add_request("refused", [], ENDLESS)
    while engine.has_unfinished_requests():
        last |= {output.request_id: output for output in engine.step()}
    assert {name: each.outputs[0].finish_reason for name, each in last.items()} == {"good": "length", "bad": "error"}
    assert (last["good"].outputs[0].text, engine.step()) == (" three, four", [])
    assert "no token is left" in last["bad"].error.message
    assert engine.model_config.max_model_len == 2048


def test_engine_args_come_from_keywords_or_a_command_line():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--my_own", type=int)
    parser.set_defaults(model="m")
    flags = "--max_model_len=2K -tp 2 --no-enable-prefix-caching --my_own 3 --hf-token secret"
    given = EngineArgs.from_cli_args(parser.parse_args(flags.split()))
    assert given == EngineArgs(
        "m", max_model_len=2048, tensor_parallel_size=2, enable_prefix_caching=False, hf_token="secret"
    )
    assert "secret" not in repr(given)
    options = for_llm(dataclasses.asdict(given))
    assert (options.max_model_len, options.enable_prefix_caching, options.dtype) == (2048, False, "auto")
    with pytest.raises(OptionError, match="did you mean `max_model_len`"):
        AsyncEngineArgs(max_model_length=5)


@pytest.mark.full
def test_a_stream_outlives_its_engine_and_ends_with_a_shutdown(tiny_llama):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=tiny_llama, enable_log_requests=False))
    params = SamplingParams(seed=1, max_tokens=1000, ignore_eos=True, output_kind=RequestOutputKind.DELTA)

    async def main():
        tokens = []
        async for output in engine.generate("a", params, "a"):
            if not tokens:
                rank_processes(engine)[0].kill()
            tokens += output.outputs[0].token_ids
        again = await collect(engine.generate("a", params, "a"))
        assert tokens == [token for output in again for token in output.outputs[0].token_ids]
        await engine.sleep(0)
        waiting = asyncio.create_task(collect(engine.generate("a", params, "b")))
        (process,) = rank_processes(engine)
        await asyncio.to_thread(engine.shutdown)
        with pytest.raises(EngineError, match="closed"):
            await waiting
        assert engine.errored
        assert is_gone(process)

    asyncio.run(main())
