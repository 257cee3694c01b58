import json
from collections import Counter

import pytest

from firstlight.bench.datasets import Dataset
from firstlight.bench.options import DatasetOptions
from firstlight.bench.wording import Ids, TokenizedWords, Words
from firstlight.exceptions import OptionError
from firstlight.frontend.tokenizer import Tokenizer


def samples(wording=None, **options):
    return Dataset(DatasetOptions(**options)).samples(wording or Words())


@pytest.fixture
def from_file(tmp_path):
    def read(name, data, **options):
        (tmp_path / "data").write_bytes(data if isinstance(data, bytes) else data.encode())
        return samples(dataset_name=name, dataset_path=tmp_path / "data", disable_shuffle=True, **options)

    return read


def test_random_lengths_fill_their_range_behind_the_prefix_and_follow_the_seed():
    options = {"num_prompts": 200, "input_len": 10, "output_len": 4, "random_range_ratio": 0.5, "random_prefix_len": 3}
    made = samples(Ids(999), **options)
    assert {len(each.prompt) for each in made} == set(range(8, 19))
    assert {each.num_output_tokens for each in made} == set(range(2, 7))
    assert len({tuple(each.prompt[:3]) for each in made}) == 1
    assert made == samples(Ids(999), **options) != samples(Ids(999), seed=1, **options)
    with pytest.raises(OptionError, match="below 1"):
        samples(random_range_ratio=1)


def test_repeated_prefixes_are_shared_evenly():
    made = samples(Ids(999), dataset_name="prefix_repetition", num_prompts=7, prefix_repetition_num_prefixes=3)
    assert sorted(Counter(tuple(each.prompt[:256]) for each in made).values()) == [2, 2, 3]
    assert len({tuple(each.prompt[256:]) for each in made}) == 7


def test_sharegpt_takes_the_first_turns_that_are_within_bounds(from_file):
    chats = [["a " * 5, "b " * 6, "c"], ["short", "b " * 6], ["a " * 5, "short"], ["a " * 1025, "b " * 6], ["alone"]]
    data = json.dumps([{"conversations": [{"from": "x", "value": text} for text in chat]} for chat in chats] + [{}])
    assert from_file("sharegpt", data, num_prompts=3) == [("a " * 5, 5, 6)] * 3
    assert from_file("sharegpt", data, no_oversample=True, sharegpt_output_len=2) == [("a " * 5, 5, 2)] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_custom_lines_read_alike_however_they_were_saved(from_file, encoding):
    data = '\r\n{"prompt": "a\u2028b", "output_tokens": 3}\r\n \r\n{"prompt": "é", "output_tokens": "4"}'
    made = from_file("custom", data.encode(encoding), custom_output_len=-1, no_oversample=True)
    assert made == [("a\u2028b", 2, 3), ("é", 1, 4)]


def test_custom_prompts_get_the_chat_template_unless_that_is_skipped(from_file, tiny_llama):
    options = {"wording": TokenizedWords(Tokenizer(tiny_llama)), "num_prompts": 1}
    assert from_file("custom", '{"prompt": "a"}', **options)[0].prompt == "<s>[user] a</s>[assistant]"
    assert from_file("custom", '{"prompt": "a"}', skip_chat_template=True, **options)[0].prompt == "a"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ('{"prompt": "a"}\n\n{"text": "b"}', "(?s)line 3 of .*`prompt`"),
        ('{"prompt": "a"', "line 1 of"),
        ('{"prompt": "a"}', "prompt 1 of .* has no `output_tokens`"),
        (b"a\xffb", "is not text"),
        ("\n", "has no prompt"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(from_file, data, words):
    with pytest.raises(OptionError, match=words):
        from_file("custom", data, custom_output_len=-1)
