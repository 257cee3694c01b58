"""Builds the tokenizer that transformers would, from tokenizer.json and the files beside it, or from a GGUF file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from firstlight.config.gguf.parts import Gguf
from firstlight.config.gguf.tokenizer import read_tokenizer_config, read_tokenizer_json
from firstlight.config.text_files import read_json, read_text
from firstlight.exceptions import ModelError

_ADDED_TOKEN_TRAITS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_config(origin: Path | Gguf) -> dict[str, Any]:
    if isinstance(origin, Gguf):
        return read_tokenizer_config(origin)
    return read_json(origin / "tokenizer_config.json", optional=True)


def read_special_tokens(origin: Path | Gguf, config: Mapping[str, Any]) -> dict[str, str]:
    """By role, such as `eos_token`."""
    named = {} if isinstance(origin, Gguf) else read_json(origin / "special_tokens_map.json", optional=True)
    named |= {key: value for key, value in config.items() if value is not None}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and text and isinstance(text, str)}


def tokenizer_file(origin: Path | Gguf) -> Path:
    return origin.path if isinstance(origin, Gguf) else origin / "tokenizer.json"


def load_backend(origin: Path | Gguf, config: Mapping[str, Any], special_tokens: Iterable[str]) -> Any:
    path = tokenizer_file(origin)
    if isinstance(origin, Path) and not path.exists():
        raise ModelError(
            f"there is no tokenizer.json in {origin}",
            note="transformers writes one with `AutoTokenizer.from_pretrained(model).save_pretrained(folder)`",
            hint="pass `--tokenizer` a model that has one, or `--skip-tokenizer-init` to work in token ids",
        )
    text = read_tokenizer_json(origin) if isinstance(origin, Gguf) else read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(f"{path} is damaged", note=str(error), hint="download it again") from None
    backend.no_truncation()
    backend.no_padding()
    if config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
        _follow_llama_spacing(backend, config)
    try:
        _add_listed_tokens(backend, config.get("added_tokens_decoder") or {})
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(f"`added_tokens_decoder` is malformed in {path.parent}/tokenizer_config.json") from None
    unmarked = set(special_tokens) - {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([token for token in unmarked if backend.token_to_id(token) is not None])
    return backend


def _follow_llama_spacing(backend: Any, config: Mapping[str, Any]) -> None:
    """Older files put a space after every special token. The config says where one belongs."""
    if not getattr(backend.model, "byte_fallback", False):  # some byte-level tokenizers name this class too
        return
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _add_listed_tokens(backend: Any, listed: Mapping[str, Any]) -> None:
    """Some checkpoints list added tokens, or mark them as special, only in tokenizer_config.json."""
    entries = [entry for _, entry in sorted(listed.items(), key=lambda item: int(item[0]))]
    backend.add_tokens(
        [
            tokenizers.AddedToken(entry["content"], **{key: entry[key] for key in _ADDED_TOKEN_TRAITS if key in entry})
            for entry in entries
        ]
    )
