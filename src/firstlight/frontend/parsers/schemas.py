"""The JSON types that a tool's schema allows for each parameter. A schema may be anything a client sends."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

_ALL_TYPES = frozenset({"string", "number", "boolean", "null", "object", "array"})
_TYPE_NAMES = {name: name for name in _ALL_TYPES} | {"integer": "number"}
_TYPE_NAMES |= {"str": "string", "int": "number", "float": "number", "bool": "boolean"}
_TYPE_NAMES |= {"NoneType": "null", "dict": "object", "list": "array"}


def parameter_types(root: Any) -> dict[str, frozenset[str]]:
    """Integers count as numbers."""
    listings = (branch.get("properties") for branch in branches(root, root))
    declared = [item for listing in listings if isinstance(listing, Mapping) for item in listing.items()]
    allowed = _types_by_id({"anyOf": [schema for _, schema in declared]}, root)
    types: dict[str, frozenset[str]] = {}
    for name, schema in declared:
        types[name] = types.get(name, frozenset()) | (allowed.get(id(schema)) or _ALL_TYPES)
    return types


def _types_by_id(schema: Any, root: Any) -> dict[int, frozenset[str]]:
    """For each of its branches. Types flow from a part to its users, so a part that many share is read once."""
    types, users = {}, defaultdict(list)
    for branch in branches(schema, root):
        types[id(branch)] = _own_types(branch)
        for part in _parts(branch, root):
            users[id(part)].append(id(branch))
    changed = list(types)
    while changed:
        for user in users[key := changed.pop()]:
            if not types[key] <= types[user]:
                types[user] |= types[key]
                changed.append(user)
    return types


def _own_types(branch: Mapping[str, Any]) -> frozenset[str]:
    if declared := branch.get("type"):
        names = (_as_list(declared) or [declared]) + ["null"] * bool(branch.get("nullable"))
    else:
        values = [branch["const"]] if "const" in branch else _as_list(branch.get("enum"))
        names = [type(value).__name__ for value in values]
    return frozenset(_TYPE_NAMES[name] for name in names if isinstance(name, str) and name in _TYPE_NAMES)


def branches(schema: Any, root: Any) -> Iterator[Mapping[str, Any]]:
    """`schema` and all that it combines or refers to, each once."""
    pending, seen = [schema], set()
    while pending:
        branch = pending.pop()
        if isinstance(branch, Mapping) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            pending += _parts(branch, root)


def _parts(branch: Mapping[str, Any], root: Any) -> list[Any]:
    combined = [part for keyword in ("anyOf", "oneOf", "allOf") for part in _as_list(branch.get(keyword))]
    return [resolve(branch.get("$ref"), root), *combined]


def resolve(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    node = root
    for step in reference.split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
