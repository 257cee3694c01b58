"""Text to token ids, and each token id to its exact bytes."""

import json
import re
import threading
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import nullcontext
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import tokenizers

from firstlight.config.engine_config import Vocabulary
from firstlight.config.gguf.parts import Gguf
from firstlight.exceptions import FirstlightError, ValidationError
from firstlight.extras import how_to_install
from firstlight.frontend.tokenizer_files import load_backend, read_config, read_special_tokens, tokenizer_file

# A Unicode non-character. Put inside a special token, it hides it, and is dropped before the text is split.
ESCAPE = "\ufdd0"
# The library takes over 100 bytes a token, and ends the process when it cannot have them. So a text of more
# characters than this is measured in pieces first, and only one is tokenized at a time.
_PIECE = 2**18
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, origin: Path | Gguf, *, escapes: bool = False, marks: Collection[str] = ()) -> None:
        """`origin` is a folder or a GGUF file. `marks` are the texts that stand for media."""
        self.origin = origin
        self.config = read_config(origin)
        self.special_tokens = read_special_tokens(origin, self.config)
        self._backend = load_backend(origin, self.config, self.special_tokens.values())
        self._added = self._backend.get_added_tokens_decoder()
        self.bos_token_id = self._named_id("bos_token")
        self.eos_token_id = self._named_id("eos_token")
        decoder = self._backend.decoder
        self._decoder_types = set(_types(json.loads(decoder.__getstate__()))) if decoder else set()
        self._long_texts = threading.Lock()
        self._bytes: dict[int, bytes] = {}
        self._escapable = _starts_of([each.content for each in self._added.values() if escapes and each.special])
        self._marks = _starts_of(marks)
        if self._escapable or self._marks:
            steps = [tokenizers.pre_tokenizers.Split(ESCAPE, "removed"), self._backend.pre_tokenizer]
            self._backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
                [step for step in steps if step is not None]
            )

    @property
    def vocabulary(self) -> Vocabulary:
        length = self.config.get("model_max_length")
        return Vocabulary(
            size=max(self._backend.get_vocab_size(False), max(self._added, default=-1) + 1),
            eos_token_ids=() if self.eos_token_id is None else (self.eos_token_id,),
            max_length=int(length) if isinstance(length, int | float) and 1 <= length < 2**31 else None,
            tokenizer_file=str(tokenizer_file(self.origin)),
        )

    @cached_property
    def longest_token(self) -> int:
        """In characters. A text has at least its length over this many tokens."""
        return max(map(len, self._backend.get_vocab()))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        _check_is_unicode(text)
        with self._long_texts if len(text) > _PIECE else nullcontext():
            # The batch form lets other threads run meanwhile.
            ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def length_with(self, text: str, num_tokens: int, *, from_end: bool) -> int | None:
        """So many of the text's characters hold well over `num_tokens`. None if that takes nearly all of them."""
        _check_is_unicode(text)
        count = 0
        for length in range(_PIECE, len(text), _PIECE):
            start = len(text) - length if from_end else length - _PIECE
            count += len(self.encode(text[start : start + _PIECE], add_special_tokens=False))
            if count > 2 * num_tokens + 1024:  # the cuts add a few
                return length
        return None

    def layout(self, num_texts: int) -> list[tuple[int | None, int, int]]:
        """Of an example of one or two texts. For each token: its text or None for a special one, its id, its type."""
        encoding = self._backend.encode(*["a"] * num_texts)
        return list(zip(encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True))

    def count_before(self, text: str, offsets: Iterable[int], *, add_special_tokens: bool) -> list[int]:
        """For each character offset, how many of the text's tokens lie wholly before it."""
        encoding = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

        def end(token: int) -> int:
            return (encoding.token_to_chars(token) or (0, 0))[1]

        return [bisect_right(range(len(encoding)), offset, key=end) for offset in offsets]

    def escape(self, text: str) -> str:
        """With `escapes` set: the text, changed so that `encode` finds no special token in it."""
        return self._escapable.sub(rf"\1{ESCAPE}", text) if self._escapable else text

    def escape_marks(self, text: str) -> str:
        """The text, changed so that nothing in it stands for media."""
        return self._marks.sub(rf"\1{ESCAPE}", text) if self._marks else text

    def token_id(self, piece: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(piece)
        return token_id

    def piece(self, token_id: int) -> str:
        """As the vocabulary spells it."""
        return self._backend.id_to_token(token_id) or ""

    def for_transformers(self) -> Any:
        try:
            transformers = import_module("transformers")
        except ImportError:
            raise FirstlightError("`get_tokenizer` needs transformers", hint=how_to_install("transformers")) from None
        if isinstance(self.origin, Path):
            return transformers.AutoTokenizer.from_pretrained(self.origin, trust_remote_code=False)
        backend = load_backend(self.origin, self.config, self.special_tokens.values())
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **self.config)

    def is_special(self, token_id: int) -> bool:
        return token_id in self._added and self._added[token_id].special

    def added_content(self, token_id: int) -> str | None:
        return self._added[token_id].content if token_id in self._added else None

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._find_bytes(token_id)
        return self._bytes[token_id]

    def opening_bytes(self, token_id: int) -> bytes:
        """What the token gives at the start of a text, where SentencePiece drops a leading space."""
        data = self.token_bytes(token_id)
        if not data.startswith(b" "):
            return data
        kept = self._backend.decode([token_id], skip_special_tokens=False).startswith(data.decode(errors="replace"))
        return data if kept else data[1:]

    def _find_bytes(self, token_id: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:  # padding in the model's vocabulary
            return b""
        if "ByteLevel" in self._decoder_types:
            if token_id in self._added or not all(character in _BYTE_OF_CHARACTER for character in piece):
                return piece.encode()
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if "ByteFallback" in self._decoder_types and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        decoder = self._backend.decoder
        text: str = decoder.decode(["a", piece]) if decoder else f"a {piece}"
        return text[1:].encode()

    def _named_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self.special_tokens[name]) if name in self.special_tokens else None


def _check_is_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValidationError(f"the text has half of a surrogate pair at character {error.start}") from None


def _starts_of(texts: Collection[str]) -> re.Pattern[str] | None:
    """Matches the first character of each."""
    return re.compile(f"(?={'|'.join(map(re.escape, texts))})(.)", re.DOTALL) if texts else None


def _types(decoder: dict[str, Any]) -> Iterator[str]:
    yield decoder["type"]
    for part in decoder.get("decoders", ()):
        yield from _types(part)
