"""Models that see, from pixels to logprobs, against transformers in float32."""

import functools

import numpy as np
import pytest
import torch

from firstlight import LLM, SamplingParams
from firstlight.frontend.media.items import Video
from firstlight.kernels.reference import TorchKernels
from firstlight.layers import encoder
from firstlight.parallel.group import Group
from firstlight.worker.building import build_model
from tests.support import vision
from tests.support.engine import as_table, engine_config, job, new_core, run
from tests.support.launched import LaunchedKernels
from tests.support.media import data_url, picture_file, video_file
from tests.support.pretend_gpu import PretendGpu
from tests.support.published import make
from tests.support.shards import native, serve, split_config
from tests.support.vision import NAMES, PLACEHOLDERS, QWEN_VIDEO, noise, oracle_inputs, oracle_logprobs

MAIN = ("smolvlm", "paddleocr-vl", "qwen3.5")
VOCABULARY = 333
# Two requests. Their pictures are wide, too large, too small, of a size that is taken as it is, and tall.
PICTURES = [[noise(70, 130), noise(300, 260), noise(9, 21)], [noise(96, 96), noise(150, 40)]]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda name: vision.write_seeing(tmp_path_factory.mktemp(name), name))


def text_for(name, pictures):
    return "".join(f"{'ab ' * index}{PLACEHOLDERS[name]}" for index in range(len(pictures))) + " what is it?"


def scored_job(folder, spec, text, items, job_id=0, **settings):
    token_ids, media = vision.prompt_with_media(folder, spec, text, items, **settings)
    return job(token_ids, job_id, media=media, max_tokens=4, prompt_logprobs=VOCABULARY, logprobs=VOCABULARY)


def worst_error(folder, inputs, request, result, model=None):
    """Over the prompt and the decoded tokens. Those must not be placeholders, which the oracle would count."""
    assert result.error is None
    assert list(request.prompt) == inputs["input_ids"][0].tolist()
    expected = oracle_logprobs(folder, inputs, result.token_ids[:-1], model)
    return (as_table(result.prompt_scores + result.scores, VOCABULARY) - expected).abs().max()


def worst_in_a_batch(folder, name, serve_jobs, model=None, **settings):
    spec, texts = engine_config(folder).spec, [text_for(name, pictures) for pictures in PICTURES]
    jobs = [scored_job(folder, spec, texts[i], PICTURES[i], i, **settings) for i in range(len(texts))]
    inputs = [oracle_inputs(folder, *each, **settings) for each in zip(texts, PICTURES, strict=True)]
    return max(worst_error(folder, *each, model) for each in zip(inputs, jobs, serve_jobs(*jobs), strict=True))


def on_one_rank(folder, kernels=None, **options):
    return functools.partial(run, new_core(folder, kernels or native(), max_num_batched_tokens=37, **options))


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name in MAIN else pytest.mark.full) for name in NAMES])
def test_pictures_of_different_sizes_in_a_request_and_across_a_batch(written, name, caplog):
    assert worst_in_a_batch(written(name), name, on_one_rank(written(name))) < 1e-3
    assert "outside the kernels" not in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("name", MAIN)
def test_every_cpp_rung_matches(written, name, kernels):
    assert worst_in_a_batch(written(name), name, on_one_rank(written(name), kernels)) < 1e-3


@pytest.mark.full
@pytest.mark.parametrize("name", MAIN)
def test_the_torch_rung_matches(written, name):
    assert worst_in_a_batch(written(name), name, on_one_rank(written(name), TorchKernels())) < 1e-3


@pytest.mark.full
@pytest.mark.parametrize(("name", "shards", "stages"), [*((name, 2, 1) for name in MAIN), ("qwen3.5-moe", 2, 2)])
def test_a_split_model_matches(written, name, shards, stages):
    config = split_config(written(name), shards, stages, max_model_len=256, max_num_batched_tokens=37)
    assert worst_in_a_batch(written(name), name, functools.partial(serve, config)) < 1e-3


@pytest.mark.full
@pytest.mark.parametrize("name", ["paddleocr-vl", "qwen3.5"])
def test_a_tower_keeps_its_tensors_on_a_gpu(written, name):
    config = engine_config(written(name))
    (medium,) = vision.prompt_with_media(written(name), config.spec, PLACEHOLDERS[name], PICTURES[0][:1])[1]
    with PretendGpu() as gpu:
        found = encode(build_model(config, LaunchedKernels(gpu), Group()), medium)[0].cpu()
    torch.testing.assert_close(found, encode(build_model(config, native(), Group()), medium)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("count", "height", "width", "rate"),
    [(26, 100, 170, 10.0), pytest.param(3, 20, 50, 30.0, marks=pytest.mark.full)],
    ids=["an odd number of frames, shrunk", "fewer frames than the least, enlarged"],
)
def test_a_video(written, count, height, width, rate):
    folder, text = written("qwen3.5"), f"see {QWEN_VIDEO} what happens?"
    frames, spec = np.stack([noise(height, width, seed) for seed in range(count)]), engine_config(folder).spec
    chosen = vision.processor_of(spec).choose_frames(count, rate, {})
    request = scored_job(folder, spec, text, [Video(frames[chosen], tuple(index / rate for index in chosen))])
    inputs = vision.oracle_video_inputs(folder, text, frames, rate)
    assert worst_error(folder, inputs, request, *on_one_rank(folder)(request)) < 1e-3


