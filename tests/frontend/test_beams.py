"""Beam search: over a made-up model against a plain search, and over real ones against transformers."""

import itertools
import math
import random
from collections import deque

import openai
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from firstlight import LLM
from firstlight.exceptions import ValidationError
from firstlight.frontend.beams import BeamSearch
from firstlight.plan import TokenScore, Update
from firstlight.sampling_params import BeamSearchParams, StructuredOutputsParams
from tests.support.checkpoints import random_tokens
from tests.support.engine import job
from tests.support.published import make

VOCABULARY, END, PROMPT = 9, 0, [1, 2, 3]


def likeliest(seed, output):
    rng = random.Random(f"{seed} {output}")
    weights = [rng.random() ** 4 + 1e-9 for _ in range(VOCABULARY)]
    return sorted(((math.log(weight / sum(weights)), token) for token, weight in enumerate(weights)), reverse=True)


class MadeUp:
    """An engine that answers each round's jobs last first."""

    def __init__(self, seed):
        self.seed, self.queue, self.new_id = seed, deque(), itertools.count(1).__next__

    def submit(self, requests):
        self.queue.extend(*requests)
        return [0]

    def abort(self, job_ids):
        self.queue = deque(item for item in self.queue if item[0].id not in job_ids)

    def answer(self):
        asked, listener = self.queue.pop()
        top = [TokenScore(token, logprob, 0) for logprob, token in likeliest(self.seed, asked.output)]
        listener(Update(asked.id, [top[0].token_id], [[top[0], *top[: asked.sampling.logprobs]]]))


def plain_search(seed, width, max_tokens, penalty):
    """It never stops early."""

    def merit(beam):
        return beam[0] / (len(PROMPT) + len(beam[1]) - (beam[1][-1] == END)) ** penalty

    beams, ended = [(0.0, [])], []
    for _ in range(max_tokens):
        grown = [
            (total + logprob, [*output, token])
            for total, output in beams
            for logprob, token in likeliest(seed, output)[: 2 * width]
        ]
        ended += [beam for beam in grown if beam[1][-1] == END]
        beams = sorted((beam for beam in grown if beam[1][-1] != END), key=merit, reverse=True)[:width]
    return [output for _, output in sorted(ended + beams, key=merit, reverse=True)[:width]]


def start(seed, width, max_tokens, penalty=1.0):
    engine, results = MadeUp(seed), []
    asked = job(PROMPT, max_tokens=max_tokens, stop_token_ids=frozenset({END}))
    search = BeamSearch(engine, asked, width, penalty, VOCABULARY)
    search.start(results.extend)
    return engine, search, results


@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 12), st.sampled_from([-1.0, 0.0, 0.5, 1.0, 2.0]))
def test_it_finds_what_a_plain_search_does(seed, width, max_tokens, penalty):
    engine, _, results = start(seed, width, max_tokens, penalty)
    while engine.queue:
        engine.answer()
    assert [update.token_ids for update in results] == plain_search(seed, width, max_tokens, penalty)
    assert all((update.finish_reason == "stop") == (update.token_ids[-1] == END) for update in results)


def test_a_cancelled_search_leaves_no_job_and_a_failed_one_ends_once():
    engine, search, results = start(0, 3, 9)
    engine.answer()
    search.cancel()
    assert (list(engine.queue), results) == ([], [])
    engine, _, results = start(0, 3, 9)
    engine.answer()
    for asked, listener in list(engine.queue):
        listener(Update(asked.id, finish_reason="error", error="no"))
    assert [update.error for update in results] == ["no"] * 3


def test_http_gives_the_beams_that_python_does(smol, client):
    (found,) = smol.beam_search([{"prompt": "Once upon"}], BeamSearchParams(2, 3))
    reply = client.completions.create(
        model="smol", prompt="Once upon", n=2, max_tokens=3, temperature=0, extra_body={"use_beam_search": True}
    )
    assert ["Once upon" + choice.text for choice in reply.choices] == [each.text for each in found.sequences]
    assert len({each.text for each in found.sequences}) == 2
    with pytest.raises(ValidationError, match="`beam_width`"):
        BeamSearchParams(257, 1)


def test_stop_tokens_cannot_make_each_beam_fetch_the_whole_vocabulary(client):
    fields = {"use_beam_search": True, "stop_token_ids": list(range(257))}
    with pytest.raises(openai.BadRequestError, match="the limit for beam search is 256"):
        client.completions.create(model="smol", prompt="a", max_tokens=1, extra_body=fields)


@pytest.mark.full
def test_beams_are_those_of_transformers_and_keep_to_a_grammar(tiny_llama):
    prompts, oracle = [random_tokens(5), random_tokens(37, 1)], AutoModelForCausalLM.from_pretrained(tiny_llama)
    oracle.generation_config.eos_token_id = None
    with LLM(tiny_llama, dtype="float32") as llm:
        found = llm.beam_search(prompts, BeamSearchParams(12, 20, ignore_eos=True))
        assert llm.beam_search(prompts, BeamSearchParams(12, 20, ignore_eos=True), concurrency_limit=1) == found
        choice = StructuredOutputsParams(choice=["x", "yz"])
        (chosen,) = llm.beam_search("a", BeamSearchParams(16, 8, structured_outputs=choice))
    for prompt, ours in zip(prompts, found, strict=True):
        theirs = oracle.generate(
            torch.tensor([prompt]),
            max_new_tokens=20,
            num_beams=12,
            num_return_sequences=12,
            length_penalty=0.0,
            suppress_tokens=list(range(300, 333)),
            output_scores=True,
            return_dict_in_generate=True,
        )
        assert [each.tokens for each in ours.sequences] == theirs.sequences.tolist()
        totals = [each.cum_logprob for each in ours.sequences]
        assert totals == pytest.approx(theirs.sequences_scores.tolist(), abs=1e-3)  # 20 float32 logprobs of 1e-5 each
    assert {each.text for each in chosen.sequences} == {"ax", "ayz"}
    assert 2 <= len(chosen.sequences) < 16


@pytest.mark.full
def test_the_beams_of_a_hybrid_each_go_on_from_their_own_state(tmp_path):
    published, prompt = make("qwen3.5-text", num_hidden_layers=4), random_tokens(21)
    with LLM(published.write(tmp_path), dtype="float32", skip_tokenizer_init=True) as llm:
        (found,) = llm.beam_search(prompt, BeamSearchParams(3, 14, ignore_eos=True))
    assert len(found.sequences) == 3
    for beam in found.sequences:
        logprobs = published.logits(beam.tokens).log_softmax(-1)[len(prompt) - 1 : -1]
        expected = logprobs.gather(1, torch.tensor(beam.tokens[len(prompt) :])[:, None]).sum().item()
        assert beam.cum_logprob == pytest.approx(expected, abs=1e-3)
