import logging

import pytest
from msgspec import msgpack

from firstlight.cli.serve import parse
from firstlight.config.engine_config import EngineConfig, Speculation
from firstlight.config.host import Memory
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Gpu, Seat
from firstlight.config.resolve import Model
from firstlight.config.speculation import SpeculationSettings, bytes_of_draft
from firstlight.exceptions import FirstlightError, ModelError, OptionError
from tests.support.checkpoints import copy_of, edit_json
from tests.support.engine import engine_config


def settings_of(line):
    return SpeculationSettings.of(EngineOptions(**parse(["m", *line.split()])))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('--speculative-config {"method":"ngram"}', Speculation(8, 2, 8)),
        ('-sc {"model":"[ngram]","num_speculative_tokens":3,"prompt_lookup_max":1}', Speculation(3, 1, 1)),
        ("--speculative-config.method ngram_gpu --speculative-config.prompt_lookup_min 9", Speculation(8, 9, 9)),
        ("--spec-method ngram --spec-tokens 4", Speculation(4, 2, 8)),
    ],
)
def test_vllms_spellings(line, expected):
    assert settings_of(line).settle(None) == expected


def test_an_empty_config_asks_for_nothing_and_tuning_for_vllm_is_reported(caplog):
    caplog.set_level(logging.INFO, "firstlight")
    assert settings_of("-sc {}") is None
    options = settings_of('-sc {"model":"small","draft_tensor_parallel_size":1,"revision":"r"}').draft_options()
    assert (options.model, options.revision) == ("small", "r")
    assert caplog.messages == ["no effect in firstlight: draft_tensor_parallel_size in `--speculative-config`"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('-sc {"method":"eagle3","model":"x"}', "(?s)'eagle3' is not supported.*`ngram` or `draft_model`"),
        ('-sc {"method":["ngram"]}', "is not supported"),
        ("--spec-tokens 3", "neither a `method` nor a `model`"),
        ("--spec-method draft_model", "needs a `model`"),
        ("--spec-method ngram --spec-model x", "takes no `model`"),
        ("--spec-method ngram --spec-tokens 33", "must be an integer from 1 to 32, not 33"),
        ('--spec-method ngram -sc {"method":"draft_model"}', "`method` is given twice"),
        ('-sc {"method":"ngram","prompt_lookup_mx":3}', "did you mean `prompt_lookup_max`"),
        ('-sc {"method":"ngram","prompt_lookup_min":4,"prompt_lookup_max":3}', "is 4, which is more than"),
        ("--spec-method ngram --async-scheduling", "cannot be combined with `--async-scheduling`"),
        ("--spec-model x --distributed-executor-backend ray", "`draft_model` is not supported with .* ray"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(OptionError, match=message):
        settings_of(line)


def test_a_draft_model_is_planned_for_and_crosses_to_the_engine(tiny_llama):
    def plan(**options):
        seat = Seat(Memory(420 * 2**20, 420 * 2**20), 1)
        return Model(EngineOptions(model=str(tiny_llama), gpu_memory_utilization=1, **options)).engine_config(
            None, (), seats=[seat]
        )

    config = plan(spec_model=str(tiny_llama))
    assert plan().memory.kv_bytes - config.memory.kv_bytes == pytest.approx(
        bytes_of_draft(config.speculation.draft), rel=0.01
    )
    assert msgpack.decode(msgpack.encode(config), type=EngineConfig) == config


def test_a_draft_model_needs_a_cpu_and_the_same_tokens(tiny_llama, tmp_path):
    model = Model(EngineOptions(model=str(tiny_llama), spec_model=str(tiny_llama)))
    with pytest.raises(OptionError, match="`draft_model` is not supported on a GPU"):
        model.engine_config(None, (), seats=[Seat(Memory(2**34, 2**34), 1, gpu=Gpu(0, "card"))])
    edit_json((other := copy_of(tiny_llama, tmp_path)) / "config.json", vocab_size=5000)
    with pytest.raises(ModelError, match="the draft model has 5000 token ids, and the model has 333"):
        engine_config(tiny_llama, spec_model=str(other))


def test_a_model_that_embeds_cannot_draft(tiny_llama, tmp_path):
    edit_json((other := copy_of(tiny_llama, tmp_path)) / "config.json", architectures=["LlamaModel"])
    with pytest.raises(ModelError, match="the draft model, a 'LlamaModel', embeds or classifies"):
        engine_config(tiny_llama, spec_model=str(other))


@pytest.mark.parametrize("fault", [{"quantization": "int3"}, {"quantization": "awq"}, {"model": "/absent"}])
def test_an_error_of_the_draft_model_says_whose_it_is(tiny_llama, fault):
    with pytest.raises(FirstlightError, match=r"^for the draft model of `--speculative-config`: "):
        engine_config(tiny_llama, speculative_config={"model": str(tiny_llama)} | fault)
