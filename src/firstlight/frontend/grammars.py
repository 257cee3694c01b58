"""Turns each kind of structured output into an llguidance grammar, and refuses what cannot be enforced."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from llguidance import grammar_from

from firstlight.config.declare import suggest
from firstlight.config.engine_config import EngineConfig
from firstlight.config.guidance import GrammarChecker
from firstlight.exceptions import OptionError, ValidationError
from firstlight.frontend.parsers import CallSyntax
from firstlight.frontend.schemas import Schema, check_size, read_schema, subschemas
from firstlight.frontend.xml_grammar import xml_rules
from firstlight.log import logger, quote
from firstlight.sampling_params import StructuredOutputsParams

# Enough for indented JSON. Unbounded, a model that favours blank space never leaves it.
_WHITESPACE = r"[ \t]{1,2}|\n{1,2}[ \t]{0,40}"
_CALL_START, _CALL_END = "<tool_call>", "</tool_call>"
_DIGITS = {r"\d": "[0-9]", r"\D": "[^0-9]"}
_SWITCHES = ("disable_any_whitespace", "disable_additional_properties", "enable_in_reasoning")


class _Structure(msgspec.Struct):
    begin: str
    schema: Any
    end: str


class _StructuralTag(msgspec.Struct):
    triggers: list[str]
    structures: list[_Structure]


def read_grammar_settings(given: Mapping[str, Any] | None) -> dict[str, bool]:
    """`--structured-outputs-config`"""
    settings = dict(given or {})
    if settings.pop("backend", "auto") not in ("auto", "guidance"):
        logger.info("no effect in firstlight: the `backend` of structured outputs, which is always llguidance")
    for key, value in settings.items():
        if key not in _SWITCHES or not isinstance(value, bool):
            raise OptionError(
                f"`--structured-outputs-config` cannot set {quote(key)} to {quote(value)}",
                note=f"it takes `backend`, and true or false for {', '.join(_SWITCHES)}",
                hint=suggest(key, set(_SWITCHES) - {key}),
            )
    return dict.fromkeys(_SWITCHES, False) | settings


class Grammars:
    """`param` is the request's field that a refusal names."""

    def __init__(self, config: EngineConfig, settings: Mapping[str, bool]) -> None:
        self._config = config
        self._settings = settings
        self._find_fault = functools.lru_cache(maxsize=32)(self._validate)

    def for_params(self, params: StructuredOutputsParams, param: str) -> str:
        if params.is_json:
            return _json_grammar(self._answer_schema(params, param))
        if params.structural_tag is not None:
            return self._for_tags(params.structural_tag, param)
        if params.choice:  # as one lexeme: as rules, a few thousand would pass the parser's limits
            return self._checked(f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, params.choice))}", param)
        text = params.regex or params.grammar or ""
        check_size(text, param)
        if params.regex:  # llguidance's \d takes the digits of every script
            return self._checked(grammar_from("regex", re.sub(r"\\.", lambda m: _DIGITS.get(m[0], m[0]), text)), param)
        is_gbnf = re.search(r"(?m)^[ \t]*[\w-]+\s*::=", text)
        try:
            # llguidance's converter searches a run of blank lines to its end, once from each.
            grammar = grammar_from("gbnf", re.sub(r"\n\s*\n", "\n\n", text)) if is_gbnf else grammar_from("lark", text)
        except ValueError as error:
            raise ValidationError(f"`{param}` cannot be enforced: {error}", param=param) from None
        return self._checked(grammar, param)

    def for_arguments(self, schema: Schema) -> str:
        return _json_grammar(self._schema(schema, "tools"))

    def for_calls(self, schemas: Mapping[str, Schema], *, several: bool) -> str:
        """A JSON array of calls, each with its name first."""
        more = '(", " call)*' if several else ""
        return self._checked(f'start: "[" call {more} "]"\ncall: {self._any_call(schemas)}', "tools")

    def for_tagged_calls(self, schemas: Mapping[str, Schema], syntax: CallSyntax) -> str:
        """Free text, in which what opens a call can only begin a well-formed one."""
        tags = [(_CALL_START, "after_start")]
        if syntax == "xml":  # its parser reads a call without the outer tag too
            tags.append(("<function=", "function"))
        return self._checked("\n".join([*self._free_text(tags), *self._call_rules(schemas, syntax)]), "tools")

    def for_calls_or_json(
        self, schemas: Mapping[str, Schema], syntax: CallSyntax, answer: StructuredOutputsParams, param: str
    ) -> str:
        """Either tagged calls and nothing else, or an answer in JSON."""
        rules = [
            # After a think block, a model chooses between the two only once it has left a blank line.
            f'start: "\\n\\n"? (%json {self._answer_schema(answer, param)} | call ("\\n" call)*)',
            f"call: {self._literal(_CALL_START)} after_start",
        ]
        return self._checked("\n".join([*rules, *self._call_rules(schemas, syntax)]), "tools")

    def _call_rules(self, schemas: Mapping[str, Schema], syntax: CallSyntax) -> list[str]:
        """They define `after_start`: a call from its opening tag on."""
        end = f'"\\n" {self._literal(_CALL_END)}'
        if syntax == "json":
            return [f'after_start: "\\n" ({self._any_call(schemas)}) {end}']
        as_json = functools.partial(self._schema, param="tools")
        checked = {name: json.loads(as_json(schema)) for name, schema in schemas.items()}
        return [f'after_start: "\\n<function=" function {end}', *xml_rules(checked, as_json)]

    def _any_call(self, schemas: Mapping[str, Schema]) -> str:
        """In Lark: the JSON object of a call to one of these tools."""
        return " | ".join(
            f'{json.dumps(_call_head(name))} %json {self._schema(schema, "tools")} "}}"'
            for name, schema in schemas.items()
        )

    def _answer_schema(self, params: StructuredOutputsParams, param: str) -> str:
        return self._schema({"type": "object"} if params.json_object else params.json, param, params)

    def _for_tags(self, text: str, param: str) -> str:
        check_size(text, param)
        tags = []
        for trigger, each in _read_structures(text, param):
            begin, end = self._literal(each.begin.removeprefix(trigger)), self._literal(each.end)
            tags.append((trigger, f"{begin} %json {self._schema(each.schema, param)} {end}"))
        return self._checked("\n".join(self._free_text(tags)), param)

    def _free_text(self, tags: list[tuple[str, str]]) -> list[str]:
        """Rules for any text in which each trigger is followed by its body, given in Lark."""
        rules = [f"start: ({' | '.join(f'tag_{i}' for i in range(len(tags)))})* tail", "tail: TEXT", r"TEXT: /(.|\n)*/"]
        for index, (trigger, body) in enumerate(tags):
            lazy = "[lazy]" if self._checker.special_id(trigger) is None else ""
            rules += [f"lead_{index}{lazy}: TEXT {self._literal(trigger)}", f"tag_{index}: lead_{index} {body}"]
        return rules

    def _literal(self, text: str) -> str:
        """In Lark. A special token in the text has to be named by its id."""
        parts = [(part, self._checker.special_id(part)) for part in re.split(r"(<[^<>]+>)", text) if part]
        return " ".join(json.dumps(part) if token_id is None else f"<[{token_id}]>" for part, token_id in parts)

    def _schema(self, given: object, param: str, params: StructuredOutputsParams | None = None) -> str:
        """The schema as checked JSON text, with the rules for blank space in it."""
        schema = read_schema(given, param)
        if self._settings["disable_additional_properties"] or (params and params.disable_additional_properties):
            for _, _, each in subschemas(schema):
                if "properties" in each:
                    each.setdefault("additionalProperties", False)
        check_size(blanks := (params and params.whitespace_pattern) or _WHITESPACE, param)
        spacing: dict[str, object] = {"whitespace_pattern": blanks}
        if self._settings["disable_any_whitespace"] or (params and params.disable_any_whitespace):
            spacing = {"whitespace_flexible": False}
        text = json.dumps(schema | {"x-guidance": spacing})
        if (fault := self._find_fault(_json_grammar(text))) is not None:
            fault = fault.partition("\n")[0].rpartition("JSON schema: ")[2]  # without the grammar around it
            fault = re.sub("Enable 'coerce_one_of'.*", "Use anyOf, or branches that cannot both match", fault)
            raise ValidationError(
                f"the JSON schema in `{param}` cannot be enforced: {fault}", param=param, note=_locate(schema, fault)
            )
        return text

    def _checked(self, grammar: str, param: str) -> str:
        check_size(grammar, param)
        if (fault := self._find_fault(grammar)) is not None:
            raise ValidationError(f"`{param}` cannot be enforced: {fault}", param=param)
        return grammar

    def _validate(self, grammar: str) -> str | None:
        return self._checker.find_fault(grammar)

    @functools.cached_property
    def _checker(self) -> GrammarChecker:
        return GrammarChecker(self._config)


