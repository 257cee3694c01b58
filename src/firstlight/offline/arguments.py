"""The engine's options as one object, as vLLM's `EngineArgs` has them."""

import argparse
from dataclasses import field, make_dataclass
from typing import TYPE_CHECKING, Any, Self

from firstlight.config.catalogue import FOR_LLM, check_llm_keywords
from firstlight.config.declare import Option, flag
from firstlight.exceptions import OptionError
from firstlight.readers import Boolean, ListOf

if TYPE_CHECKING:

    class _Fields:
        def __init__(self, **options: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...
else:
    _Fields = make_dataclass("_Fields", [(name, Any, field(default=None)) for name in FOR_LLM], repr=False)


class EngineArgs(_Fields):
    """A dataclass with a field for each keyword of `LLM`. None stands for the default."""

    def __init__(self, model: str | None = None, **options: Any) -> None:
        check_llm_keywords(options)
        super().__init__(model=model, **options)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in options_of(self).items() if not FOR_LLM[name].secret)
        return f"{type(self).__name__}({', '.join(shown)})"

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds a flag for each option. One that is not given parses as None."""
        group = parser.add_argument_group("engine")
        for name, declared in FOR_LLM.items():
            spellings = [*filter(None, [declared.short]), flag(name)]
            group.add_argument(*spellings, help=declared.help.replace("%", "%%") or argparse.SUPPRESS, **_how(declared))
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{name: value for name, value in vars(args).items() if name in FOR_LLM})


class AsyncEngineArgs(EngineArgs):
    pass


def options_of(arguments: EngineArgs) -> dict[str, Any]:
    if not isinstance(arguments, EngineArgs):
        raise OptionError(f"`engine_args` must be EngineArgs, not {type(arguments).__name__}")
    return {name: value for name, value in vars(arguments).items() if value is not None or name == "model"}


def _how(declared: Option) -> dict[str, Any]:
    shape = declared.shape
    if isinstance(shape, Boolean):
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(shape, ListOf):
        return {"nargs": "+"}

    def parse(text: str) -> Any:
        try:
            return declared.reader.parse(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be {declared.reader.expects}") from None

    return {"type": parse} | ({"nargs": "?", "const": True} if declared.bare else {})
