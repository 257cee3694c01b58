"""How a GGUF model is named, and what is refused before it is downloaded. A local server stands in for the hub."""

import numpy as np
import pytest
from huggingface_hub import constants

from firstlight.config.options import EngineOptions
from firstlight.config.source import Source
from firstlight.engine.ray.files import describe_file
from firstlight.exceptions import ModelError, OptionError
from firstlight.frontend.model_info import ModelInfo
from tests.config.test_source import stand_in  # noqa: F401
from tests.diagnose.test_doctor import doctor  # noqa: F401
from tests.support.engine import engine_config
from tests.support.gguf_files import Type

ONES = np.ones(256, np.float32), Type.F32


@pytest.fixture
def repository(stand_in, tiny_file, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    stand_in.files = {"m-Q4_K_M.gguf": tiny_file.read_bytes(), "m-BF16.gguf": b"", "mmproj-F16.gguf": b""}
    return stand_in


def downloaded(tmp_path):
    return [path.name for path in tmp_path.glob("cache/*/snapshots/*/*")]


def chosen(name):
    return Source(str(name), None, EngineOptions(model=str(name))).gguf.path


def test_a_local_file_is_named_in_several_ways(tiny_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m/big").mkdir(parents=True)
    for name in ("m/a.Q4_0.gguf", "m/mmproj-a-f16.gguf", "m/big/a-f16.gguf", "m/big/a-bf16.gguf", "sha256-abc"):
        (tmp_path / name).symlink_to(tiny_file)
    names = {"m": "m/a.Q4_0.gguf", "m:F16": "m/big/a-f16.gguf", "sha256-abc": "sha256-abc"}
    assert {name: str(chosen(name).relative_to(tmp_path)) for name in names} == names
    for name, message in {
        "m/big": "has 2 GGUF models\nnote: it has a-bf16.gguf, a-f16.gguf\nhint: name one, as in `m/big/a-bf16.gguf`",
        "m:Q8_0": "has no GGUF models in 'Q8_0'",
        "absent.gguf": "there is no file 'absent.gguf'",
        "m/big/absent.gguf": "there is no file",
    }.items():
        with pytest.raises(ModelError, match=message):
            chosen(name)
    (tmp_path / "m/model.safetensors").touch()
    assert Source("m", None, EngineOptions(model="m")).gguf is None


@pytest.mark.parametrize("name", ["org/m:q4_k_m", "org/m/m-Q4_K_M.gguf"])
def test_only_the_named_file_is_downloaded_and_only_for_its_weights(repository, tmp_path, monkeypatch, name):
    info = ModelInfo(EngineOptions(model=name))
    assert info.model.spec.layers[0].mixer.rope.divisors[-1] == 8
    assert downloaded(tmp_path) == []
    config = info.model.engine_config(info.tokenizer.vocabulary, ())
    assert downloaded(tmp_path) == ["m-Q4_K_M.gguf"]
    wanted = describe_file(config.vocabulary.tokenizer_file, info.sources)
    assert (wanted.repository, wanted.filename) == ("org/m", "m-Q4_K_M.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert engine_config(name).weights == config.weights


def test_a_wrong_name_on_the_hub_is_answered_with_the_right_ones(repository):
    for name, message in {
        "org/m": "has 2 GGUF models",
        "org/m:F16": "no GGUF models in 'F16'\nnote: it has m-BF16.gguf, m-Q4_K_M.gguf\n",
        "org/m/absent.gguf": "has no file 'absent.gguf'",
    }.items():
        with pytest.raises(ModelError, match=message):
            chosen(name)


def test_doctor_checks_a_file_and_downloads_none(repository, doctor, tiny_file, tmp_path):  # noqa: F811
    for name, weights in {"org/m:Q4_K_M": "to download", tiny_file: "every header matches"}.items():
        status, checks = doctor(name)
        assert status == 0
        assert weights in checks["weights"]["summary"]
        assert {checks[each]["status"] for each in ("model", "tokenizer", "weights")} == {"ok"}
    assert downloaded(tmp_path) == []
    (tmp_path / "cut.gguf").write_bytes(tiny_file.read_bytes()[:-1000])
    assert doctor(tmp_path / "cut.gguf")[1]["model"]["kind"] == "corrupt-weights"


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"general.architecture": "gemma3"}, {}, "architecture 'gemma3' is not supported in a GGUF file"),
        ({"general.type": "adapter"}, {}, "is a LoRA adapter"),
        ({"general.architecture": "clip"}, {}, "is a vision encoder"),
        ({"llama.expert_count": 8}, {}, "'llama' with experts is not supported"),
        ({"llama.pooling_type": 1}, {}, "with pooling"),
        ({"llama.attention.causal": False}, {}, "`llama.attention.causal` is False"),
        ({"llama.rope.dimension_count": 32}, {}, "`llama.rope.dimension_count` is 32 .* to be 64"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "`llama.rope.scaling.type` is 'longrope'"),
        ({"llama.rope.scaling.factor": 2.0}, {}, "`frequency_divisors`, .* the only scaling"),
        ({"llama.attention.head_count": [4, 2]}, {}, "`llama.attention.head_count` is a list of 2"),
        ({"llama.block_count": None}, {}, "it has no `llama.block_count`"),
        ({}, {"blk.0.ffn_up.weight": (np.zeros((256, 110), np.uint8), Type.Q3_K)}, "tensors in Q3_K, which is not"),
        ({}, {"blk.0.ssm_a.weight": ONES}, "the tensor 'blk.0.ssm_a.weight', which the model has no place for"),
        ({}, {"blk.0.ffn_up.weight": ONES}, r"is F32 of the shape \(256,\)"),
        ({}, {"rope_freqs.weight": ONES}, "is not 32 numbers"),
        ({}, {"token_embd.weight": None}, "tensors is the embedding"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tiny, tmp_path, changes, tensors, message):
    with pytest.raises(ModelError, match=message):
        ModelInfo(EngineOptions(model=str(tiny.write(tmp_path / "m.gguf", changes, tensors=tensors))))


def test_a_setting_that_is_not_known_is_reported(tiny, tiny_file, tmp_path, caplog):
    engine_config(tiny_file)
    assert "not applied" not in caplog.text
    engine_config(tiny.write(tmp_path / "m.gguf", {"llama.logit_scale": 2.0}))
    assert "not applied: ['llama.logit_scale']" in caplog.text


def test_options_that_do_not_fit_the_file_are_refused(tiny_file, tiny_llama):
    for model, option, value in [
        (tiny_file, "quantization", "int4"),
        (tiny_file, "model_impl", "transformers"),
        (tiny_file, "load_format", "safetensors"),
        (tiny_llama, "quantization", "gguf"),
        (tiny_llama, "load_format", "gguf"),
    ]:
        with pytest.raises(OptionError, match=f"`--{option.replace('_', '-')}` is {value}, and .* GGUF file"):
            engine_config(model, **{option: value})