@pytest.mark.full
@pytest.mark.parametrize("format", ["fp8-block", "awq"])
def test_a_quantized_model_whose_tower_is_not(tmp_path, format):
    folder = vision.write_seeing(tmp_path, "qwen3.5-moe", format)
    sizes = {"num_hidden_layers": 4, "vision_config": {"depth": 2}, "image_token_id": 302}
    oracle = make("qwen3.5-moe", format, **sizes).oracle()
    assert worst_in_a_batch(folder, "qwen3.5-moe", on_one_rank(folder), oracle) < 1e-3


@pytest.mark.full
def test_a_tile_with_pixels_left_over_and_tokens_of_three_patches_a_side(tmp_path):
    """As in SmolVLM-Instruct, whose 384 pixels are 27 patches of 14 and a rest."""
    folder = vision.write_seeing(tmp_path, "smolvlm", scale_factor=3, vision_config={"image_size": 34, "patch_size": 5})
    assert worst_in_a_batch(folder, "smolvlm", on_one_rank(folder)) < 1e-3


@pytest.mark.full
@pytest.mark.parametrize("name", MAIN)
def test_a_fine_tune_saved_by_transformers_matches(tmp_path, name):
    folder = vision.write_seeing(tmp_path, name)
    oracle = vision.oracle_model(folder)
    for path in folder.glob("model*"):
        path.unlink()
    oracle.save_pretrained(folder)
    assert worst_in_a_batch(folder, name, on_one_rank(folder)) < 1e-3


def encode(model, medium):
    """The encoding, and the multiplies of each piece."""
    pieces, encoding = [], model.encode(medium)
    try:
        while True:
            pieces.append(next(encoding))
    except StopIteration as done:
        return done.value, pieces


@pytest.mark.full
@pytest.mark.parametrize("name", MAIN)
def test_pieces_change_no_bit_and_add_up_to_what_the_front_said(tmp_path, name, monkeypatch):
    large = {"vision_config": {"image_size": 128}} if name == "smolvlm" else {}
    folder = vision.write_seeing(tmp_path, name, **large)
    config = engine_config(folder)
    medium = vision.prompt_with_media(folder, config.spec, PLACEHOLDERS[name], [noise(300, 260)])[1][0]
    model = build_model(config, native(), Group())
    whole, few = encode(model, medium)
    monkeypatch.setattr(encoder, "MAX_PIECE_ROWS", 48)
    pieced, many = encode(model, medium)
    assert torch.equal(whole, pieced)
    assert len(many) > len(few)
    assert (sum(few), sum(many), whole.nbytes) == (medium.multiplies, medium.multiplies, medium.encoded_bytes)


@pytest.mark.full
@pytest.mark.parametrize("quantization", ["fp8", "int4"])
def test_quantizing_at_load_leaves_the_tower_alone(written, quantization):
    folder = written("paddleocr-vl")
    plain, quantized = engine_config(folder), engine_config(folder, quantization=quantization)
    (medium,) = vision.prompt_with_media(folder, plain.spec, PLACEHOLDERS["paddleocr-vl"], PICTURES[0][:1])[1]
    assert torch.equal(*(encode(build_model(each, native(), Group()), medium)[0] for each in (plain, quantized)))


@pytest.mark.parametrize("name", ["qwen3.5", *(pytest.param(name, marks=pytest.mark.full) for name in MAIN[:2])])
def test_text_gets_the_same_bits_with_and_without_the_tower(written, name):
    request = job(range(3, 60), max_tokens=4, logprobs=3)
    with_tower, without = (on_one_rank(written(name), language_model_only=only)(request) for only in (False, True))
    assert with_tower == without
    assert with_tower[0].error is None


@pytest.mark.full
@pytest.mark.parametrize("name", ["paddleocr-vl", "qwen3.5"])
def test_a_chat_with_files_matches_from_end_to_end(written, name):
    folder, pictures = written(name), PICTURES[0]

    def check(kind, files, inputs):
        parts = [{"type": kind, kind: {"url": data_url(file)}} for file in files]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "what is it?"}]}]
        (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=1, logprobs=VOCABULARY))
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        found = torch.tensor([output.outputs[0].logprobs[0][token].logprob for token in range(VOCABULARY)])
        assert (found - oracle_logprobs(folder, inputs)[-1]).abs().max() < 1e-3

    chat = "<s>[user] {}what is it?</s>[assistant]".format
    with LLM(str(folder), dtype="float32", max_logprobs=VOCABULARY) as llm:
        check("image_url", map(picture_file, pictures), oracle_inputs(folder, chat(PLACEHOLDERS[name] * 3), pictures))
        if name == "qwen3.5":
            frames = np.stack([noise(48, 80, seed) for seed in range(14)])
            inputs = vision.oracle_video_inputs(folder, chat(QWEN_VIDEO), frames, 4)
            check("video_url", [video_file(frames, 4)], inputs)
