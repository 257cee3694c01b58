import json

from llguidance import grammar_from

from firstlight.config.guidance import load_grammar_tokenizer, new_matcher
from tests.support.checkpoints import edit_json, write_tokenizer
from tests.support.engine import grammar_config


def test_the_tokenizer_that_checks_grammars_keeps_the_ids_of_special_tokens(tiny_llama, tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_bytes((tiny_llama / "config.json").read_bytes())
    path = tmp_path / "tokenizer.json"
    stored = json.loads(path.read_text())
    last = len(stored["model"]["vocab"])
    added = stored["added_tokens"][0] | {"id": last, "content": "CALL"}
    edit_json(path, added_tokens=[*stored["added_tokens"], added])
    config = grammar_config(tmp_path, load_format="dummy")
    whole, letters = load_grammar_tokenizer(config), load_grammar_tokenizer(config, letters_only=True)

    ids = range(whole.vocab_size)
    assert list(filter(letters.is_special_token, ids)) == list(filter(whole.is_special_token, ids))
    assert letters.tokenize_str("CALL", parse_special=True)[-1] == last
    word = max(stored["model"]["vocab"].values())
    assert (len(whole.decode_bytes([word])) > 1, letters.decode_bytes([word])) == (True, b"")
    assert any(new_matcher(letters, grammar_from("regex", "é+")).compute_bitmask())
