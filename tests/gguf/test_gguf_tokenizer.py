"""A GGUF file's tokenizer against the one that it was converted from."""

import inspect
import json
from pathlib import Path

import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Regex, models, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from firstlight.config.gguf.parts import Gguf
from firstlight.config.options import EngineOptions
from firstlight.exceptions import ModelError
from firstlight.frontend.chat_template import Chat
from firstlight.frontend.model_info import ModelInfo
from firstlight.frontend.tokenizer import Tokenizer
from tests.support.checkpoints import SMOL_135M
from tests.support.gguf_files import byte_level

TEXTS = [
    "",
    "  once upon a time,   DEF\t\n\n x \r\n",
    "I'VE said it's 1234567, or 3.14159 (isn't it?)!\n",
    "cafe\u0301 café 你好，世界 ١٢٣ 🦙 Привет HTTPServer/camelCase",
    "<s>a time</s> upon<|im_start|>user\n<tool_call> hi<|im_end|> <|endoftext|>",
]
HI = [{"role": "user", "content": "a time"}]


def tokenizer_of(tiny, tmp_path, changes=None):
    tiny.write(tmp_path / "m.gguf", changes, tensors=dict.fromkeys(tiny.tensors))
    return Tokenizer(Gguf(tmp_path, "m.gguf"))


def assert_same_ids(ours, oracle, texts=TEXTS):
    for text in texts:
        for framed in (False, True):
            assert ours.encode(text, add_special_tokens=framed) == oracle.encode(text, add_special_tokens=framed).ids


def info(path, **options):
    return ModelInfo(EngineOptions(model=str(path), **options))


def test_sentencepiece_gives_the_ids_and_bytes_of_its_tokenizer_json(tiny, tokenizer_folder, tmp_path):
    ours, original = tokenizer_of(tiny, tmp_path), Tokenizer(tokenizer_folder)
    assert_same_ids(ours, tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json")))
    assert ours.vocabulary.size == original.vocabulary.size == 300  # the padding is never sampled
    for trait in (Tokenizer.token_bytes, Tokenizer.opening_bytes, Tokenizer.is_special):
        assert [trait(ours, token) for token in range(333)] == [trait(original, token) for token in range(333)]


def test_sentencepiece_merges_by_score_and_frames_as_the_file_says(tiny, tmp_path):
    def pieces(scores, **flags):
        changes = {
            "tokens": ["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "ab", "bc"],
            "token_type": [2, 3, 3] + [1] * 6,
        }
        changes |= {"scores": [0.0] * 7 + scores} | flags
        ours = tokenizer_of(tiny, tmp_path, {f"tokenizer.ggml.{key}": value for key, value in changes.items()})
        return [ours.piece(token) for token in ours.encode("abc", add_special_tokens=True)]

    assert pieces([-1.0, -2.0]) == ["<s>", "▁", "ab", "c"]
    assert pieces([-2.0, -1.0], add_space_prefix=False, add_bos_token=False, add_eos_token=True) == ["a", "bc", "</s>"]


@pytest.mark.parametrize("pre", ["qwen2", "llama-bpe"])
def test_byte_level_splits_as_transformers_does(tiny, tmp_path, pre):
    """The merges were learnt across words, so any other cut shows."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    learner.train_from_iterator(
        TEXTS[:4], trainers.BpeTrainer(initial_alphabet=to_bytes.alphabet(), show_progress=False)
    )
    learnt = json.loads(learner.to_str())["model"]
    vocab, merges = {"Ġupon": len(learnt["vocab"])} | learnt["vocab"], list(map(tuple, learnt["merges"]))
    if pre == "qwen2":
        oracle = transformers.Qwen2Tokenizer(vocab=vocab, merges=merges).backend_tokenizer
    else:
        pattern = Regex(inspect.signature(TikTokenConverter).parameters["pattern"].default)
        oracle = tokenizers.Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
        oracle.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(pattern, "isolated"), to_bytes])
        oracle.post_processor = processors.TemplateProcessing("B $A", special_tokens=[("B", 1)])
    oracle.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    oracle.add_tokens(["<tool_call>"])
    ours = tokenizer_of(tiny, tmp_path, byte_level(oracle.to_str(), pre) | {"tokenizer.ggml.eos_token_id": None})
    assert_same_ids(ours, oracle)
    assert [ours.is_special(ours.token_id(token)) for token in ("<|im_end|>", "<tool_call>")] == [True, False]


@pytest.mark.full
@pytest.mark.parametrize(("model", "pre"), [(SMOL_135M, "smollm"), ("openai-community/gpt2", "gpt-2")])
def test_a_real_vocabulary_gives_the_hubs_ids(tiny, tmp_path, model, pre):
    original = Path(hf_hub_download(model, "tokenizer.json")).read_text()
    unnamed = dict.fromkeys(("tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_id"))
    ours = tokenizer_of(tiny, tmp_path, byte_level(original, pre) | unnamed)
    assert_same_ids(ours, tokenizers.Tokenizer.from_str(original), [*TEXTS, inspect.getsource(inspect)[:30_000]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "gpt2", "pre": "falcon"}, "the pre-tokenizer 'falcon', which is not supported"),
        ({"model": "gpt2"}, "names no pre-tokenizer"),
        ({"model": "t5"}, "the tokenizer model 't5'"),
    ],
)
def test_an_unknown_tokenizer_is_refused_and_another_can_stand_in(tiny, tokenizer_folder, tmp_path, changes, message):
    path = tiny.write(tmp_path / "m.gguf", {f"tokenizer.ggml.{key}": value for key, value in changes.items()})
    with pytest.raises(ModelError, match=f"(?s){message}.*hint: pass `--tokenizer`"):
        info(path)
    assert info(path, tokenizer=str(tokenizer_folder)).tokenizer.vocabulary.size == 300
    assert info(path, skip_tokenizer_init=True).eos_token_ids == [2]


def test_templates_defaults_and_ends_come_from_the_file_and_not_from_its_neighbours(tiny, tmp_path):
    tokens = [*tiny.metadata["tokenizer.ggml.tokens"]]
    tokens[1] = "<|end_of_text|>"
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eot_token_id": 7, "general.sampling.temp": 0.6}
    changes |= {"general.sampling.top_k": 20, "tokenizer.chat_template.tool_use": "tools\r\n{{ eos_token }}"}
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config", "quantize_config", "chat_template"):
        (tmp_path / f"{name}.json").write_text("another model's")
    (tmp_path / "chat_template.jinja").write_text("another model's")
    found = info(tiny.write(tmp_path / "m.gguf", changes))
    expected = "<|end_of_text|>[user] a time</s>[assistant]"
    assert found.renderer.render(Chat(HI)) == expected
    assert found.renderer.templates["tool_use"] == "tools\n{{ eos_token }}"
    assert (found.defaults.sampling, set(found.eos_token_ids)) == ({"temperature": 0.6, "top_k": 20}, {1, 2, 7})
    theirs = found.tokenizer.for_transformers()
    assert theirs.apply_chat_template(HI, tokenize=False, add_generation_prompt=True) == expected
    assert theirs.encode(TEXTS[1]) == found.tokenizer.encode(TEXTS[1], add_special_tokens=True)
