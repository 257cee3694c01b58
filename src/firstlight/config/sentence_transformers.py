"""Reads the files in which sentence-transformers says how a model's token vectors become one."""

from pathlib import Path, PurePath
from typing import NamedTuple

import msgspec

from firstlight.config.model_config import COUNT, ModelConfig
from firstlight.config.source import Source
from firstlight.config.text_files import read_json, read_text
from firstlight.exceptions import ModelError
from firstlight.log import logger, quote
from firstlight.readers import Boolean, ListOf, Text

_MODE_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class Recipe(NamedTuple):
    modes: list[str]  # by the library's names; none if it does not pool
    normalizes: bool
    max_length: int | None
    lower_case: bool
    activation: str | None  # of a cross-encoder, as the name of a class in torch


def has_pooling_module(source: Source) -> bool:
    return not source.gguf and "Pooling" in _read_modules(source.folder)


def read_recipe(source: Source) -> Recipe:
    if source.gguf:  # the files beside it are not its own
        return Recipe([], normalizes=False, max_length=None, lower_case=False, activation=None)
    folder = source.folder
    modules = _read_modules(folder)
    for kind in modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(
            f"modules.json has a {quote(kind)} module, which is not supported",
            note="Transformer, Pooling and Normalize are; without it the results would not be the model's",
            hint="choose a model that has no such module",
        )
    limits, own = _read(folder, "sentence_bert_config.json"), _read(folder, "config_sentence_transformers.json")
    if name := own.values.get("default_prompt_name"):
        logger.warning("the model's default prompt %s is not added: put it before each text", quote(name))
    return Recipe(
        modes=_read_modes(folder, modules["Pooling"]) if "Pooling" in modules else [],
        normalizes="Normalize" in modules,
        max_length=limits.get("max_seq_length", COUNT, None),
        lower_case=limits.get("do_lower_case", Boolean(), False),
        activation=own.get("activation_fn", Text(), None),
    )


def _read(folder: Path, name: str, *, optional: bool = True) -> ModelConfig:
    return ModelConfig(read_json(folder / name, optional=optional), name)


def _read_modules(folder: Path) -> dict[str, str]:
    """Their folders, by the name of their class."""
    if not (path := folder / "modules.json").exists():
        return {}
    try:
        modules = msgspec.json.decode(read_text(path), type=list[_Module])
    except (msgspec.DecodeError, RecursionError) as error:
        hint = "mend the file, or download it again"
        raise ModelError(f"{path} is no list of modules", note=str(error), hint=hint) from None
    return {module.type.rpartition(".")[2]: module.path for module in modules}


def _read_modes(folder: Path, path: str) -> list[str]:
    if PurePath(path).is_absolute() or ".." in PurePath(path).parts:
        raise ModelError(f"modules.json puts a module in {quote(path)}, outside the model's folder")
    config = _read(folder, str(PurePath(path, "config.json")), optional=False)
    flagged = [mode for key, mode in _MODE_FLAGS.items() if config.get(f"pooling_mode_{key}", Boolean(), False)]
    modes: list[str] = config.get("pooling_mode", ListOf(Text()), None) or flagged or ["mean"]
    return modes
