"""Reads `--config`: a YAML mapping from long flag names to values."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from firstlight.config.declare import Option, flag, suggest
from firstlight.config.text_files import read_text
from firstlight.exceptions import ModelError, OptionError
from firstlight.log import logger, quote
from firstlight.readers import check_json

_MAX_BYTES = 2**20
_MAX_VALUES = 2**16  # with every alias written out: a few lines of them can stand for billions
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")


class _Loader(yaml.SafeLoader):
    """Reads `1e-6` as a number and a date as text, which YAML 1.1 does not."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_config_file(path: Path, known: Mapping[str, Option]) -> dict[str, Any]:
    try:
        root = _compose(read_text(path, _MAX_BYTES))
        _check_nodes(root, path)
        return _read_mapping(root, path, known)
    except OptionError:
        raise
    except ModelError as error:
        raise OptionError(error.message, note=error.note, hint=error.hint) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        # The library's own message quotes the file, which could hold a key.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or ""
        where = f" on line {mark.line + 1}" if mark else ""
        raise OptionError(f"{path} is not valid YAML{where}", note=re.sub(r"'[^']{3,}'", "...", problem)) from None


def _compose(text: str) -> yaml.Node | None:
    """Editors and web pages leave tabs and no-break spaces where YAML takes only plain ones."""
    text = re.sub(r"(?m)^([\w-]+:)[\t\xa0]", r"\1 ", text)
    try:
        root: yaml.Node | None = yaml.compose(text, _Loader)
    except yaml.YAMLError:
        root = yaml.compose(text.replace("\t", "  "), _Loader)
    return root


def _check_nodes(root: yaml.Node | None, path: Path) -> None:
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            nodes += [each for pair in node.value for each in pair]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif node and _UNWRITABLE.search(node.value):
            raise OptionError(f"line {node.start_mark.line + 1} of {path} spells a character that no option can hold")
        if len(nodes) > _MAX_VALUES:
            raise OptionError(f"{path} is over the limit of {_MAX_VALUES:,} values, with its aliases written out")


def _read_mapping(root: yaml.Node | None, path: Path, known: Mapping[str, Option]) -> dict[str, Any]:
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise OptionError(f"{path} must map option names to values", hint="write lines such as `port: 8000`")
    values: dict[str, Any] = {}
    for key, node in root.value:
        where = f"line {key.start_mark.line + 1} of {path}"
        spelling = str(key.value).strip() if isinstance(key, yaml.ScalarNode) else ""
        name = spelling.removeprefix("--").replace("-", "_").lower()
        negated = name not in known and name.startswith("no_") and node.tag.endswith(":bool")
        name = name.removeprefix("no_") if negated else name
        if name not in known:
            raise OptionError(f"{quote(spelling)} is not an option", note=f"on {where}", hint=suggest(name, known))
        if name in values:
            logger.warning("`%s` is given again on %s; the last one counts", name, where)
        try:
            value = _read_value(name, known[name], node)
        except OptionError as error:
            raise OptionError(error.message, note=f"on {where}") from None
        values[name] = not value if negated else value
    return values


def _read_value(name: str, declared: Option, node: yaml.Node) -> Any:
    """A scalar is read as its flag's text would be, so that a name such as `1.10` or `no` stays as written."""
    if node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.ScalarNode):
        if declared.bare and node.tag.endswith(":bool"):
            return _as_json(name, node)
        return declared.parse(name, node.value.strip() if node.style is None else node.value)
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return declared.read(name, [item.value for item in node.value])
    return declared.read(name, _as_json(name, node))


def _as_json(name: str, node: yaml.Node) -> Any:
    """As the flag's JSON would give it: keys are strings, and there are no sets or bytes."""
    try:
        return check_json(json.loads(json.dumps(_Loader("").construct_document(node))))
    except (AttributeError, LookupError, TypeError, ValueError):  # the library raises them all, for a wrong tag
        raise OptionError(f"`{flag(name)}` has a value that JSON cannot hold") from None
