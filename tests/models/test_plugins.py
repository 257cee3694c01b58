import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from firstlight import LLM, ModelRegistry, SamplingParams
from firstlight.config.families import registry
from firstlight.exceptions import ModelError, OptionError
from tests.support.checkpoints import copy_of, edit_json, edit_tensors, oracle_logits, random_tokens, write_checkpoint
from tests.support.engine import job, new_core, run
from tests.support.shards import logprobs_of, split_config

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"


@pytest.fixture(autouse=True)
def _fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    registry._load_plugins.cache_clear()
    yield
    registry._load_plugins.cache_clear()


def add_plugin(site, name, source):
    (site / f"{name}-1.dist-info").mkdir(parents=True)
    (site / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (site / f"{name}-1.dist-info/entry_points.txt").write_text(f"[firstlight.plugins]\n{name} = {name}:register\n")
    (site / f"{name}.py").write_text(source)


@pytest.mark.full
def test_the_example_installs_and_serves_its_model_beside_broken_plugins(tmp_path, monkeypatch, caplog):
    site, source = tmp_path / "site", shutil.copytree(EXAMPLE, tmp_path / "source")
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    add_plugin(site, "unimportable", "import absent_module")
    halfway = "def register():\n    ModelRegistry.register_model('Halfway', 'a:B')\n    raise SystemExit('no')"
    add_plugin(site, "halfway", f"from firstlight import ModelRegistry\n{halfway}")
    monkeypatch.syspath_prepend(site)

    folder = write_checkpoint(tmp_path / "model", "SmolLM3", tokenizer=True, no_rope_layer_interval=2, pad_token_id=0)
    prompt = random_tokens(40)
    with LLM(folder, dtype="float32", model_impl="vllm") as llm:
        (output,) = llm.generate({"prompt_token_ids": prompt}, SamplingParams(prompt_logprobs=0))
    expected = oracle_logits(folder, prompt).log_softmax(-1)
    for position, token in enumerate(prompt[1:]):
        assert output.prompt_logprobs[position + 1][token].logprob == pytest.approx(
            float(expected[position, token]), abs=1e-3
        )
    assert sorted(record.message for record in caplog.records if record.levelname == "WARNING") == [
        "the plugin 'halfway' (halfway:register) is broken, and is skipped: SystemExit: no",
        "the plugin 'unimportable' (unimportable:register) is broken, and is skipped: "
        "ModuleNotFoundError: No module named 'absent_module'",
    ]
    assert {"SmolLM3ForCausalLM", "Halfway"} & set(ModelRegistry.get_supported_archs()) == {"SmolLM3ForCausalLM"}


def test_the_example_can_be_split(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    importlib.import_module("firstlight_smollm3").register()
    folder = write_checkpoint(tmp_path, "SmolLM3", no_rope_layer_interval=2, pad_token_id=0)
    prompt = random_tokens(13)
    found = logprobs_of(split_config(folder, 2, 3), prompt)
    torch.testing.assert_close(found, oracle_logits(folder, prompt).log_softmax(-1), rtol=0, atol=1e-3)


@pytest.fixture
def renamed(tiny_llama, tmp_path):
    folder = copy_of(tiny_llama, tmp_path)
    edit_json(folder / "config.json", architectures=["Own"], remove=["hidden_size"], width=72)
    edit_tensors(folder / "model.safetensors", lambda all: all.update(head=all.pop("lm_head.weight")))
    return folder


def register(model_cls):
    ModelRegistry.register_model(
        "Own",
        model_cls,
        adapt_config=lambda config: config | {"hidden_size": config["width"]},
        rename=lambda name: "lm_head.weight" if name == "head" else name,
    )


def test_a_script_registers_a_class_with_its_own_config_keys_and_tensor_names(renamed, tiny_llama):
    from firstlight.modeling import Decoder

    register(Decoder)
    asked = job([5, 6], max_tokens=4, logprobs=2)
    assert run(new_core(renamed), asked) == run(new_core(tiny_llama), asked)


@pytest.mark.parametrize(
    ("name", "message"), [("absent:Model", "cannot be imported"), ("torch.nn:Linear", "not a firstlight model class")]
)
def test_a_class_that_cannot_be_used_is_named(renamed, name, message):
    register(name)
    with pytest.raises(ModelError, match=f"'{name}'.* {message}"):
        new_core(renamed)


def test_a_class_that_is_no_decoder_is_not_split(renamed):
    register("firstlight.models.base:CausalModel")
    with pytest.raises(OptionError, match=r"(?s)'Own' runs on one rank only.*does not extend `Decoder`"):
        logprobs_of(split_config(renamed, stages=2), [5, 6])


@pytest.mark.parametrize("name", ["__main__:Model", "no_class", "module:f.<locals>.Model"])
def test_a_class_that_the_engine_could_not_import_is_refused_at_once(name):
    with pytest.raises(OptionError, match="cannot import the model class"):
        ModelRegistry.register_model("Own", name)
