"""Lark rules for calls in Qwen's XML: what they let through, `parsers.xml_calls` reads as arguments that fit."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from llguidance import regex_to_lark

from firstlight.exceptions import ValidationError
from firstlight.frontend.parsers.json_calls import NAME
from firstlight.frontend.parsers.schemas import branches, parameter_types, resolve
from firstlight.frontend.schemas import LARGEST_BOUND, MAX_GRAMMAR_BYTES, MAX_SCHEMA_DEPTH, Schema, subschemas
from firstlight.log import quote

_KEY = r"[^<>\s]([^<>\n]*[^<>\s])?"
_ANYTHING, _SPACE = r"(?s:.*)", r"\s\x1c-\x1f"
_VALUE_END = json.dumps("\n</parameter>\n")
_TAGS = ("/parameter>", "parameter=", "/tool_call>")  # after a `<`, each may end a value
# Text that the parser takes for a value of another type, where that type is allowed.
_LOOKALIKES = {
    "null": "(?i:null|none)",
    "boolean": "(?i:true|false)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
_OPENERS = {"object": r"\{", "array": r"\["}
_INTEGER = "-?(0|[1-9][0-9]{0,14})"
_DATE = (
    "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    "|([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29"
)
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,6})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEXTET = "[0-9a-fA-F]{1,4}"
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_URI_PART = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P([0-9]+W|{_CLOCK}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK})?)",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEXTET}(:{_HEXTET}){{7}}|({_HEXTET}(:{_HEXTET}){{0,3}})?::({_HEXTET}(:{_HEXTET}){{0,2}})?",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated"}
_NOT_ON_ARGUMENTS = {"anyOf", "oneOf", "allOf", "enum", "const", "patternProperties", "minProperties", "maxProperties"}


def xml_rules(schemas: Mapping[str, Schema], as_json: Callable[[Schema], str]) -> list[str]:
    """They define `function`: what follows `<function=`, through `</function>`.

    llguidance must have accepted `schemas`. `as_json` gives a schema's text for a `%json` rule.
    """
    rules = [
        f"RAW: {_regex(f'[^<]*(<{_starting_with_none_of(_TAGS)})*')}",
        f"ANY_VALUE: RAW {_VALUE_END}",  # the lexer never backs up, so a value and its end are one terminal
        rf"ANY_KEY: /<parameter={_KEY}>\n/",
    ]
    size = 0

    def counted(schema: Schema) -> str:
        """A parameter with a reference takes a copy of its tool's schema, so the whole is not waited for."""
        nonlocal size
        size += len(text := as_json(schema))
        if size > MAX_GRAMMAR_BYTES:
            raise ValidationError(
                f"the grammar for `tools` is over the limit of {MAX_GRAMMAR_BYTES} bytes", param="tools"
            )
        return text

    functions = [_Function(name, schema, rules, counted).rule() for name, schema in schemas.items()]
    return [*rules, f'function: ({" | ".join(functions)}) "</function>"']


