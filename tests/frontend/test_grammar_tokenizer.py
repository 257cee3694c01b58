import json

from llguidance import grammar_from

from firstlight.config.guidance import GrammarChecker
from tests.support.checkpoints import edit_json, write_tokenizer
from tests.support.engine import grammar_config


def test_the_checker_knows_a_special_token_behind_the_words_that_it_drops(tiny_llama, tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_bytes((tiny_llama / "config.json").read_bytes())
    path = tmp_path / "tokenizer.json"
    stored = json.loads(path.read_text())
    last = len(stored["model"]["vocab"])
    added = stored["added_tokens"][0] | {"id": last, "content": "<call>"}
    edit_json(path, added_tokens=[*stored["added_tokens"], added])
    checker = GrammarChecker(grammar_config(tmp_path, load_format="dummy"))

    assert list(map(checker.special_id, ["<call>", "<s>", "<other>", "a"])) == [last, 1, None, None]
    for rule in ("<call> /é+/", f'<[{last}]> "upon"', '"once upon" <call>'):
        assert checker.find_fault(grammar_from("lark", f"start: {rule}")) is None
    for rule in ("<other>", "<[333]>"):
        assert checker.find_fault(grammar_from("lark", f"start: {rule}"))
