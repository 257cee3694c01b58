import numpy as np
import pytest
import torch
from msgspec import structs
from transformers import WhisperFeatureExtractor

from firstlight.engine.core import Core
from firstlight.exceptions import ModelError, OptionError
from firstlight.frontend.media.items import Sound
from firstlight.frontend.media.whisper import WhisperProcessor
from firstlight.kernels.cuda.operators import OperatorKernels
from firstlight.plan import SpeechRules
from tests.support.checkpoints import copy_of, edit_json, random_tokens
from tests.support.engine import as_table, engine_config, job, new_core, run
from tests.support.pretend_gpu import DEVICE, PretendGpu
from tests.support.shards import serve, split_config
from tests.support.whisper import FIRST_TIMESTAMP, MARKS, RATE, VOCAB_SIZE, WINDOW_S, Oracle, warble, write_whisper

SOUNDS = [warble(WINDOW_S, 0), warble(0.7, 1), warble(1.31, 2)]
PROMPTS = [random_tokens(count, seed=count) for count in (29, 4, 18)]


@pytest.fixture(scope="module")
def folder(tiny_whisper):
    return tiny_whisper


def medium_of(spec, samples):
    (medium,) = WhisperProcessor(spec, spec.encoder).prepare(Sound(samples, RATE), {}).media
    return medium


def scored_jobs(spec, sounds=SOUNDS, prompts=PROMPTS, **sampling):
    scores = {"prompt_logprobs": VOCAB_SIZE, "logprobs": VOCAB_SIZE, "max_tokens": 3} | sampling
    pairs = enumerate(zip(sounds, prompts, strict=True))
    return [structs.replace(job(prompt, i, **scores), media=(medium_of(spec, sound),)) for i, (sound, prompt) in pairs]


def assert_as_transformers(folder, results, tolerance=1e-3):
    oracle = Oracle(folder)
    for sound, prompt, result in zip(SOUNDS, PROMPTS, results, strict=True):
        assert result.error is None
        expected = oracle.logprobs(sound, prompt + result.token_ids[:-1])
        found = as_table(result.prompt_scores + result.scores, VOCAB_SIZE)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
        assert (oracle.logprobs(warble(1, 9), prompt) - expected[: len(prompt)]).abs().max() > 3 * tolerance


@pytest.mark.parametrize("bins", [80, 128])
def test_the_spectrogram_is_that_of_transformers(folder, bins):
    spec = engine_config(folder, load_format="dummy", hf_overrides={"num_mel_bins": bins}).spec
    extractor, full = WhisperFeatureExtractor(bins, chunk_length=WINDOW_S), WINDOW_S * RATE
    for count in (1, 159, 160, 201, 7777, full - 561, full - 560, full - 400, full - 150, full):
        samples = warble(WINDOW_S)[:count]
        medium = medium_of(spec, samples)
        heard = np.frombuffer(medium.data, medium.dtype).reshape(medium.shape)
        expected = extractor(samples, sampling_rate=RATE).input_features[0].T
        np.testing.assert_allclose(
            np.pad(heard, ((0, len(expected) - len(heard)), (0, 0)), "edge"), expected, atol=1e-4
        )


def test_a_batch_of_sounds_in_chunks_matches_transformers(folder, kernels, caplog):
    core = new_core(folder, kernels, max_num_batched_tokens=16)
    assert_as_transformers(folder, run(core, *scored_jobs(engine_config(folder).spec)))
    assert "outside the kernels" not in caplog.text


def test_two_shards_match_transformers(folder):
    config = split_config(folder, 2, max_model_len=32)
    assert_as_transformers(folder, serve(config, *scored_jobs(config.spec)))


@pytest.mark.full
def test_a_head_of_its_own_is_used(tmp_path):
    folder = write_whisper(tmp_path, tie_word_embeddings=False, num_mel_bins=128)
    assert_as_transformers(folder, run(new_core(folder), *scored_jobs(engine_config(folder).spec)))


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.full), "bfloat16"])
def test_an_answer_is_the_same_alone_in_a_crowd_and_from_the_cache(folder, dtype):
    """The prompts are alike and fill a block, so only the sound keeps one from hitting another's."""
    jobs = scored_jobs(engine_config(folder).spec, prompts=[PROMPTS[0]] * 3, prompt_logprobs=None)
    eager = new_core(folder, dtype=dtype, enforce_eager=True, enable_prefix_caching=False)
    alone, core = [run(eager, each)[0] for each in jobs], new_core(folder, dtype=dtype, block_size=16)
    assert alone[0] != alone[1]
    assert run(core, *jobs) == alone
    again = run(core, *jobs)
    assert again == alone
    assert all(result.num_cached_tokens for result in again)


@pytest.mark.full
def test_the_model_and_its_rules_keep_to_a_device(folder):
    config = engine_config(folder, num_gpu_blocks_override=16, max_num_seqs=2)
    rules = SpeechRules((5,), (6,), MARKS["endoftext"], FIRST_TIMESTAMP, FIRST_TIMESTAMP + 9)
    jobs = scored_jobs(config.spec, speech=rules, max_tokens=3)
    with PretendGpu():
        results = run(Core(config, OperatorKernels(DEVICE)), *jobs)
    assert_as_transformers(folder, results)
    assert [each.token_ids for each in results] == [each.token_ids for each in run(new_core(folder), *jobs)]


@pytest.mark.full
@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "fp8", "dtype": "bfloat16"},
        {"quantization": "int4", "kv_cache_dtype": "int8"},
        {"load_format": "dummy"},
    ],
    ids=str,
)
def test_it_runs_with_other_weights(folder, options):
    results = run(new_core(folder, **options), *scored_jobs(engine_config(folder).spec))
    assert [(result.error, len(result.token_ids)) for result in results] == [(None, 3)] * 3


def test_what_cannot_be_served_is_refused_by_name(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with pytest.raises(OptionError, match="Whisper has positions for 32 tokens"):
        engine_config(folder, max_model_len=33)
    with pytest.raises(OptionError, match=r"`--pipeline-parallel-size` is 2, .* cannot be cut into stages"):
        engine_config(folder, pipeline_parallel_size=2)
    with pytest.raises(OptionError, match="leave out `--language-model-only`"):
        new_core(folder, language_model_only=True)
    edit_json(copy_of(folder, tmp_path) / "config.json", scale_embedding=True)
    with pytest.raises(ModelError, match="`scale_embedding` is True"):
        engine_config(tmp_path / "model")
