"""Custom logits processors, in the engine's core."""

import random

import pytest
from msgspec import msgpack

from firstlight import LLM, SamplingParams
from firstlight.exceptions import OptionError, ValidationError
from firstlight.logits_processors import BatchUpdate, MoveDirectionality, process_dict_updates
from tests.support import processors
from tests.support.engine import engine_config, job, new_core, run


def asking(prompt, job_id, extra_args=None, **sampling):
    return job(prompt, job_id, custom=msgpack.encode(SamplingParams(extra_args=extra_args)), **sampling)


@pytest.mark.parametrize("options", [{}, {"num_scheduler_steps": 1}, {"async_scheduling": True}], ids=str)
def test_each_request_keeps_its_own_state_while_others_come_and_go(tiny_llama, options):
    names = [processors.Counting, "tests.support.processors.Echoing"]
    core, rng = new_core(tiny_llama, logits_processors=names, max_num_seqs=5, **options), random.Random(0)
    jobs, expected = [], []
    for index in range(24):
        prompt, count = [rng.randrange(3, 300) for _ in range(8)], rng.randint(1, 8)
        if index % 3 == 0:
            extra_args, tokens = {"start": 10 + index}, list(range(10 + index, 10 + index + count))
        elif index % 3 == 1:
            extra_args, tokens = {"echo": True}, prompt[:count]
        else:
            extra_args, tokens = None, run(core, job(prompt, 100 + index, max_tokens=count))[0].token_ids
        jobs.append(asking(prompt, index, extra_args, max_tokens=count))
        expected.append(tokens)
    assert [result.token_ids for result in run(core, *jobs)] == expected


def test_a_processor_that_raises_or_refuses_fails_only_that_request(tiny_llama):
    core = new_core(tiny_llama, logits_processors=[processors.Counting, processors.Echoing])
    jobs = [asking([5, 6, 7, 8, 9][: 2 if i == 2 else 5], i, {"echo": True}, max_tokens=5) for i in range(5)]
    *results, refused = run(core, *jobs, asking([5], 9, {"start": "x"}))
    assert [result.token_ids for result in results] == [list(each.prompt) for each in jobs]
    assert [bool(result.error) for result in results] == [False, False, True, False, False]
    assert "Echoing failed on this request: IndexError" in results[2].error
    assert (refused.token_ids, refused.error) == ([], "`start` must be an integer")


def test_an_argmax_invariant_processor_acts_after_temperature(tiny_llama):
    core = new_core(tiny_llama, logits_processors=[processors.HalfOfTheBest])
    settings = {"temperature": 0.5, "max_tokens": 30, "seed": 3}
    custom, built_in, plain = run(
        core, asking([5], 0, **settings), job([5], 1, min_p=0.5, **settings), job([5], 2, **settings)
    )
    assert custom.token_ids == built_in.token_ids != plain.token_ids


def test_rows_can_be_swapped():
    entries, swap = {0: "a", 1: "b"}, MoveDirectionality.SWAP
    assert process_dict_updates(entries, BatchUpdate(3, [], [], [(0, 1, swap), (1, 2, swap)]), None)
    assert entries == {0: "b", 2: "a"}


@pytest.mark.parametrize(("name", "cause"), [("no_such_module:A", "ModuleNotFound"), ("json:JSONDecoder", "extend")])
def test_a_name_that_leads_to_no_processor_is_refused(tiny_llama, name, cause):
    with pytest.raises(OptionError, match=f"'{name}' cannot be loaded\nnote: .*{cause}"):
        new_core(tiny_llama, logits_processors=[name])


def test_what_cannot_work_is_refused_by_name(tiny_llama, smol):
    class Local(processors.Counting):
        pass

    with pytest.raises(OptionError, match="at the top level of a module"):
        LLM(tiny_llama, logits_processors=[Local])
    with pytest.raises(OptionError, match="`--speculative-config` cannot be combined with `--logits-processors`"):
        engine_config(tiny_llama, logits_processors=["a:B"], speculative_config={"method": "ngram"})
    with pytest.raises(ValidationError, match="none is loaded"):
        smol.generate("a", SamplingParams(extra_args={"start": 1}))
    assert engine_config(tiny_llama, logits_processors=["a:B"]).max_num_seqs == 64
