"""Decides, for one chat request, how tool calls are constrained and read."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from firstlight.config.server_options import ServerOptions
from firstlight.exceptions import OptionError, ValidationError
from firstlight.frontend.grammars import Grammars
from firstlight.frontend.model_info import ModelInfo, check_parser_name
from firstlight.frontend.parsers import REQUIRED_CALLS, TOOL_FORMATS, ToolFormat, detect_tool_format, named_call
from firstlight.log import quote
from firstlight.sampling_params import StructuredOutputsParams
from firstlight.server.wire import Json

MAX_TOOLS = 1024
_WITH_GRAMMAR = [name for name, tool_format in TOOL_FORMATS.items() if tool_format.syntax]
_ANY_ARGUMENTS = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(msgspec.Struct):
    name: str
    parameters: Json | None = None
    strict: bool | None = None

    @property
    def schema(self) -> Json:
        return _ANY_ARGUMENTS | self.parameters if self.parameters else _NO_ARGUMENTS


class Tool(msgspec.Struct):
    """A tool as it is checked. The template gets it as it was sent."""

    function: Function
    type: Literal["function"] = "function"


ToolChoice = Literal["none", "auto", "required"] | Tool


@dataclass(frozen=True)
class ToolUse:
    format: ToolFormat | None = None
    grammar: str | None = None
    forced: bool = False  # the whole answer is calls
    in_prompt: bool = True


class ToolPolicy:
    def __init__(self, options: ServerOptions, info: ModelInfo) -> None:
        self._options = options
        check_parser_name("tool_call_parser", options.tool_call_parser, TOOL_FORMATS)
        asked = "none" if options.enable_auto_tool_choice is False else options.tool_call_parser
        self._parser = info.choose_parser("tool_call_parser", asked, detect_tool_format)
        if self._parser is None and options.enable_auto_tool_choice:
            raise OptionError(
                "`--enable-auto-tool-choice` needs a parser, and the chat template shows no known way to call tools",
                hint=f"pass `--tool-call-parser` with one of {', '.join(TOOL_FORMATS)}",
            )
        if options.tool_strict_level in ("function", "parameter") and self._parser not in _WITH_GRAMMAR:
            raise OptionError(
                f"`--tool-strict-level {options.tool_strict_level}` needs a tool parser that has a grammar",
                note=f"those are {', '.join(_WITH_GRAMMAR)}",
            )

    def plan(
        self,
        tools: list[Json] | None,
        choice: ToolChoice | None,
        answer: tuple[StructuredOutputsParams, str] | None,
        grammars: Grammars,
        *,
        parallel: bool,
    ) -> ToolUse:
        """`answer` is the form that a reply in text must take, and the field that asks for it."""
        # Built first, so that a bad form is refused even where a forced call leaves no text.
        answer_grammar = grammars.for_params(*answer) if answer else None
        functions = _functions(tools)
        choice = choice or ("auto" if functions else "none")
        if choice == "none":
            return ToolUse(grammar=answer_grammar, in_prompt=not self._options.exclude_tools_when_tool_choice_none)
        if not functions:
            raise ValidationError('`tool_choice` must be "none" when there are no `tools`', param="tool_choice")
        if isinstance(choice, Tool):
            name = choice.function.name
            if name not in functions:
                raise ValidationError(
                    f"`tool_choice` names {quote(name)}, which is not in `tools`", param="tool_choice"
                )
            return ToolUse(named_call(name), grammars.for_arguments(functions[name].schema), forced=True)
        if choice == "required":
            schemas = {name: function.schema for name, function in functions.items()}
            return ToolUse(REQUIRED_CALLS, grammars.for_calls(schemas, several=parallel), forced=True)
        if self._parser is None:
            raise ValidationError(
                '`tool_choice` is "auto", and the server has no parser for this model\'s tool calls',
                param="tool_choice",
                hint='start it with `--tool-call-parser`, or use "required" or a named tool, which need none',
            )
        tool_format, strict = TOOL_FORMATS[self._parser], self._strict_schemas(functions)
        if answer is None:
            if strict is None:
                return ToolUse(tool_format)
            if tool_format.syntax is None:
                raise ValidationError(
                    f'`strict` tools cannot be enforced under `tool_choice: "auto"` with the {self._parser} parser',
                    param="tools",
                    hint='drop `strict`, use "required", or start the server with `--tool-strict-level off`',
                )
            return ToolUse(tool_format, grammars.for_tagged_calls(strict, tool_format.syntax))
        if tool_format.syntax is None or not answer[0].is_json:
            raise ValidationError(
                f'`{answer[1]}` leaves no room for the calls that `tool_choice: "auto"` allows',
                param=answer[1],
                note=f"only a JSON answer can go with them, and only with the parsers {', '.join(_WITH_GRAMMAR)}",
                hint='set `tool_choice` to "none" or "required"',
            )
        schemas = strict or dict.fromkeys(functions, _ANY_ARGUMENTS)
        return ToolUse(tool_format, grammars.for_calls_or_json(schemas, tool_format.syntax, *answer))

    def _strict_schemas(self, functions: dict[str, Function]) -> dict[str, Json] | None:
        level = self._options.tool_strict_level
        if level == "off" or (level == "auto" and not any(function.strict for function in functions.values())):
            return None
        return {
            name: function.schema if function.strict or level == "parameter" else _ANY_ARGUMENTS
            for name, function in functions.items()
        }


def _functions(tools: list[Any] | None) -> dict[str, Function]:
    if tools is None:
        return {}
    if not 1 <= len(tools) <= MAX_TOOLS:
        raise ValidationError(f"`tools` must have 1 to {MAX_TOOLS} items, not {len(tools)}", param="tools")
    try:
        functions = [tool.function for tool in msgspec.convert(tools, list[Tool])]
    except msgspec.ValidationError as error:
        raise ValidationError(f"`tools` is malformed: {error}", param="tools") from None
    if not all(function.name for function in functions):
        raise ValidationError("a function in `tools` has an empty name", param="tools")
    return {function.name: function for function in functions}
