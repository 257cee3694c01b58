"""The surface that docs/compatibility.md promises is that of public_api.txt, and is documented."""

import dataclasses
import enum
import inspect
import re
import textwrap
import typing
from contextlib import closing
from importlib import import_module
from pathlib import Path

import msgspec
import pytest

import firstlight
from firstlight.config.catalogue import FOR_LLM, for_server
from firstlight.config.declare import flag
from firstlight.diagnose.catalogue import kinds
from firstlight.engine.replicas import open_engine
from firstlight.readers import OneOf
from firstlight.server import adapters, routes
from firstlight.server.app import App
from firstlight.server.audio.request import AudioRequest
from firstlight.server.loading import load
from firstlight.server.page.routes import Page
from firstlight.server.status import Status
from tests.support.commands import commands, read_flags

ROOT = Path(__file__).parent.parent
PINNED = ROOT / "tests/public_api.txt"
ROWS = re.findall(r"^\| `(firstlight[.\w]*)` \| (.*) \|$", (ROOT / "docs/python-api.md").read_text(), re.MULTILINE)
DOCUMENTED = {module: re.findall(r"`(\w+)`", names) for module, names in ROWS}
# The first three are constructors that callers do not use, and the parser's are argparse's own.
INTERNAL = {"AsyncLLM", "LLMEngine", "VllmConfig", "FlexibleArgumentParser", "FlexibleArgumentParser.parse_known_args"}
INTERNAL |= {"VllmConfig.of", "StructuredOutputsParams.is_json"}
FOR_PLUGINS = {"forward", "new_mixer", "new_mlp", "embed", "logits"}  # the other members of layers are internal


def listing(title, words):
    return textwrap.wrap(
        " ".join(words), 120, initial_indent=f"{title}: ", subsequent_indent="    ", break_on_hyphens=False
    )


def signature(function):
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def describe_function(name, function):
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return f"{'async ' * is_async}{name}{signature(function)}"


def describe_class(cls, is_layer):
    if typing.is_typeddict(cls):
        return listing(cls.__name__, (key + "?" * (key in cls.__optional_keys__) for key in cls.__annotations__))
    if issubclass(cls, enum.Enum):
        return listing(cls.__name__, (f"{each.name}={each.value}" for each in cls))
    lines = [] if cls.__name__ in INTERNAL else [describe_function(cls.__name__, cls)]
    if issubclass(cls, Exception):
        bases = " ".join(base.__name__ for base in cls.__bases__)
        return [*lines, f"{cls.__name__} extends {bases}, and exits with {cls.exit_status}"]
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    names = {name for base in cls.__mro__ if base.__module__.startswith("firstlight") for name in vars(base)}
    for name in sorted(names & FOR_PLUGINS if is_layer else names - fields):
        path, member = f"{cls.__name__}.{name}", getattr(cls, name)
        if (not name.startswith("_") or name == "__enter__") and path not in INTERNAL:
            lines.append(describe_function(path, member) if callable(member) else path)
    return lines


def python_surface():
    described = []
    for module, names in DOCUMENTED.items():
        yield from listing(module, sorted(names))
    for module, names in DOCUMENTED.items():
        for name in names:
            if (value := getattr(import_module(module), name)) in described:
                continue
            described.append(value)
            if inspect.isclass(value):
                yield from describe_class(value, is_layer=module == "firstlight.modeling")
            elif inspect.isfunction(value):
                yield describe_function(name, value)
    for part in dataclasses.fields(import_module("firstlight.config").VllmConfig):
        yield from (f"VllmConfig.{part.name}: {line}" for line in describe_class(part.type, is_layer=False))
    yield from listing("keywords of LLM and fields of EngineArgs", sorted(FOR_LLM))


def describe_option(name, option):
    choices = f"{{{','.join(option.shape.choices)}}}" if isinstance(option.shape, OneOf) else None
    default = None if option.default in (None, dataclasses.MISSING) else f"= {option.default!r}"
    return " ".join(filter(None, [flag(name), option.short, option.env, choices, default]))


def command_surface():
    """Commands that take the flags of `serve` list only their others."""
    of_serve = read_flags(["serve"])
    for command in commands():
        known = read_flags(command)
        takes_all = command != ("serve",) and of_serve.keys() - {"config"} <= known.keys()
        yield f"firstlight {' '.join(command)}" + (", with the flags of serve" if takes_all else "")
        own = {name: each for name, each in sorted(known.items()) if not (takes_all and each is of_serve.get(name))}
        yield from (f"    {describe_option(name, each)}" for name, each in own.items() if each.help)
        bare = (flag(name) + f"/{each.short}" * bool(each.short) for name, each in own.items() if not each.help)
        yield from listing("    also read", bare)


@pytest.fixture(scope="module")
def served(tiny_llama):
    """The routes and the metrics' collectors, with everything switched on that adds to them."""
    extras = dict.fromkeys(("enable_lora", "allow_runtime_lora_updating", "server_dev_mode"), True)
    model, options = for_server({"model": str(tiny_llama), "spec_method": "ngram", **extras})
    with closing(open_engine(model)) as engine, pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.freeze", lambda: None)
        status = Status(engine)
        app = App(options, status, [])
        app.add_probes(Page("", status, engine.startup).routes(""))
        metrics = load(model, options, engine, status, app).metrics
        metrics.http_request("/", "GET", 200, 0)
        return [route for route in app.asgi.routes if not route.path.startswith("/page/")], list(
            metrics.registry.collect()
        )


def http_surface(all_routes):
    for route in sorted(all_routes, key=lambda route: route.path):
        yield f"{' '.join(sorted(route.methods - {'HEAD'}))} {route.path}"
    shapes = {path: shape for path, (shape, _) in routes._POSTS.items()} | adapters.REQUESTS
    shapes = dict(sorted((shapes | {"/v1/audio/*": AudioRequest}).items()))
    for shape in dict.fromkeys(shapes.values()):
        paths = " ".join(path for path in shapes if shapes[path] is shape)
        yield from listing(f"fields of {paths}", sorted(field.encode_name for field in msgspec.structs.fields(shape)))


def metric_surface(families):
    for family in sorted(families, key=lambda family: family.name):
        labels = {label for sample in family.samples for label in sample.labels} - {"le"}
        if not family.name.startswith("process_"):  # the library's, which differ between systems
            name = family.name + "_total" * (family.type == "counter")
            yield f"{family.type} {name}{{{','.join(sorted(labels))}}}"


def test_the_public_surface_is_the_pinned_one(served, tmp_path):
    sections = {
        "Python": python_surface(),
        "Commands": command_surface(),
        "Routes": http_surface(served[0]),
        "Metrics": metric_surface(served[1]),
        "Failures": listing("kinds", sorted(kinds())),
    }
    found = [line for title, lines in sections.items() for line in ("", f"# {title}", *lines)][1:]
    (now := tmp_path / PINNED.name).write_text("\n".join(found) + "\n")
    assert found == PINNED.read_text().splitlines(), f"if docs/compatibility.md allows this change: cp {now} {PINNED}"


def test_the_package_exports_what_is_documented():
    assert set(DOCUMENTED["firstlight"]) == {*firstlight.__all__, "__version__"}
    assert DOCUMENTED["firstlight.modeling"] == sorted(import_module("firstlight.modeling").__all__)


def test_every_route_is_documented(served):
    docs = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    paths = [re.sub(r"{.*?}", "{id}", route.path) for route in served[0]]
    assert [path for path in paths if not re.search(rf"[` ]{re.escape(path)}[`?]", docs)] == []
