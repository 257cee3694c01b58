"""How llguidance is set up, alike for the front, which checks grammars, and the engine, which follows them."""

from collections.abc import Collection
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Raw, json

from firstlight.config.engine_config import EngineConfig
from firstlight.config.gguf.header import is_gguf
from firstlight.config.gguf.parts import Gguf
from firstlight.config.gguf.tokenizer import read_tokenizer_json
from firstlight.config.text_files import read_text
from firstlight.exceptions import ValidationError


def load_grammar_tokenizer(config: EngineConfig) -> LLTokenizer:
    return _build(config, _read(config), list(config.vocabulary.eos_token_ids))


class GrammarChecker:
    """Finds a grammar's faults with only the letters and the special tokens of the vocabulary.

    A whole tokenizer is large, and building one holds the GIL for seconds.
    """

    def __init__(self, config: EngineConfig) -> None:
        eos = config.vocabulary.eos_token_ids
        text, self._true_ids = _without_words(_read(config), keep=eos)
        own_ids = {true: own for own, true in enumerate(self._true_ids)}
        self._tokenizer = _build(config, text, [own_ids.get(each, each) for each in eos], slices=[])

    def find_fault(self, grammar: str) -> str | None:
        matcher = new_matcher(self._tokenizer, grammar)
        matcher.compute_bitmask()  # some faults show only when the first token is asked for
        return matcher.get_error()[:500].strip() if matcher.is_error() else None

    def special_id(self, text: str) -> int | None:
        ids = self._tokenizer.tokenize_bytes(text.encode(errors="replace"), parse_special=True)
        if len(ids) != 1 or not self._tokenizer.is_special_token(ids[0]):
            return None
        return self._true_ids[ids[0]] if ids[0] < len(self._true_ids) else ids[0]


def _read(config: EngineConfig) -> str:
    vocabulary = config.vocabulary
    if vocabulary.tokenizer_file is None:
        raise ValidationError("structured output needs a tokenizer, and `--skip-tokenizer-init` is set")
    if not vocabulary.eos_token_ids:
        raise ValidationError("output cannot be constrained: the model names no end-of-sequence token")
    path = Path(vocabulary.tokenizer_file)
    return read_tokenizer_json(Gguf(path.parent, path.name)) if is_gguf(path) else read_text(path)


def _build(config: EngineConfig, text: str, eos: list[int], slices: list[str] | None = None) -> LLTokenizer:
    try:
        return LLTokenizer(text, max(config.spec.vocab_size, config.vocabulary.size), eos, slices)
    except ValueError as error:
        raise ValidationError(f"output cannot be constrained with this model's tokenizer: {error}") from None


def _without_words(text: str, keep: Collection[int]) -> tuple[str, list[int]]:
    """A BPE tokenizer.json that spells letter by letter, and its tokens' former ids. Any other is left as it is.

    The tokens are numbered anew, since llguidance loses those that lie behind a gap.
    """
    tokenizer = json.decode(text, type=dict[str, Raw])
    model = json.decode(tokenizer["model"], type=dict[str, Raw])
    if "merges" not in model:
        return text, []
    added = json.decode(tokenizer.get("added_tokens", b"[]"))
    pieces = {true: piece for piece, true in json.decode(model["vocab"]).items() if _is_letter(piece) or true in keep}
    pieces |= {each["id"]: each["content"] for each in added}
    true_ids = sorted(pieces)
    vocab = {pieces[true]: own for own, true in enumerate(true_ids)}
    smaller = {
        "model": {**model, "vocab": vocab, "merges": []},
        "added_tokens": [each | {"id": vocab[each["content"]]} for each in added],
    }
    return json.encode({**tokenizer, **smaller}).decode(), true_ids


def _is_letter(piece: str) -> bool:
    """Or a name, as of a byte or a special token."""
    return len(piece) <= 1 or piece[0] + piece[-1] in ("<>", "[]")


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """A fault in the grammar leaves the matcher in its error state."""
    # The defaults stop at an object with about 500 optional properties. These allow ten times that.
    limits = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
