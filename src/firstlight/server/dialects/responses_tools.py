"""The Responses protocol's kinds of tools, as the plain functions that a chat template knows."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct

from firstlight.exceptions import ValidationError
from firstlight.log import logger, quote
from firstlight.server import tools
from firstlight.server.dialects.conversation import function
from firstlight.server.wire import Json

CUSTOM_KEY = "input"  # a custom tool takes free text, and so is a function of this one string
_CUSTOM_SCHEMA = {"type": "object", "properties": {CUSTOM_KEY: {"type": "string"}}, "required": [CUSTOM_KEY]}
# Tools that OpenAI runs, and that agents offer unasked. A model can do without them.
_OPTIONAL = ("web_search", "web_search_preview", "image_generation", "tool_search")


class FunctionTool(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class CustomFormat(Struct):
    syntax: str = ""
    definition: str = ""


class CustomTool(Struct, tag="custom"):
    name: str
    description: str | None = None
    format: CustomFormat | None = None


class Namespace(Struct, tag="namespace"):
    name: str
    tools: list[FunctionTool | CustomTool]


class NamedChoice(Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice]


@dataclass(frozen=True)
class Callee:
    name: str
    namespace: str | None = None
    is_custom: bool = False


def convert(given: object, shape: Any, where: str) -> Any:
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        raise ValidationError(f"`{where}` is not supported: {error}", param=where.partition("[")[0]) from None


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """Arguments of another form are handed over as they are, for the tool to find fault with."""
    try:
        text = msgspec.json.decode(arguments, type=dict[str, Any]).get(CUSTOM_KEY)
    except (msgspec.DecodeError, RecursionError):
        return arguments
    return text if isinstance(text, str) else arguments


class Toolbox:
    def __init__(self, given: list[Json]) -> None:
        self._functions: dict[str, Json] = {}
        self._callees: dict[str, Callee] = {}
        has_others = any(each.get("type") not in _OPTIONAL for each in given)
        for index, each in enumerate(given):
            if has_others and each.get("type") in _OPTIONAL:
                _report_once(f"a request offers the tool `{each['type']}`, which only OpenAI runs; it is left out")
                continue
            tool = convert(each, FunctionTool | CustomTool | Namespace, f"tools[{index}]")
            for member in tool.tools if isinstance(tool, Namespace) else [tool]:
                self._add(member, tool.name if isinstance(tool, Namespace) else None)

    def callee(self, name: str) -> Callee:
        """A model may also call a tool that it was not given."""
        return self._callees.get(name) or Callee(name)

    def offer(self, choice: str | Json) -> tuple[list[Json] | None, tools.ToolChoice | None]:
        """The chat request's `tools` and `tool_choice`."""
        functions = self._functions
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = convert(choice, AllowedTools, "tool_choice")
            names = set(map(self._find, allowed.tools))
            functions, choice = {name: each for name, each in functions.items() if name in names}, allowed.mode
        offered = list(functions.values()) or None
        if isinstance(choice, dict):
            return offered, tools.Tool(tools.Function(self._find(convert(choice, NamedChoice, "tool_choice"))))
        if choice == "auto":  # which is the default where there are tools
            return offered, None
        return offered, "required" if choice == "required" else "none"

    def _find(self, choice: NamedChoice) -> str:
        if (name := flat_name(choice.name, choice.namespace)) not in self._functions:
            raise ValidationError(
                f"`tool_choice` names {quote(name)}, which is not in `tools`",
                param="tool_choice",
                note="a tool in a namespace is named with its `namespace`",
            )
        return name

    def _add(self, tool: FunctionTool | CustomTool, namespace: str | None) -> None:
        name = flat_name(tool.name, namespace)
        if name in self._functions:
            raise ValidationError(f"`tools` has two tools named {quote(name)}", param="tools")
        self._callees[name] = Callee(tool.name, namespace, isinstance(tool, CustomTool))
        if isinstance(tool, FunctionTool):
            self._functions[name] = function(name, tool.description, tool.parameters, strict=tool.strict)
            return
        lines = [tool.description, f"Pass the whole text as the string `{CUSTOM_KEY}`."]
        if tool.format and tool.format.definition:
            _report_once("a request has a custom tool with a grammar, which the model is shown but is not held to")
            lines += [f"It must follow this {tool.format.syntax} grammar:", tool.format.definition]
        self._functions[name] = function(name, "\n".join(filter(None, lines)), _CUSTOM_SCHEMA, strict=False)


@functools.cache
def _report_once(message: str) -> None:
    logger.warning("%s", message)
