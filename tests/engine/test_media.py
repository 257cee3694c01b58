"""Media through the engine, by an encoder that copies: each must give the bits of the tokens that it stands for."""

import signal
from queue import SimpleQueue

import numpy as np
import pytest
from msgspec import msgpack, structs

from firstlight.engine.client import EngineClient
from firstlight.engine.core import Core
from firstlight.engine.launcher import LocalLauncher
from firstlight.engine.messages import Submit
from firstlight.scheduler.pacing import Pacer
from tests.support import copying_encoder
from tests.support.checkpoints import random_tokens
from tests.support.copying_encoder import SLOT, embeddings_of, job_with_media, medium_of, with_encoder
from tests.support.engine import engine_config, job, run
from tests.support.launched import LaunchedKernels
from tests.support.pretend_gpu import PretendGpu
from tests.support.published import make
from tests.support.shards import native, serve, split_config
from tests.support.vision import PLACEHOLDERS, noise, prompt_with_media, write_seeing
from tests.worker.test_device import assert_same

SETTINGS = {"max_tokens": 4, "logprobs": 3}
PROMPT, OTHER = random_tokens(60), random_tokens(60, seed=1)
SPANS = [(0, 3), (10, 31), (31, 32), (40, 60)]


@pytest.fixture(scope="module", params=["llama", "hybrid"])
def model(request, tiny_llama, tmp_path_factory):
    return tiny_llama if request.param == "llama" else make("qwen3.5-text").write(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture
def pieces():
    copying_encoder.pieces.clear()
    return copying_encoder.pieces


def new_core(model, *, is_attended_to=False, cache_bytes=2**20, **options):
    config = engine_config(model, **{"max_model_len": 128} | options)
    return Core(with_encoder(config, is_attended_to=is_attended_to, cache_bytes=cache_bytes), native())


def as_text(model, *prompts, **settings):
    core = Core(engine_config(model, max_model_len=128), native())
    return run(core, *(job(prompt, i, **SETTINGS | settings) for i, prompt in enumerate(prompts)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 7, "async_scheduling": True},
        {"cache_bytes": 1, "enforce_eager": True},
    ],
    ids=str,
)
def test_media_batch_with_text_and_with_each_other_in_any_chunks(model, options):
    table = embeddings_of(model)
    jobs = [job_with_media(table, prompt, SPANS, i, **SETTINGS) for i, prompt in enumerate([PROMPT, OTHER])]
    results = run(new_core(model, **options), *jobs, job(PROMPT[:30], 2, **SETTINGS))
    assert results == as_text(model, PROMPT, OTHER, PROMPT[:30])


def test_a_repeated_medium_hits_the_prefix_cache_and_another_does_not(model, pieces):
    table, core = embeddings_of(model), new_core(model, cache_bytes=0)
    changed = PROMPT[:20] + OTHER[20:22] + PROMPT[22:]
    prompts = [PROMPT, PROMPT, changed]
    results = [run(core, job_with_media(table, each, [(18, 30)], i, **SETTINGS))[0] for i, each in enumerate(prompts)]
    assert results == as_text(model, *prompts)
    assert (results[1].num_cached_tokens >= 48, results[2].num_cached_tokens <= 18, len(pieces)) == (True, True, 2 * 12)


def test_media_survive_preemption_and_resume_in_a_new_engine(model):
    table, settings = embeddings_of(model), SETTINGS | {"max_tokens": 8}
    expected = as_text(model, PROMPT, OTHER, **settings)
    core = new_core(model, num_gpu_blocks_override=8, enable_prefix_caching=False, cache_bytes=0)
    jobs = [job_with_media(table, prompt, SPANS, i, **settings) for i, prompt in enumerate([PROMPT, OTHER])]
    assert (run(core, *jobs), core.stats().num_preemptions > 0) == (expected, True)
    (resumed,) = run(new_core(model), structs.replace(jobs[0], output=expected[0].token_ids[:3]))
    assert resumed.scores == expected[0].scores[3:]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_stream_goes_on_between_an_encoders_pieces_and_an_abort_ends_them(tiny_llama, pieces, monkeypatch, overlap):
    monkeypatch.setattr(Pacer, "observe_encoder", lambda self, effort: None)  # each step gets the least
    core, blamed = new_core(tiny_llama, async_scheduling=overlap), []
    core.add(job(OTHER[:5], 0, max_tokens=100))
    core.add(job_with_media(embeddings_of(tiny_llama), PROMPT, [(0, 40)], 1, multiplies=40 * 10**9))
    updates = [update for _ in range(10) for update in core.step(blamed.append)]
    assert ([update.job_id for update in updates], len(pieces)) == ([0] * (10 - overlap), 10)
    assert sorted(blamed[-1]) == [0, 1]
    core.remove(0)
    core.remove(1)
    run(core)
    assert (len(pieces), core._worker._runner.encodings._entries) == (10, {})


