"""A text far longer than the context is measured in pieces, since tokenizing it whole would take gigabytes."""

import random

import pytest

from firstlight.config.options import EngineOptions
from firstlight.exceptions import ValidationError
from firstlight.frontend.model_info import ModelInfo
from firstlight.frontend.prompts import PromptReader, Tokenization
from tests.fuzz.documents import LLAMA, write_folder

TEXT = "".join(random.Random(0).choices("ab", k=600_000))


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    """Each letter is a token, but the vocabulary has one so long that no text is too long by its length alone."""
    tokenizer = {"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "=" * 1000: 2}, "merges": []}}
    files = {"config.json": LLAMA, "tokenizer.json": tokenizer}
    write_folder(tmp_path, files, files)
    info = ModelInfo(EngineOptions(model=str(tmp_path), load_format="dummy"))
    encode = info.tokenizer.encode

    def encode_less_than_half(text, **keywords):
        assert len(text) < len(TEXT) // 2
        return encode(text, **keywords)

    monkeypatch.setattr(info.tokenizer, "encode", encode_less_than_half)
    return PromptReader(info, info.model.engine_config(None, ()))


def test_it_is_refused_by_its_start(prompts):
    with pytest.raises(ValidationError, match="maximum context length is 2048 tokens"):
        prompts.read(TEXT, Tokenization(False))


@pytest.mark.parametrize(("side", "kept"), [("right", slice(1000)), ("left", slice(-1000, None))])
def test_truncation_keeps_the_tokens_that_the_whole_has(prompts, side, kept):
    assert prompts.read(TEXT, Tokenization(False, 1000, side)).token_ids == list(map("ab".index, TEXT[kept]))
