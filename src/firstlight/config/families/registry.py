"""The model families, by the name under `architectures` in config.json: ours, and those that plugins add."""

import functools
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from importlib.metadata import entry_points
from pkgutil import iter_modules
from typing import Any

from msgspec import structs

from firstlight.config.declare import suggest
from firstlight.config.families.family import Family
from firstlight.config.model_config import ModelConfig
from firstlight.config.spec import ModelSpec
from firstlight.exceptions import ModelError, OptionError
from firstlight.log import logger, printable, quote

PLUGIN_GROUP = "firstlight.plugins"
_registered: dict[str, Family] = {}


class ModelRegistry:
    """Adds architectures. docs/plugins.md shows how."""

    @staticmethod
    def register_model(
        model_arch: str,
        model_cls: str | type,
        *,
        like: str = "LlamaForCausalLM",
        adapt_config: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        rename: Callable[[str], str | None] | None = None,
    ) -> None:
        """config.json, after `adapt_config`, and tensor names, after `rename`, are read as those of `like` are."""
        name = model_cls if isinstance(model_cls, str) else f"{model_cls.__module__}:{model_cls.__qualname__}"
        module, _, attribute = name.partition(":")
        if module == "__main__" or not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
            raise OptionError(
                f"the engine process cannot import the model class {quote(name)}",
                hint="put the class at the top level of a module of its own, and pass 'module:Class'",
            )
        if (base := _built_in().get(like)) is None:
            raise OptionError(f"`like` is {quote(like)}, which is no built-in family", hint=suggest(like, _built_in()))

        def read_spec(config: ModelConfig) -> ModelSpec:
            try:
                values = (adapt_config or dict)(dict(config.values))
            except Exception as error:
                raise ModelError(f"the plugin for {model_arch} refuses config.json", note=repr(error)) from error
            return structs.replace(base.read_spec(ModelConfig(values)), settings=values)

        def rename_both(tensor: str, spec: ModelSpec) -> str | None:
            renamed = rename(tensor) if rename else tensor
            return renamed and base.rename(renamed, spec)

        _registered[model_arch] = replace(
            base, read_spec=read_spec, model_class=name, rename=rename_both, read_encoder=None
        )

    @staticmethod
    def get_supported_archs() -> list[str]:
        return list(families())


def families() -> dict[str, Family]:
    _load_plugins()
    return _built_in() | _registered


@functools.cache
def _built_in() -> dict[str, Family]:
    """Any module of this package may have a table named `FAMILIES`."""
    found: dict[str, Family] = {}
    for module in iter_modules(import_module(__package__).__path__, f"{__package__}."):
        table = getattr(import_module(module.name), "FAMILIES", {})
        assert found.keys().isdisjoint(table), f"{module.name} claims an architecture that has a family"
        found |= table
    return dict(sorted(found.items()))


@functools.cache
def _load_plugins() -> None:
    by_program = _registered.copy()
    for entry in entry_points(group=PLUGIN_GROUP):
        before = _registered.copy()
        try:
            entry.load()()
        except (Exception, SystemExit) as error:
            _registered.clear()
            _registered.update(before)
            reason = printable(f"{type(error).__name__}: {error}")[:300]
            logger.warning("the plugin %s (%s) is broken, and is skipped: %s", quote(entry.name), entry.value, reason)
    _registered.update(by_program)
