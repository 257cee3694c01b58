"""How pictures and videos are sized for each family, and what its configs and settings may say."""

import functools
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from firstlight.config.options import EngineOptions
from firstlight.config.resolve import Model
from firstlight.config.vision import Area
from firstlight.exceptions import ModelError, OptionError, ValidationError
from firstlight.frontend.media.items import Picture, Video
from firstlight.frontend.media.seeing import fit_area
from tests.support.checkpoints import copy_of, edit_json
from tests.support.engine import engine_config
from tests.support.vision import PLACEHOLDERS, noise, oracle_inputs, processor_of, prompt_with_media, write_seeing

MAIN = ("smolvlm", "paddleocr-vl", "qwen3.5")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda name: write_seeing(tmp_path_factory.mktemp(name), name))


def spec_of(folder, **options):
    return Model(EngineOptions(model=str(folder), **options)).spec


def still_video(count, height, width):
    return Video(np.broadcast_to(noise(height, width), (count, height, width, 3)), tuple(range(count)))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in MAIN),
        ("smolvlm", {"do_image_splitting": False}),
        ("smolvlm", {"size": {"longest_edge": 75}}),
        ("smolvlm", {"size": {"longest_edge": 20}}),
        ("paddleocr-vl", {"min_pixels": 784, "max_pixels": 50000}),
        ("qwen3.5", {"size": {"shortest_edge": 9000, "longest_edge": 12000}}),
    ],
)
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_pictures_of_any_shape_get_transformers_tokens_and_pixels(written, name, settings):
    folder, text = written(name), PLACEHOLDERS[name]
    spec = spec_of(folder)
    tower = processor_of(spec).tower
    for shape in [(5, 5), (4, 300), (300, 7), (42, 70), (48, 80), (95, 97), (211, 101)]:
        inputs = oracle_inputs(folder, text, [noise(*shape)], **settings)
        token_ids, media = prompt_with_media(folder, spec, text, [noise(*shape)], **settings)
        assert token_ids == inputs["input_ids"][0].tolist(), shape
        pixels = np.concatenate([np.frombuffer(medium.data, np.uint8) for medium in media]).reshape(-1, 3)
        ours = torch.tensor((pixels / 255 - tower.mean) / tower.std).float().repeat(tower.frames, 1)
        # Their order is for the tests of whole models to check.
        torch.testing.assert_close(ours.flatten().sort()[0], inputs["pixel_values"].flatten().sort()[0])


def test_no_picture_takes_more_tokens_than_were_planned_for():
    rng = random.Random(0)
    for _ in range(5000):
        most, short = int(2 ** rng.uniform(8, 24)), int(2 ** rng.uniform(0, 11))
        area, long = Area(rng.choice([1, most // 4, most, 2 * most]), most), int(short * 200 ** rng.random())
        height, width = fit_area(short, long, area, 28)
        assert 0 < height * width // 28**2 <= area.max_tokens(28)


@pytest.mark.parametrize(
    ("count", "settings", "expected"),
    [
        (91, {}, [0, 18, 36, 54, 72, 90]),
        (91, {"fps": 1, "min_frames": 1}, [0, 45, 90]),
        (91, {"num_frames": 2}, [0, 90]),
        (91, {"max_frames": 4}, [0, 30, 60, 90]),
        (10, {}, [0, 3, 6, 9]),
        (5, {"do_sample_frames": False}, [0, 1, 2, 3, 4]),
        (1, {"num_frames": 8}, [0]),
    ],
)
def test_which_frames_of_a_video_are_seen(written, count, settings, expected):
    assert processor_of(spec_of(written("qwen3.5"))).choose_frames(count, 30.0, settings) == expected


def test_a_video_of_one_frame_is_that_frame_twice(written):
    processor = processor_of(spec_of(written("qwen3.5")))
    (once,), (twice,) = (processor.prepare(still_video(count, 64, 96), {}).media for count in (1, 2))
    assert (once.key, once.grid) == (twice.key, (2, 3))


def test_max_pixels_also_bounds_each_frame(written):
    processor = processor_of(spec_of(written("qwen3.5")))
    grids = [processor.prepare(still_video(2, 128, 128), each).media[0].grid for each in ({}, {"max_pixels": 4096})]
    assert grids == [(4, 4), (2, 2)]


@pytest.mark.parametrize(
    ("name", "item", "settings", "words"),
    [
        ("qwen3.5", Picture(noise(2, 401)), {}, "over 200 times as long"),
        ("paddleocr-vl", Picture(noise(401, 2)), {}, "over 200 times as long"),
        ("qwen3.5", Picture(noise(8, 8)), {"min_pixels": 2**40}, r"(?s)takes \d+ tokens.*lower `max_pixels`"),
        ("qwen3.5", still_video(2050, 8, 8), {}, "2050 frames take 1025 tokens, and the context has 1024"),
        ("qwen3.5", Picture(noise(8, 8)), {"max_pixels": "many"}, "`max_pixels` is 'many' in `mm_processor_kwargs`"),
        ("qwen3.5", still_video(2, 8, 8), {"fps": 0}, "`fps` is 0 in `mm_processor_kwargs`"),
        ("smolvlm", Picture(noise(8, 8)), {"size": {"longest_edge": 10**6}}, "from 1 to 4096"),
        ("smolvlm", Picture(noise(8, 8)), {"size": {"height": 32}}, "has 'height', and this model takes only"),
    ],
)
def test_what_cannot_be_taken_is_refused_before_it_is_resized(written, name, item, settings, words):
    with pytest.raises(ValidationError, match=words):
        processor_of(spec_of(written(name))).prepare(item, settings)


def test_resizing_a_video_without_pillow_names_the_extra(written, monkeypatch):
    processor = processor_of(spec_of(written("qwen3.5")))
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ValidationError, match=r"(?s)needs Pillow.*pip install .*'pillow>="):
        processor.prepare(still_video(2, 8, 8), {})


def test_two_ways_to_count_frames_are_refused(written):
    with pytest.raises(ValidationError, match="both `fps` and `num_frames`"):
        processor_of(spec_of(written("qwen3.5"))).choose_frames(9, 3.0, {"fps": 1, "num_frames": 2})


@pytest.mark.parametrize(
    ("name", "settings"), [("smolvlm", {"size": 3}), ("paddleocr-vl", {"max_pixels": 0}), ("qwen3.5", {"fps": -1})]
)
def test_a_bad_setting_is_refused_at_launch(written, name, settings):
    with pytest.raises(OptionError, match=f"`{next(iter(settings))}` is .* in `--mm-processor-kwargs`"):
        spec_of(written(name), mm_processor_kwargs=settings)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({}, 3600), ({"mm_processor_kwargs": {"max_pixels": 784 * 500}}, 500), ({"max_model_len": 256}, 256)],
)
def test_the_plan_is_for_the_largest_picture_that_the_launch_allows(written, options, tokens):
    spec = spec_of(written("paddleocr-vl"), **options)
    assert spec.encoder.max_encoded_bytes == 4 * tokens * spec.hidden_size