def damaged(table, value, job_id):
    rows = table[PROMPT[10:30]].copy()
    rows[7, 3] = value
    return job(PROMPT[:10] + [SLOT] * 20 + PROMPT[30:], job_id, media=[medium_of(rows, 10)], **SETTINGS)


@pytest.mark.parametrize(("value", "reason"), [(np.inf, "image: MemoryError: no room"), (np.nan, "media, or ")])
def test_an_encoder_that_raises_or_gives_nan_fails_that_request_alone(model, pieces, value, reason):
    table, core = embeddings_of(model), new_core(model, async_scheduling=True)
    bad, good = run(core, damaged(table, value, 0), job_with_media(table, PROMPT, [(10, 30)], 1, **SETTINGS))
    assert (bad.token_ids, [good]) == ([], as_text(model, PROMPT))
    assert bad.error.startswith(f"the encoder failed on this request's {reason}")
    pieces.clear()
    assert (run(core, damaged(table, value, 2))[0].error, len(pieces) > 0) == (bad.error, True)  # tried afresh


@pytest.mark.parametrize("gives_nan", [False, True])
def test_a_request_that_is_aborted_after_its_encoder_failed_leaves_nothing_to_fail_the_next(model, gives_nan):
    table, core = embeddings_of(model), new_core(model, max_num_batched_tokens=16, async_scheduling=gives_nan)
    good, bad = damaged(table, table[PROMPT[17], 3], 1), damaged(table, np.nan if gives_nan else np.inf, 0)
    core.add(structs.replace(bad, media=(structs.replace(bad.media[0], key=good.media[0].key),)))  # a passing fault
    while core.stats().num_computed_tokens < 32:
        assert not core.step()
    core.remove(0)
    assert run(core, good) == as_text(model, PROMPT)


def test_an_encoding_of_the_wrong_shape_fails_its_request(tiny_llama, caplog):
    medium = medium_of(embeddings_of(tiny_llama)[:1], num_tokens=3)
    (result,) = run(new_core(tiny_llama), job([SLOT] * 4, media=[medium]))
    assert result.error.endswith("it gave (1, 72) values for (3, 72)")
    (line,) = caplog.messages
    assert "fails alone" in line


def test_each_sequence_attends_to_its_own_encoding_at_every_step(tiny_llama):
    table = embeddings_of(tiny_llama)
    rows = [table[5:7], table[8:9], np.zeros_like(table[:1]), np.full_like(table[:1], np.inf)]
    jobs = [job(PROMPT[:20], i, media=[medium_of(each, num_tokens=0)], **SETTINGS) for i, each in enumerate(rows)]
    alone = [run(new_core(tiny_llama, is_attended_to=True, enforce_eager=True), each)[0] for each in jobs[:2]]
    core = new_core(tiny_llama, is_attended_to=True, max_num_batched_tokens=16, cache_bytes=3 * table[0].nbytes)
    *results, failed, plain = run(core, *jobs, job(PROMPT[:20], 4, **SETTINGS))
    assert results == [*alone, *as_text(tiny_llama, PROMPT[:20])]
    assert results[0] != results[1] != plain == results[2]
    assert "MemoryError" in failed.error