def _read_structures(text: str, param: str) -> list[tuple[str, _Structure]]:
    """Each with the first trigger that its `begin` starts with."""
    with suppress(ValueError, RecursionError, msgspec.ValidationError):
        tag = msgspec.convert(json.loads(text), _StructuralTag)
        found = [(next(filter(each.begin.startswith, tag.triggers), ""), each) for each in tag.structures]
        if found and all(trigger for trigger, _ in found):
            return found
    raise ValidationError(
        f"the structural tag in `{param}` is malformed",
        param=param,
        note="it needs `triggers`, and `structures` with `begin` (starting with a trigger), `schema` and `end`",
    )


def _json_grammar(schema: str) -> str:
    return f"start: %json {schema}"


def _call_head(name: str) -> str:
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '


def _locate(schema: Schema, fault: str) -> str | None:
    """Where the keywords that llguidance names are."""
    keywords: Sequence[str] = re.findall(r'"(\$?\w+)"', fault) if "Unimplemented" in fault else ()
    keywords = keywords or [word for word in ("oneOf", "format") if word in fault]
    places = [
        f"{path}/{word}"
        for path, _, each in subschemas(schema)
        for word in keywords
        if word in each and (word != "format" or str(each[word]) in fault)
    ]
    return f"at {', '.join(sorted(places)[:3])}" if places else None