@pytest.mark.parametrize("name", MAIN)
def test_the_towers_weights_are_counted(written, name):
    config = engine_config(written(name))
    stored = sum(np.prod(each.shape) for key, each in config.weights.tensors.items() if key.startswith("visual."))
    assert 0.98 * stored < config.spec.encoder.num_weights <= stored


@pytest.mark.parametrize(
    ("name", "file", "inner", "changes", "words"),
    [
        ("qwen3.5", "config.json", "vision_config", {"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes"),
        ("qwen3.5", "config.json", "vision_config", {"num_heads": 4}, "4 heads and a hidden size of 24"),
        ("qwen3.5", "preprocessor_config.json", None, {"patch_size": 14}, "`patch_size` is 14.*to be 16"),
        ("qwen3.5", "video_preprocessor_config.json", None, {"image_std": [1, 1, 1]}, "`image_std`"),
        ("paddleocr-vl", "config.json", "vision_config", {"hidden_act": "relu"}, "`hidden_act` is 'relu'"),
        ("paddleocr-vl", "config.json", "rope_scaling", {"mrope_section": [4, 5, 6]}, "a head's 14 pairs"),
        ("paddleocr-vl", "config.json", None, {"use_bias": True}, "`use_bias`"),
        ("paddleocr-vl", "preprocessor_config.json", None, {"do_normalize": False}, "`do_normalize`"),
        ("smolvlm", "config.json", None, {"scale_factor": 3}, "`scale_factor` is 3"),
        ("smolvlm", "config.json", "text_config", {"model_type": "gemma"}, "`model_type` is 'gemma'"),
        ("smolvlm", "preprocessor_config.json", None, {"image_mean": [0, 1]}, "`image_mean` has 2 values"),
    ],
)
def test_a_config_that_would_not_be_honoured_is_refused_by_name(written, tmp_path, name, file, inner, changes, words):
    path = copy_of(written(name), tmp_path) / file
    edit_json(path, **{inner: json.loads(path.read_text())[inner] | changes} if inner else changes)
    with pytest.raises(ModelError, match=f"(?s){words}"):
        spec_of(path.parent)


def test_a_model_made_for_pictures_needs_its_preprocessor_unless_only_text_is_asked_for(written, tmp_path):
    folder = copy_of(written("paddleocr-vl"), tmp_path)
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match=r"(?s)has no preprocessor_config\.json.*--language-model-only"):
        spec_of(folder)
    assert spec_of(folder, language_model_only=True).encoder is None


@pytest.mark.parametrize("lost", ["preprocessor_config.json", "model.safetensors.index.json"])
def test_a_fine_tune_of_qwen_that_cannot_see_serves_text_and_says_why(written, tmp_path, caplog, lost):
    path = copy_of(written("qwen3.5"), tmp_path) / lost
    if weights := json.loads(path.read_text()).get("weight_map"):
        edit_json(path, weight_map={name: file for name, file in weights.items() if "visual" not in name})
    else:
        path.unlink()
    assert spec_of(path.parent).encoder is None
    assert lost in caplog.text


WITHOUT_THE_EXTRA = """
import sys
import numpy as np
from firstlight import LLM, SamplingParams

with LLM(sys.argv[1]) as llm:
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    print(len(llm.generate("hello", params)[0].outputs[0].token_ids))
    try:
        llm.generate({"prompt": "<|image_pad|>", "multi_modal_data": {"image": np.zeros((9, 9, 3), np.uint8)}}, params)
    except ValueError as error:
        print(error)
"""


@pytest.mark.full
def test_qwen_serves_text_without_the_media_extra(written, tmp_path):
    for module in ("PIL", "av"):
        (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, written("qwen3.5")]
    printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.startswith("3\n")
    assert "'pillow>=" in printed
