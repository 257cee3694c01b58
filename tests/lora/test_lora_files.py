"""What the front makes of an adapter's files, and how it tells a user that the model cannot take them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from firstlight.config.catalogue import for_server
from firstlight.config.options import EngineOptions
from firstlight.config.resolve import Model
from firstlight.exceptions import ModelError, OptionError, ResourceError, ValidationError
from firstlight.frontend.adapters import AdapterCache
from firstlight.frontend.model_info import ModelInfo
from firstlight.lora.request import LoRARequest
from firstlight.server.adapters import ServedAdapters
from tests.support.adapters import LORA, write_adapter
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.engine import engine_config

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def weights(tiny_llama):
    return load_file(tiny_llama / "model.safetensors")


@pytest.fixture
def written(weights, tmp_path):
    return write_adapter(tmp_path / "adapter", weights, only="q_proj|down_proj", base_model_name_or_path="org/base")


def setting(**changes):
    return lambda folder: edit_json(folder / CONFIG, **changes)


def tensors(edit):
    return lambda folder: edit_tensors(folder / WEIGHTS, edit)


def pair(module, inputs=72, outputs=72):
    factors = {f"{module}.lora_A.weight": torch.ones(5, inputs), f"{module}.lora_B.weight": torch.ones(outputs, 5)}
    return tensors(lambda all: all.update(factors))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (pair(Q, inputs=64), r"\(5, 64\) and \(72, 5\), and the model's matrix has 72 inputs.*\n.*on 'org/base'"),
        (pair(Q, outputs=24), "72 inputs and 72 outputs"),
        (pair(Q.replace(".0.", ".3.")), "layers.3.self_attn.q_proj', and the model has 3 layers"),
        (pair(Q.replace("q_proj", "qkv_proj")), "qkv_proj', which takes no adapter here\nnote: .* q_proj, k_proj"),
        (pair("base_model.model.lm_head", outputs=333), "'lm_head', which takes no adapter"),
        (pair("base_model.model.model.layers.0.mlp.experts.0.up_proj"), "outside its routed experts"),
        (pair(Q.replace("q_proj", "o_proj").replace("self_attn", "attention"), 1), "has 72 inputs"),
        (tensors(lambda all: all.update({"base_model.model.lm_head.weight": torch.ones(1)})), "modules_to_save"),
        (tensors(lambda all: all.pop(f"{Q}.lora_B.weight")), "not have one `lora_A` and one `lora_B`"),
        (tensors(lambda all: all.clear()), "none of its 0 tensors"),
        (tensors(lambda all: all[f"{Q}.lora_B.weight"][3].fill_(torch.nan)), "NaN or infinity"),
        (tensors(lambda all: all.update({f"{Q}.lora_A.weight": torch.ones(5, 72).int()})), "stored as 'int32'"),
        (tensors(lambda all: all.update({f"{Q}.lora_A.weight": torch.tensor(1.0)})), r"are \(\) and"),
        (setting(r=4), "gives them the rank 4"),
        (setting(r="five"), "`r` is 'five'"),
        (setting(rank_pattern={"(": 5}), "no regular expression"),
        (setting(alpha_pattern={"q_proj": None}), "q_proj"),
        (setting(use_dora=True), r"DoRA \(`use_dora`\).*\nhint: .*merge_and_unload"),
        (setting(alora_invocation_tokens=[5]), "activated LoRA"),
        (setting(bias="all"), "trained biases"),
        (setting(init_lora_weights="pissa"), "changed the base weights"),
        (setting(peft_type="IA3"), "only LORA"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "is damaged"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "only safetensors"),
        (lambda folder: (folder / CONFIG).write_text("{"), "not valid JSON"),
        (lambda folder: (folder / CONFIG).write_text(" " * 2**22 + "{}"), "over the limit"),
        (lambda folder: (folder / CONFIG).unlink(), "has no adapter_config.json"),
        (shutil.rmtree, "is not a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_cannot_be_served_is_refused_with_the_reason(tiny_llama, written, spoil, message):
    spoil(written.folder)
    with pytest.raises(ModelError, match=rf"(?s)^the adapter 'test' cannot be loaded: .*{message}"):
        written.read(tiny_llama)


def test_a_rank_over_the_limit_names_the_flag_to_pass(tiny_llama, written):
    with pytest.raises(ModelError, match="`--max-lora-rank` is 4\nhint: start with `--max-lora-rank 5`"):
        written.read(tiny_llama, max_lora_rank=4)


def test_the_key_follows_what_is_computed_and_nothing_else(tiny_llama, written):
    keys, path = [written.read(tiny_llama).key], written.folder / CONFIG
    edit_json(path, lora_dropout=0.5)
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b",", b",\r\n\r\n"))
    assert written.read(tiny_llama).key == keys[0]
    path.write_bytes(path.read_bytes()[3:])
    for change in (
        setting(lora_alpha=11),
        setting(use_rslora=True),
        tensors(lambda all: all[f"{Q}.lora_B.weight"][0].neg_()),
    ):
        change(written.folder)
        keys.append(written.read(tiny_llama).key)
    assert len(set(keys)) == 4


def test_a_pattern_matches_whole_names_from_the_end(tiny_llama, written):
    edit_json(written.folder / CONFIG, alpha_pattern={"_proj": 99, r"1\.self_attn\.q_proj": 20, "q_proj": 15})
    factors = written.read(tiny_llama).factors
    assert [factors[name].scale for name in ("0.q_proj", "1.q_proj", "1.down_proj")] == [3, 4, 2]


def test_a_python_callers_adapter_is_read_again_only_in_place(tiny_llama, weights, written):
    info = ModelInfo(EngineOptions(model=str(tiny_llama), skip_tokenizer_init=True, **LORA))
    cache = AdapterCache(info, engine_config(tiny_llama, **LORA).adapters)
    request, in_place = (LoRARequest("a", 1, written.folder, load_inplace=each) for each in (False, True))
    first = cache.get(request)
    assert cache.get(in_place) is first
    write_adapter(written.folder, weights, rank=2)
    assert cache.get(request) is first
    assert cache.get(in_place).key == cache.get(request).key != first.key
    with pytest.raises(ValidationError, match="must be a LoRARequest"):
        cache.get("a")
    with pytest.raises(ValidationError, match="`lora_int_id` must be an integer from 1"):
        LoRARequest("a", 0, "folder")


def test_modules_are_named_in_both_of_vllms_spellings():
    modules = ["a=/x=y", '{"name": "b", "path": "/b", "base_model_name": "m"}', {"name": "c", "path": "/c"}]
    _, options = for_server({"model": "m", "enable_lora": True, "lora_modules": modules})
    assert [(each.name, each.path, each.base_model_name) for each in options.lora_modules] == [
        ("a", "/x=y", None),
        ("b", "/b", "m"),
        ("c", "/c", None),
    ]
    for bad in ("a", "=/x", '{"name": "b"}', '{"name": "b", "path": "/b", "rank": 8}'):
        with pytest.raises(OptionError, match=r"`--lora-modules` must be .*name=path"):
            for_server({"model": "m", "lora_modules": [bad]})


def test_without_the_switch_modules_are_refused_and_limits_are_said_to_have_no_effect(tiny_llama, caplog):
    with caplog.at_level("INFO", logger="firstlight"):
        engine, server = for_server({"model": str(tiny_llama), "max_loras": 4, "lora_modules": ["a=/x"]})
    assert "no effect in firstlight: --max-loras" in caplog.text
    with pytest.raises(OptionError, match="`--lora-modules` needs `--enable-lora`"):
        ServedAdapters(ModelInfo(engine), server)


def test_slots_count_against_memory(tiny_llama):
    wide = {"hidden_size": 6 * 2**14, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 8}
    options = {"load_format": "dummy", "hf_overrides": wide, "max_num_batched_tokens": 8, "dtype": "bfloat16"}
    engine_config(tiny_llama, **options, **LORA)
    with pytest.raises(ResourceError, match="`--max-loras`"):
        engine_config(tiny_llama, **options, enable_lora=True, max_loras=1024, max_lora_rank=512)


def test_a_model_that_takes_no_adapters_refuses_the_flag(tiny_whisper):
    with pytest.raises(OptionError, match="`--enable-lora` is not supported for Whisper"):
        Model(EngineOptions(model=str(tiny_whisper), enable_lora=True))