class _Function:
    def __init__(self, name: str, schema: Schema, rules: list[str], as_json: Callable[[Schema], str]) -> None:
        self._name, self._root, self._rules, self._as_json = name, schema, rules, as_json
        self._terminals: dict[tuple[int, Collection[str]], str | None] = {}

    def rule(self) -> str:
        """Parameters come in the schema's order. Others are allowed only if it declares none."""
        if not NAME.fullmatch(self._name):
            raise self._refuse("its name has characters other than letters, digits and `_.:/-`")
        parts = list(branches(self._root, self._root))
        for keyword in sorted(_NOT_ON_ARGUMENTS & {key for part in parts for key in part}):
            raise self._refuse(f"`{keyword}` applies to the arguments as a whole")
        declared = [part["properties"] for part in parts if part.get("properties")]
        required = dict.fromkeys(key for part in parts for key in part.get("required", ()))
        others = [
            part["additionalProperties"] for part in parts if part.get("additionalProperties", {}) not in ({}, True)
        ]
        properties = declared[0] if declared else {}
        undeclared = [key for key in required if key not in properties]
        if len(declared) > 1 or (any(others) and (undeclared or not declared)):
            raise self._refuse("its parameters are not all in one `properties`")

        types, items = parameter_types(self._root), [json.dumps(f"{self._name}>\n")]
        for key, schema in (properties | dict.fromkeys(undeclared, True)).items():
            if not re.fullmatch(_KEY, key):
                raise self._refuse(f"no tag can hold the parameter name {quote(key)}")
            if schema is not False:
                tag = json.dumps(f"<parameter={key}>\n", ensure_ascii=False)
                items.append(f"({tag} ({self._value(schema, types.get(key, ()))})){'' if key in required else '?'}")
        if not declared and not others:
            items.append("(ANY_KEY ANY_VALUE)*")
        return self._define("call", " ".join(items))

    def _value(self, schema: Any, types: Collection[str]) -> str:
        """With its closing tag. `types` are those that the parser will allow."""
        if schema is True or schema.keys() <= _ANNOTATIONS:
            return "ANY_VALUE"
        if "string" not in types and not {"boolean", "null"}.issuperset(types):
            return self._json(schema)
        choices = []
        if bare := self._bare(schema, types, 0):
            choices.append(self._define("VALUE", f"{bare} {_VALUE_END}"))
        if containers := [kind for kind in ("object", "array") if kind in types]:
            choices.append(self._json({"allOf": [schema, {"type": containers}]}))
        if not choices:
            raise self._refuse("a parameter allows no value that can be written")
        return " | ".join(choices)

    def _json(self, schema: Schema) -> str:
        if any("$ref" in each for _, _, each in subschemas(schema)):  # they point into the tool's schema
            moved = json.loads(json.dumps({"allOf": [schema], "$defs": {"tool": self._root}}))
            for _, _, each in subschemas(moved):
                if isinstance(reference := each.get("$ref"), str) and reference.startswith("#"):
                    each["$ref"] = f"#/$defs/tool{reference[1:]}"
            schema = moved
        return f"%json {self._as_json(schema)} {_VALUE_END}"

    def _bare(self, schema: Any, types: Collection[str], depth: int) -> str | None:
        """A terminal for the schema's strings and scalars, as they stand between the tags. None if it has none."""
        if depth > MAX_SCHEMA_DEPTH:
            raise self._refuse(f"its references nest over {MAX_SCHEMA_DEPTH} levels")
        if not isinstance(schema, dict):
            return "RAW" if schema else None
        if (key := (id(schema), types)) in self._terminals:
            return self._terminals[key]

        def either(choices: list[str | None]) -> str | None:
            return f"({' | '.join(filter(None, choices))})" if any(choices) else None

        every = [*schema.get("allOf", ()), *([resolve(schema["$ref"], self._root)] if "$ref" in schema else ())]
        terms = [either([*self._own_texts(schema, types)]), *(self._bare(each, types, depth + 1) for each in every)]
        for keyword in schema.keys() & {"anyOf", "oneOf"}:
            terms.append(either([self._bare(each, types, depth + 1) for each in schema[keyword]]))
        self._terminals[key] = self._define("TEXT", " & ".join(filter(None, terms))) if all(terms) else None
        return self._terminals[key]

    def _own_texts(self, schema: Schema, types: Collection[str]) -> Iterator[str]:
        """By its own keywords, leaving aside the schemas that it combines."""
        declared = schema.get("type", ["string", "number", "boolean", "null"])
        kinds = {declared} if isinstance(declared, str) else set(declared)
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        for constant in (True, False, None):
            kind = "null" if constant is None else "boolean"
            if kind in kinds and kind in types and (listed is None or any(each is constant for each in listed)):
                yield f'"{json.dumps(constant)}" | "{constant}"'  # the templates write Python's spelling
        if "number" in types and kinds & {"number", "integer"}:
            if "multipleOf" in schema or any(abs(schema[key]) < LARGEST_BOUND for key in _BOUNDS if key in schema):
                raise self._refuse("a parameter may be a string or a number with bounds")
            if listed is None:
                yield _regex(_INTEGER + (r"(\.[0-9]{1,17})?" if "number" in kinds else ""))
            allowed = (int, float) if "number" in kinds else (int,)
            yield from (f'"{each}"' for each in listed or () if type(each) in allowed)
        if "string" in types and "string" in kinds:
            terms = ["RAW", *self._string_terms(schema)]
            if lookalikes := "|".join(pattern for kind, pattern in _LOOKALIKES.items() if kind in types):
                terms.append("~" + _regex(f"[{_SPACE}]*({lookalikes})[{_SPACE}]*"))
            if openers := "".join(opener for kind, opener in _OPENERS.items() if kind in types):
                terms.append(_regex(f"[{_SPACE}]*([^{_SPACE}{openers}]{_ANYTHING})?"))
            if listed is not None:
                strings = [json.dumps(each, ensure_ascii=False) for each in listed if isinstance(each, str)]
                if not strings:
                    return
                terms.append(f"({' | '.join(strings)})")
            yield f"({' & '.join(terms)})"

    def _string_terms(self, schema: Schema) -> Iterator[str]:
        if schema.keys() & {"minLength", "maxLength"}:
            yield _regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
        if "pattern" in schema:
            yield _regex(_anywhere(schema["pattern"]))
        if "format" in schema:
            if schema["format"] not in _FORMATS:
                raise self._refuse(f"the format {quote(schema['format'])} is unknown")
            yield _regex(_FORMATS[schema["format"]])

    def _define(self, prefix: str, body: str) -> str:
        """In Lark, a name in capitals makes a terminal."""
        self._rules.append(f"{prefix}_{len(self._rules)}: {body}")
        return f"{prefix}_{len(self._rules) - 1}"

    def _refuse(self, reason: str) -> ValidationError:
        return ValidationError(
            f"the tool {quote(self._name)} cannot be enforced in XML calls: {reason}",
            param="tools",
            hint='change it, drop `strict`, or set `tool_choice` to "required"',
        )


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _starting_with_none_of(words: Collection[str]) -> str:
    """A pattern for such text without `<`. A negated terminal would run llguidance out of fuel beside a `maxLength`."""
    initials = sorted({word[0] for word in words})
    choices = [f"[^<{''.join(initials)}][^<]*"]
    for initial in initials:
        if all(rests := [word[1:] for word in words if word[0] == initial]):
            choices.append(initial + _starting_with_none_of(rests))
    return f"({'|'.join(choices)})?"


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a string. This one matches the whole."""
    choices: list[list[str]] = [[]]
    depth = 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            choices.append([])
        else:
            choices[-1].append(piece)
    for pieces in choices:
        pieces[:1] = [] if pieces[:1] == ["^"] else [_ANYTHING, *pieces[:1]]
        pieces[-1:] = [] if pieces[-1:] == ["$"] else [*pieces[-1:], _ANYTHING]
    return "|".join(map("".join, choices))
