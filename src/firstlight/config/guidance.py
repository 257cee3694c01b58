"""How llguidance is set up, alike for the front, which checks grammars, and the engine, which follows them."""

from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from firstlight.config.engine_config import EngineConfig
from firstlight.config.gguf.header import is_gguf
from firstlight.config.gguf.parts import Gguf
from firstlight.config.gguf.tokenizer import read_tokenizer_json
from firstlight.config.text_files import read_text
from firstlight.exceptions import ValidationError


def load_grammar_tokenizer(config: EngineConfig) -> LLTokenizer:
    vocabulary = config.vocabulary
    if vocabulary.tokenizer_file is None:
        raise ValidationError("structured output needs a tokenizer, and `--skip-tokenizer-init` is set")
    path = Path(vocabulary.tokenizer_file)
    text = read_tokenizer_json(Gguf(path.parent, path.name)) if is_gguf(path) else read_text(path)
    if not vocabulary.eos_token_ids:
        raise ValidationError("output cannot be constrained: the model names no end-of-sequence token")
    try:
        return LLTokenizer(text, max(config.spec.vocab_size, vocabulary.size), list(vocabulary.eos_token_ids))
    except ValueError as error:
        raise ValidationError(f"output cannot be constrained with this model's tokenizer: {error}") from None


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """A fault in the grammar leaves the matcher in its error state."""
    # The defaults stop at an object with about 500 optional properties. These allow ten times that.
    limits = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
