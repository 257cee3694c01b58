"""What fuzzing the parsers, and reading them beside it, has turned up."""

import json
import os
from pathlib import Path

import pytest

from firstlight.cli.serve import parse
from firstlight.config.checkpoint import read_header
from firstlight.config.options import EngineOptions
from firstlight.config.resolve import Model
from firstlight.exceptions import ModelError, OptionError
from firstlight.frontend.parsers.schemas import parameter_types
from firstlight.frontend.parsers.turns import TurnReader
from firstlight.readers import parse_json
from tests.fuzz.documents import LLAMA, TOKENIZER, write_folder, write_safetensors
from tests.fuzz.properties import understand


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(files=(), **changes):
    files = {"config.json": LLAMA | changes, "tokenizer.json": TOKENIZER} | dict(files)
    write_folder("model", files, files)
    has_weights = any("safetensors" in name for name in files)
    understand(options := EngineOptions(model="./model", load_format="auto" if has_weights else "dummy"))
    return Model(options).spec


def turns(*pieces):
    reader = TurnReader()
    return [turn.text for piece in (*pieces, None) for turn in reader.push(piece or "", is_last=piece is None)]


def test_words_that_end_like_the_gap_between_turns_are_kept():
    assert turns(json.dumps([{"Content": "a}, {"}, {"Content": "b"}])) == ["a}, {", "b"]


def test_a_long_gap_between_turns_may_come_in_pieces():
    assert turns('[{"Content": "a"},' + " " * 100, '{"Content": "b"}]') == ["a", "b"]


def test_a_definition_that_many_parameters_share_is_read_once():
    class Counted(dict):
        reads = 0

        def get(self, key):
            self.reads += key == "enum"
            return super().get(key)

    shared = Counted(enum=[1, None], anyOf=[{"$ref": "#/properties/0"}, {"type": "array"}])
    root = {"properties": {str(index): {"$ref": "#/a"} for index in range(100)}, "a": shared}
    assert set(parameter_types(root).values()) == {frozenset({"number", "null", "array"})}
    assert shared.reads == 1


def test_a_string_that_never_ends_is_searched_once():
    with pytest.raises(ValueError, match="Unterminated"):
        parse_json('"' + '\\"' * 10**6)  # once for each quote, it would take hours


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("hf_overrides: {a: !!bool maybe}", "JSON cannot hold"),
        ("hf_overrides: {a: !!int ''}", "JSON cannot hold"),
        ("hf_overrides: {a: !!set {b}}", "JSON cannot hold"),
        ("hf_token: !!bool maybe", "JSON cannot hold"),
        ("hf_overrides: &a {a: *a}", "65,536 values"),
        ('download_dir: "a\\0"', "line 1 .* no option can hold"),
        ('hf_overrides: {a: "\\ud800"}', "line 1 .* no option can hold"),
    ],
)
def test_yaml_that_no_flag_could_say_is_refused(text, error):
    Path("options.yaml").write_text(text)
    with pytest.raises(OptionError, match=error):
        parse(["model", "--config", "options.yaml"])


def test_yaml_gives_keys_and_dates_as_text():
    Path("options.yaml").write_text("hf_overrides: {1: 2026-01-02}")
    assert parse(["model", "--config", "options.yaml"])["hf_overrides"] == {"1": "2026-01-02"}


def test_an_options_file_with_no_end_is_refused():
    with pytest.raises(OptionError, match=r"limit of 1\.0 MiB"):
        parse(["model", "--config", "/dev/zero"])


@pytest.mark.parametrize("arguments", [["--hf-overrides" + ".a" * 2000, "1"], ["--hf-overrides", '{"a": "\\ud800"}']])
def test_a_flag_that_could_not_be_sent_on_is_refused(arguments):
    with pytest.raises(OptionError, match="`--hf-overrides`"):
        parse(["model", *arguments])


def test_the_home_of_a_user_who_does_not_exist_is_a_missing_folder():
    with pytest.raises(ModelError, match="there is no folder"):
        Model(EngineOptions(model="~nobody0/model"))
    with pytest.raises(OptionError, match="cannot read ~nobody0/options"):
        parse(["model", "--config", "~nobody0/options"])


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 1e308}}, "`factor` is 1e"),
        ({"rope_scaling": {"type": "linear", "factor": 1e-320}}, "`factor` is 1e"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale_all_dim": 1e308}}, "`mscale_all_dim` is 1e"),
        ({"files": {"tokenizer_config.json": {"eos_token": "\ud800"}}}, "not valid JSON"),
        ({"hidden_act": json.loads("[" * 300 + "]" * 300)}, "over 200 levels"),
        ({"files": {"model.safetensors.index.json": {"weight_map": {"a": "x" * 300}}}}, "is missing"),
        ({"files": {"model.safetensors": {"a.experts.down_proj": ["F16", 2**22, 1, 1]}}}, "no stack of experts"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "ignore": ["re:a{99999999999}"]}},
            "no regular expression",
        ),
    ],
)
def test_a_checkpoint_with_an_absurd_setting_is_refused(changes, error):
    with pytest.raises(ModelError, match=error):
        start(**changes)


@pytest.mark.parametrize(("positions", "factor", "context"), [(2, 0.1, 1), (2**30, 4, 2**30)])
def test_a_stretched_context_stays_within_what_the_kernels_count(positions, factor, context):
    spec = start(max_position_embeddings=positions, rope_scaling={"type": "linear", "factor": factor})
    assert spec.max_positions == context


def test_a_layer_may_have_any_number_in_a_tensor_name():
    start({"model.safetensors": {f"model.layers.{'9' * 5000}.a": ["F16", 1]}})  # the engine names it as unexpected


@pytest.mark.parametrize("shape", [[1] * 65, [0, 2**63]])
def test_a_shape_that_torch_cannot_have_is_damage(shape):
    write_safetensors(Path("a"), {"a": ["I8", *shape]})
    with pytest.raises(ModelError, match="cannot be read"):
        read_header(Path("a"))


def test_an_error_stays_three_printable_lines_whatever_a_file_holds():
    error = ModelError("a\nerror: b\x1b[2J", note="x" * 10**6, hint=os.fsdecode(b"\xff"))
    message, note, hint = str(error).split("\n")
    assert (message, hint) == ("a\\nerror: b\\x1b[2J", "hint: \\udcff")
    assert len(note) < 1600
