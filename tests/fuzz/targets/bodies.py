"""What measures a body's JSON while it arrives, against `json`, and what reads the schemas in it."""

import json

from firstlight.exceptions import ValidationError
from firstlight.frontend.parsers.schemas import parameter_types
from firstlight.frontend.schemas import read_schema
from firstlight.server.body import JsonGauge
from tests.fuzz.documents import mutate_json
from tests.fuzz.properties import cuts_of, refusing

COVERS = ("firstlight.server.body", "firstlight.frontend.schemas", "firstlight.frontend.parsers.schemas")
RUNS = 2000
_KEYS = [
    *("$ref", "$defs", "type", "properties", "anyOf", "oneOf", "allOf", "enum", "const", "format", "minimum"),
    *("propertyNames", "discriminator", "required"),
]
_WORDS = ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "string", "integer", "uuid4", "tag", '\\"[', "\\", "{:,"]


def seeds(_):
    tagged = {name: {"properties": {"tag": {"const": name}}, "required": ["tag"]} for name in "ab"}
    union = {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in "ab"], "discriminator": {"propertyName": "tag"}}
    named = {"propertyNames": {"enum": ["a", 'b"\\']}, "additionalProperties": {"type": "integer", "maximum": 9}}
    properties = {"a": union, "b": named, "c": {"type": ["string", "null"], "format": "uuid4", "uniqueItems": False}}
    return [json.dumps({"type": "object", "properties": properties, "$defs": tagged})]


def mutate(data, random):
    return mutate_json(data if data.startswith(b"{") else b"{}", random, _KEYS, _WORDS)


def _measure(value):
    """Its depth; its arrays, objects and keys; and its commas."""
    if not isinstance(value, dict | list):
        return 0, 0, 0
    items, num_keys = (value.values(), len(value)) if isinstance(value, dict) else (value, 0)
    depths, nodes, commas = zip((0, 1 + num_keys, max(0, len(value) - 1)), *map(_measure, items), strict=True)
    return 1 + max(depths), sum(nodes), sum(commas)


def check(data):
    value = json.loads(data := data or b"{}")
    for pieces in ([data], *cuts_of(data, data), [data[start : start + 7] for start in range(0, len(data), 7)]):
        gauge = JsonGauge()
        for piece in pieces:
            gauge.push(piece)
        assert (gauge.deepest, gauge.num_nodes, gauge.num_values) == _measure(value)
    assert all(parameter_types(value).values())
    with refusing(ValidationError):
        json.dumps(read_schema(value, "schema"))
