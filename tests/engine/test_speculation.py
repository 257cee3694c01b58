"""Bursts and drafts change when tokens come, and never which."""

import math
import random
from itertools import chain, repeat

import pytest
from msgspec import structs

from firstlight.config.engine_config import MOST_DRAFTING
from firstlight.engine.core import Core
from firstlight.kernels.reference import TorchKernels
from firstlight.worker import burst
from firstlight.worker.speculation.ledger import Choice, Ledger, Odds
from firstlight.worker.speculation.speculator import Speculator
from tests.support.checkpoints import copy_of, edit_tensors, random_tokens, write_checkpoint
from tests.support.copying_encoder import embeddings_of, job_with_media, with_encoder
from tests.support.engine import engine_config, grammar_config, job, new_core, run, varied_jobs
from tests.support.launched import LaunchedKernels
from tests.support.pretend_gpu import PretendGpu
from tests.support.published import make
from tests.support.shards import native, serve, split_config
from tests.worker.test_device import assert_same

NGRAM = {"method": "ngram", "num_speculative_tokens": 5}
SINGLE = {"num_scheduler_steps": 1}
SMALL = {"max_model_len": 128, "max_num_batched_tokens": 64}
CROWDED = {"num_gpu_blocks_override": 10, "max_model_len": 128, "max_num_batched_tokens": 37}
# They have two tokens to choose from, so lookups often hit and often miss.
REPETITIVE = [
    job(random_tokens(9 + i, i), i, seed=i, max_tokens=40, temperature=2.0, logprobs=1, allowed_token_ids=[5, 6])
    for i in range(2)
]
full = pytest.mark.full


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    """Bursts go on to their last token, and every draft that fits is made."""

    def choose(_, offers, most_rows, depth_s=0.0):
        return Choice([min(offer.most, most_rows // len(offers) - 1) for offer in offers], math.inf)

    monkeypatch.setattr(burst, "BURST_S", math.inf)
    monkeypatch.setattr(Ledger, "choose", choose)
    monkeypatch.setattr(Ledger, "_earn", lambda ledger, _: setattr(ledger, "credit_s", math.inf))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make("qwen3.5-text").write(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module", params=["llama", "hybrid", *(pytest.param(n, marks=full) for n in ("window", "ling"))])
def model(request, tmp_path_factory, tiny_llama, hybrid):
    if request.param == "window":
        return write_checkpoint(tmp_path_factory.mktemp("model"), "Mistral", tokenizer=True, sliding_window=60)
    if request.param == "ling":
        return make("ling-no-mtp").write(tmp_path_factory.mktemp("model"))
    return tiny_llama if request.param == "llama" else hybrid


def knowing(answers):
    class Knowing(Speculator):
        """It has seen the answers, and gets one token in six wrong."""

        rng = random.Random(0)

        def _new_odds(self):
            return Odds(0.5, weight=1, memory=2)

        def _draft(self, tracks, limits, *, is_allowed):
            counts = self._ledger.choose(self._offers(tracks, limits), self._most_rows).counts
            for track, count in zip(tracks, counts, strict=True):
                rest = answers[track.job.id].token_ids[len(track.token_ids) - len(track.job.prompt) :] + [2] * count
                track.guess = [token + (self.rng.random() < 1 / 6) for token in rest[: count * is_allowed]]
            return [track.guess for track in tracks]

    return lambda config, kernels: Knowing(config, Ledger(1))


def assert_some_held_and_some_missed(core):
    counts = core.stats().drafts
    assert 0 < counts.num_accepted[2] < counts.num_accepted[0] < counts.num_drafts


@pytest.mark.parametrize("limits", [pytest.param(SMALL, marks=full), CROWDED], ids=["roomy", "crowded"])
def test_grammars_penalties_stops_scores_and_errors_are_exact(model, limits, monkeypatch):
    jobs = varied_jobs(40)
    single = Core(grammar_config(model, enable_prefix_caching=False, **SMALL | SINGLE), native())
    expected = run(single, *jobs)
    monkeypatch.setattr(burst, "_new_speculator", knowing(expected))
    core = Core(grammar_config(model, speculative_config=NGRAM, **limits), native())
    assert run(core, *jobs) == expected
    assert_some_held_and_some_missed(core)
    assert (core.stats().num_preemptions > 0, core.stats().kv_usage) == (limits is CROWDED, 0)
    turns = [
        job([*each.prompt, *got.token_ids, 7], each.id, logprobs=2) for each, got in zip(jobs, expected, strict=True)
    ]
    assert run(core, *turns) == run(single, *turns)  # from what the drafts left cached


@pytest.mark.parametrize(
    ("options", "rung"), [({}, native), ({"enforce_eager": True}, native), pytest.param({}, TorchKernels, marks=full)]
)
def test_a_burst_of_plain_draws_is_exact_and_ends_at_a_stop(tiny_llama, options, rung):
    settings = [{"temperature": 0.0}, {"temperature": 1.0, "top_p": 0.9, "seed": 5}]
    jobs = [job(random_tokens(14 + i, i), i, max_tokens=30, **each) for i, each in enumerate(settings)]
    single = new_core(tiny_llama, rung(), num_token_ids=200, **SMALL | SINGLE)
    stop = frozenset(run(single, jobs[1])[0].token_ids[20:21])
    jobs[1] = structs.replace(jobs[1], sampling=structs.replace(jobs[1].sampling, stop_token_ids=stop))
    core, steps = new_core(tiny_llama, rung(), num_token_ids=200, **SMALL | options), []
    step, core.step = core.step, lambda: steps.append(step()) or steps[-1]
    assert run(core, *jobs) == run(single, *jobs)
    assert [len(updates[0].token_ids) for updates in steps] == [1, 16, 4, 9]


def test_a_resumed_job_whose_first_step_is_a_burst_gets_its_copies_first(model):
    core, whole = new_core(model, native(), **SMALL), job(random_tokens(20), max_tokens=30)
    output = run(new_core(model, native(), **SMALL | SINGLE), whole)[0].token_ids
    run(core, job([*whole.prompt, *output[:12]], 1))
    core.add(structs.replace(whole, output=output[:12]))
    assert core.step()[0].token_ids == output[12:28]


def test_a_burst_gives_way_to_a_message_and_to_the_clock(tiny_llama, monkeypatch):
    core, answers = new_core(tiny_llama, native(), **SMALL), chain([True, True], repeat(False))
    core.add(job([5, 6], max_tokens=100))
    core.step()
    assert len(core.step(may_go_on=answers.__next__)[0].token_ids) == 3
    monkeypatch.setattr(burst, "BURST_S", 0)
    assert len(core.step()[0].token_ids) == 1


def test_nan_in_a_burst_keeps_the_tokens_before_it_and_spares_the_others(tiny_llama, tmp_path):
    jobs = [job([5 + i] * 9, i, max_tokens=12) for i in range(2)]
    first, second = run(new_core(tiny_llama, native(), **SMALL), *jobs)
    folder, poison = copy_of(tiny_llama, tmp_path), first.token_ids[4]
    edit_tensors(folder / "model.safetensors", lambda all: all["model.embed_tokens.weight"][poison].fill_(math.nan))
    bad, beside = run(new_core(folder, native(), **SMALL), *jobs)
    assert (bad.token_ids, "NaN" in bad.error, beside) == (first.token_ids[:5], True, second)


def test_lookups_are_exact(model):
    core = new_core(model, native(), speculative_config=NGRAM, **SMALL)
    assert run(core, *REPETITIVE) == run(new_core(model, native(), **SMALL | SINGLE), *REPETITIVE)
    assert_some_held_and_some_missed(core)


def test_a_model_that_drafts_for_itself_never_misses_whatever_it_had_to_forget(model):
    """Sampled tokens part from its greedy drafts, and more sequences than it has lanes or blocks for take turns."""
    drafting = {"model": str(model), "num_speculative_tokens": 3, "max_model_len": 112}
    core, single = (new_core(model, native(), **SMALL | more) for more in ({"speculative_config": drafting}, SINGLE))
    greedy = [job(random_tokens(5 + 7 * i, i), i, max_tokens=24) for i in range(MOST_DRAFTING + 2)]
    sampled = [job(each.prompt, each.id, max_tokens=24, temperature=0.5) for each in greedy[:2]]
    assert run(core, *sampled) == run(single, *sampled)
    counts = core.stats().drafts
    missed, held = counts.num_tokens - sum(counts.num_accepted), sum(counts.num_accepted)
    answers = run(core, *greedy)
    assert answers == run(single, *greedy)
    turn = job([*greedy[-1].prompt, *answers[-1].token_ids, 9], max_tokens=60)  # it outgrows the draft's context
    assert run(core, turn) == run(single, turn)
    assert missed > 0
    assert counts.num_tokens - missed == sum(counts.num_accepted) > held + 50


@full
def test_a_draft_model_misses_no_more_after_a_miss(hybrid, tiny_llama):
    """The top two tokens are drawn alike, so half of all first guesses hold only if its caches follow the output."""
    for model in (hybrid, tiny_llama):
        core = new_core(model, native(), speculative_config={"model": str(model)}, **SMALL)
        run(core, job([5, 6, 7], max_tokens=120, temperature=100.0, top_k=2))
        counts = core.stats().drafts
        assert counts.num_accepted[0] > 0.35 * counts.num_drafts > 5


@full
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_shards_and_stages_follow_drafts_and_put_their_states_back(hybrid, method):
    drafting, split = NGRAM if method == "ngram" else {"model": str(hybrid)}, {"shards": 2, "stages": 2}
    expected = serve(split_config(hybrid, **split | SINGLE), *REPETITIVE)
    assert serve(split_config(hybrid, **split, speculative_config=drafting), *REPETITIVE) == expected


@full
def test_a_gpu_checks_lookups(hybrid):
    config = engine_config(hybrid, speculative_config=NGRAM, num_gpu_blocks_override=40, max_num_seqs=2, **SMALL)
    expected = run(new_core(hybrid, native(), **SMALL | SINGLE), *REPETITIVE)
    with PretendGpu() as gpu:
        core = Core(config, LaunchedKernels(gpu))
        assert_same(run(core, *REPETITIVE), expected)
    assert_some_held_and_some_missed(core)


def test_drafts_go_on_behind_media(tiny_llama):
    prompt, settings = random_tokens(30), {"max_tokens": 40, "temperature": 2.0, "allowed_token_ids": [5, 6]}
    config = engine_config(tiny_llama, speculative_config=NGRAM, **SMALL)
    core = Core(with_encoder(config, is_attended_to=False, cache_bytes=2**20), native())
    found = run(core, job_with_media(embeddings_of(tiny_llama), prompt, [(10, 30)], 0, **settings))
    assert found == run(new_core(tiny_llama, native(), **SMALL | SINGLE), job(prompt, **settings))
    assert_some_held_and_some_missed(core)
