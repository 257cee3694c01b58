"""From a GGUF file's vocabulary to what tokenizer.json and tokenizer_config.json would say."""

from typing import Any, NamedTuple

import msgspec

from firstlight.config.gguf.header import damaged
from firstlight.config.gguf.parts import Gguf
from firstlight.exceptions import ModelError
from firstlight.log import quote
from firstlight.readers import Boolean, Integer, Text

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # the types of token
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one end of text, where generation_config.json lists several.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>")
_LONGEST_PIECE = 512  # SentencePiece's own limit
_SPACE = "\u2581"


class _Splitting(NamedTuple):
    """What the file records only by a name: how a byte-level tokenizer prepares a text for its merges."""

    pattern: str | None = None  # None: GPT-2's
    lone_digits: bool = False
    composes: bool = False  # to Unicode's NFC
    whole_words: bool = False  # a word that is in the vocabulary is taken without merges
    adds_bos: bool = False  # where the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _pattern(*choices: str) -> str:
    return "|".join([*choices, _BLANKS])


_LLAMA3 = _pattern(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*")
_QWEN2 = _pattern(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*")
_TEKKEN = _pattern(f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*")
_SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting(_LLAMA3, whole_words=True, adds_bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(_QWEN2, composes=True)),
    "tekken": _Splitting(_TEKKEN, whole_words=True, adds_bos=True),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting(lone_digits=True)),
    "gpt-2": _Splitting(),
}


def find_end_tokens(gguf: Gguf) -> list[int]:
    """It works for a tokenizer that is not supported too, since `--tokenizer` may stand in for that."""
    named = (gguf.get(f"{_KEY}{role}_token_id", Integer(-1), None) for role in ("eos", "eot", "eom"))
    ends = [token_id for token_id in named if token_id is not None]
    if _KEY + "tokens" in gguf.metadata:
        tokens, types = _read_tokens(gguf)
        ends += [index for index, kind in enumerate(types) if kind == _CONTROL and tokens[index] in _END_TOKENS]
    return ends


def read_tokenizer_config(gguf: Gguf) -> dict[str, Any]:
    tokens, _ = _read_tokens(gguf)
    config: dict[str, Any] = {role: tokens[index] for role, index in _read_roles(gguf, len(tokens)).items()}
    keys = (key for key in gguf.metadata if f"{key}.".startswith(f"{_TEMPLATE}.") and gguf.metadata[key])
    templates = {key[len(_TEMPLATE) + 1 :] or "default": gguf.get(key, Text()) for key in keys}
    listed = [{"name": name, "template": text.replace("\r\n", "\n")} for name, text in templates.items()]
    return config | {"chat_template": listed or None}


def read_tokenizer_json(gguf: Gguf) -> str:
    kind = gguf.get(_KEY + "model", Text(), "none")
    if kind not in ("gpt2", "llama"):
        raise _unsupported(gguf, f"the tokenizer model {quote(kind)}", "gpt2 (byte-level BPE), llama (SentencePiece)")
    tokens, types = _read_tokens(gguf)
    while tokens and (types[-1] == _UNUSED or tokens[-1] == f"[PAD{len(tokens) - 1}]"):  # the embedding's padding
        del tokens[-1], types[-1]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    if len(vocabulary) < len(tokens):
        twice = next(token for index, token in enumerate(tokens) if vocabulary[token] != index)
        raise damaged(gguf.name, f"its vocabulary has {quote(twice)} twice")
    roles = {role: (tokens[index], index) for role, index in _read_roles(gguf, len(tokens)).items()}
    if kind == "gpt2":
        splitting = _find_splitting(gguf)
        adds_bos, steps = splitting.adds_bos, _byte_level(gguf, splitting)
    else:
        adds_bos, steps = True, _sentencepiece(gguf, vocabulary, types, roles.get("unk_token"))
    first = roles.get("bos_token") if gguf.get(_KEY + "add_bos_token", Boolean(), adds_bos) else None
    last = roles.get("eos_token") if gguf.get(_KEY + "add_eos_token", Boolean(), False) else None
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": tokens[index], "special": kind != _USER_DEFINED, **exact}
        for index, kind in enumerate(types)
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    steps["model"] |= {"type": "BPE", "vocab": vocabulary}
    described = {"version": "1.0", "added_tokens": added, "post_processor": _framing(first, last), **steps}
    return msgspec.json.encode(described).decode()


def _unsupported(gguf: Gguf, what: str, supported: str) -> ModelError:
    return ModelError(
        f"{gguf.name} has {what}, which is not supported",
        note=f"a guess would give wrong token ids; the supported are {supported}",
        hint="pass `--tokenizer` the model that the file was converted from",
    )


def _read_tokens(gguf: Gguf) -> tuple[list[str], list[int]]:
    tokens = gguf.items(_KEY + "tokens", str)
    if _KEY + "token_type" not in gguf.metadata:
        return tokens, [_NORMAL] * len(tokens)
    return tokens, gguf.items(_KEY + "token_type", int, len(tokens))


def _read_roles(gguf: Gguf, count: int) -> dict[str, int]:
    """An id outside the vocabulary is how some converters say that there is no such token."""
    usual = {"unknown": 0, "bos": 1, "eos": 2} if gguf.metadata.get(_KEY + "model") == "llama" else {}
    ids = {role: gguf.get(f"{_KEY}{name}_token_id", Integer(-1), usual.get(name, -1)) for role, name in _ROLES.items()}
    return {role: index for role, index in ids.items() if 0 <= index < count}


def _find_splitting(gguf: Gguf) -> _Splitting:
    name = gguf.get(_KEY + "pre", Text(), None)
    if name not in _SPLITTINGS:
        what = f"the pre-tokenizer {quote(name)}" if name else "a byte-level tokenizer that names no pre-tokenizer"
        raise _unsupported(gguf, what, ", ".join(_SPLITTINGS))
    return _SPLITTINGS[name]


def _byte_level(gguf: Gguf, splitting: _Splitting) -> dict[str, Any]:
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps: list[dict[str, Any]] = [{"type": "Digits", "individual_digits": True}] * splitting.lone_digits
    if splitting.pattern:
        steps += [{"type": "Split", "pattern": {"Regex": splitting.pattern}, "behavior": "Isolated", "invert": False}]
    steps += [to_bytes | {"use_regex": splitting.pattern is None}]
    return {
        "normalizer": {"type": "NFC"} if splitting.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": to_bytes,
        "model": {"merges": gguf.items(_KEY + "merges", str), "ignore_merges": splitting.whole_words},
    }


def _sentencepiece(
    gguf: Gguf, vocabulary: dict[str, int], types: list[int], unknown: tuple[str, int] | None
) -> dict[str, Any]:
    """SentencePiece joins the two neighbours whose union scores highest, so every cut of a piece is a merge."""
    tokens = list(vocabulary)
    scores = gguf.items(_KEY + "scores", float)[: len(tokens)]
    if len(scores) < len(tokens) or any(len(token) > _LONGEST_PIECE for token in tokens):
        raise damaged(gguf.name, f"its vocabulary lacks scores, or has a piece of over {_LONGEST_PIECE} characters")
    pieces = {token: index for token, index in vocabulary.items() if types[index] == _NORMAL}
    merges = []
    for piece in sorted(pieces, key=lambda piece: -scores[pieces[piece]]):
        cuts = [
            (piece[:at], piece[at:]) for at in range(1, len(piece)) if piece[:at] in pieces and piece[at:] in pieces
        ]
        merges += sorted(cuts, key=lambda cut: (pieces[cut[0]], pieces[cut[1]]))
    adds_space = gguf.get(_KEY + "add_space_prefix", Boolean(), True)
    spacing = {"replacement": _SPACE, "prepend_scheme": "first" if adds_space else "never", "split": False}
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", **spacing},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": unknown and unknown[0]},
    }


def _framing(first: tuple[str, int] | None, last: tuple[str, int] | None) -> dict[str, Any] | None:
    """The step that puts these tokens around a text."""
    if not (first or last):
        return None

    def framed(sequence: str) -> list[dict[str, Any]]:
        before, after = ([{"SpecialToken": {"id": token[0], "type_id": 0}}] if token else [] for token in (first, last))
        return [*before, {"Sequence": {"id": sequence, "type_id": 0}}, *after]

    tokens = {text: {"id": text, "ids": [index], "tokens": [text]} for text, index in filter(None, (first, last))}
    return {
        "type": "TemplateProcessing",
        "single": framed("A"),
        "pair": framed("A") + framed("B"),
        "special_tokens": tokens,
    }
