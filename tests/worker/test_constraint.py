import shutil

import pytest
from llguidance import grammar_from

from firstlight.exceptions import ValidationError
from firstlight.worker import constraint
from tests.support.engine import engine_config, grammar_config, job

JOB = job([5], grammar=grammar_from("regex", "a+"))


@pytest.mark.parametrize("is_large", [False, True])
def test_only_a_large_model_builds_its_tokenizer_before_the_first_grammar(tiny_llama, tmp_path, monkeypatch, is_large):
    config = grammar_config(model := shutil.copytree(tiny_llama, tmp_path / "model"))
    monkeypatch.setattr(constraint, "_LARGE_CHECKPOINT_BYTES", config.weights.stored_bytes + (not is_large))
    compiler = constraint.ConstraintCompiler(config)
    (model / "tokenizer.json").write_text("{}")
    if is_large:
        assert compiler.build(JOB).error is None
    else:
        with pytest.raises(ValidationError, match="this model's tokenizer"):
            compiler.build(JOB)


def test_a_large_model_starts_without_a_tokenizer(tiny_llama, monkeypatch):
    monkeypatch.setattr(constraint, "_LARGE_CHECKPOINT_BYTES", 0)
    compiler = constraint.ConstraintCompiler(engine_config(tiny_llama))
    with pytest.raises(ValidationError, match="needs a tokenizer"):
        compiler.build(JOB)