@pytest.mark.parametrize("chunk", [1, 3, 5, 16])
def test_a_grid_spreads_over_two_axes_and_shifts_all_that_follows(tiny_llama, monkeypatch, chunk):
    config = with_encoder(engine_config(tiny_llama, max_num_batched_tokens=chunk, enforce_eager=True))
    mixer = config.spec.layers[0].mixer
    mixer = structs.replace(mixer, rope=structs.replace(mixer.rope, axes=(0, 1, 2, 0, 1, 2)))
    layers = tuple(structs.replace(layer, mixer=mixer) for layer in config.spec.layers)
    kernels, seen, table = native(), [], embeddings_of(tiny_llama)
    rotate = kernels.rotation_on_axes
    monkeypatch.setattr(kernels, "rotation_on_axes", lambda at, *rest: seen.append(at.clone()) or rotate(at, *rest))
    core = Core(structs.replace(config, spec=structs.replace(config.spec, layers=layers)), kernels)
    media = [medium_of(table[:6], 2, grid=(2, 3)), medium_of(table[:4], 8, grid=(2, 2)), medium_of(table[:2], 13)]
    run(core, job([SLOT] * 15, media=media, max_tokens=3))
    assert np.concatenate(seen, axis=1).tolist() == [
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 5, 5, 5, 7, 8, 9, 10, 11],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 5, 6, 6, 7, 8, 9, 10, 11],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 5, 6, 7, 8, 9, 10, 11],
    ]


@pytest.mark.parametrize(
    ("shards", "stages", "overlap"),
    [
        (2, 2, True),
        pytest.param(2, 1, False, marks=pytest.mark.full),
        pytest.param(1, 3, False, marks=pytest.mark.full),
    ],
)
def test_only_the_first_stage_encodes_and_its_failures_reach_the_leader(tiny_llama, pieces, shards, stages, overlap):
    config, table = split_config(tiny_llama, shards, stages, async_scheduling=overlap), embeddings_of(tiny_llama)
    picture = job_with_media(table, PROMPT[:30], [(5, 25)], 1, multiplies=10**10, **SETTINGS)
    bad, good, text = serve(with_encoder(config), damaged(table, np.inf, 0), picture, job(PROMPT[:30], 2, **SETTINGS))
    assert (good, good.error, len(pieces)) == (text, None, shards * (7 + 20))
    assert bad.error.startswith("the encoder failed on this request's")


@pytest.mark.parametrize("is_attended_to", [False, True])
def test_a_gpu_replays_no_graph_for_a_row_that_needs_an_encoding(tiny_llama, is_attended_to):
    table, options = embeddings_of(tiny_llama), {"max_model_len": 32, "num_gpu_blocks_override": 8, "max_num_seqs": 2}
    config = with_encoder(engine_config(tiny_llama, **options), is_attended_to=is_attended_to)
    each = job([SLOT], media=[medium_of(table[9:10], num_tokens=int(not is_attended_to))], **SETTINGS)
    expected = run(Core(config, native()), each)
    with PretendGpu() as gpu:
        assert_same(run(Core(config, LaunchedKernels(gpu)), each), expected)
    assert gpu.num_replays == (0 if is_attended_to else 3)


def test_the_choices_of_a_request_send_its_media_once_and_show_them_to_no_log():
    rows = np.full((50, 100), 7, np.uint8)
    jobs = [job([SLOT] * 100, i, media=[medium_of(rows), medium_of(rows, 50)]) for i in range(4)]
    sent = msgpack.encode(Submit.of(jobs))
    assert len(sent) < 2 * rows.nbytes
    assert msgpack.decode(sent, type=Submit).whole_jobs() == jobs
    assert repr(jobs[0].media[1]) == "Medium(image, (50, 100), tokens 50 to 100)"


@pytest.mark.full
def test_ranks_that_are_killed_are_replaced_and_given_the_media_again(tmp_path):
    folder, updates = write_seeing(tmp_path, "paddleocr-vl"), SimpleQueue()
    config = split_config(folder, stages=2, max_model_len=128)
    prompt, media = prompt_with_media(folder, config.spec, PLACEHOLDERS["paddleocr-vl"] + "it", [noise(60, 90)])
    each = job(prompt, 100, media=media, **SETTINGS)
    client = EngineClient(LocalLauncher(2))
    try:
        client.start(config)
        first = client._ranks.members[0].child
        first.send_signal(signal.SIGSTOP)
        client.submit([(each, updates.put)])
        first.send_signal(signal.SIGKILL)
        scores = []
        while len(scores) < 4:  # a burst brings several at once
            scores += updates.get(timeout=600).scores
    finally:
        client.close()
    (expected,) = run(Core(engine_config(folder, max_model_len=128), native()), each)
    assert (scores, client.num_restarts) == (expected.scores, 1)
