"""How llguidance is set up, alike for the front, which checks grammars, and the engine, which follows them."""

from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Raw, json

from firstlight.config.engine_config import EngineConfig
from firstlight.config.gguf.header import is_gguf
from firstlight.config.gguf.parts import Gguf
from firstlight.config.gguf.tokenizer import read_tokenizer_json
from firstlight.config.text_files import read_text
from firstlight.exceptions import ValidationError


def load_grammar_tokenizer(config: EngineConfig, *, letters_only: bool = False) -> LLTokenizer:
    """Building a whole one holds the GIL for seconds. To check a grammar, letters and special tokens are enough."""
    vocabulary = config.vocabulary
    if vocabulary.tokenizer_file is None:
        raise ValidationError("structured output needs a tokenizer, and `--skip-tokenizer-init` is set")
    path = Path(vocabulary.tokenizer_file)
    text = read_tokenizer_json(Gguf(path.parent, path.name)) if is_gguf(path) else read_text(path)
    if not vocabulary.eos_token_ids:
        raise ValidationError("output cannot be constrained: the model names no end-of-sequence token")
    try:
        text, slices = (_without_words(text), list[str]()) if letters_only else (text, None)
        return LLTokenizer(text, max(config.spec.vocab_size, vocabulary.size), list(vocabulary.eos_token_ids), slices)
    except ValueError as error:
        raise ValidationError(f"output cannot be constrained with this model's tokenizer: {error}") from None


def _without_words(text: str) -> str:
    """A tokenizer.json that spells all letter by letter. The tokens that are left keep their ids."""
    tokenizer = json.decode(text, type=dict[str, Raw])
    model: dict[str, Any] = json.decode(tokenizer.get("model", b"{}"), type=dict[str, Raw])
    if "merges" not in model or "vocab" not in model:
        return text
    vocab = {piece: token_id for piece, token_id in json.decode(model["vocab"]).items() if _is_letter(piece)}
    vocab |= {each["content"]: each["id"] for each in json.decode(tokenizer.get("added_tokens", b"[]"))}
    return json.encode({**tokenizer, "model": model | {"vocab": vocab, "merges": []}}).decode()


def _is_letter(piece: str) -> bool:
    """Or a name, as of a byte or a special token."""
    return len(piece) <= 1 or piece[0] + piece[-1] in ("<>", "[]")


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """A fault in the grammar leaves the matcher in its error state."""
    # The defaults stop at an object with about 500 optional properties. These allow ten times that.
    limits = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
