"""firstlight bench"""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from firstlight.bench import options
from firstlight.cli.flags import CommandLine
from firstlight.cli.help import describe
from firstlight.config.catalogue import KNOWN
from firstlight.config.declare import Option, Options, flag, suggest
from firstlight.exceptions import OptionError
from firstlight.log import logger, quote
from firstlight.readers import Anything

_KINDS: dict[str, tuple[type[Options], str, str]] = {
    "serve": (options.ServeOptions, "serve:run", "Put a running OpenAI-compatible server under load."),
    "latency": (options.LatencyOptions, "offline:latency", "Time one batch of requests, with no server."),
    "throughput": (options.ThroughputOptions, "offline:throughput", "Time a whole dataset, with no server."),
    "startup": (options.StartupOptions, "startup:run", "Time the start of a model."),
}
_ANY = Option(None, Anything(), bare=True)


def main(arguments: Sequence[str]) -> None:
    kind = arguments[0] if arguments else "--help"
    if kind in ("-h", "--help"):
        print("usage: firstlight bench KIND [options]\n")
        for name, (*_, summary) in _KINDS.items():
            print(f"  {name:13}{summary}")
        return
    if kind not in _KINDS:
        hint = suggest(kind, _KINDS) or f"the benchmarks are {', '.join(_KINDS)}"
        raise OptionError(f"{quote(kind)} is not a benchmark", hint=hint)
    shape, entry, summary = _KINDS[kind]
    own, has_engine = shape.declared(), kind != "serve"
    if any(argument.partition("=")[0] in ("-h", "--help") for argument in arguments):
        print(f"usage: firstlight bench {kind} {'--model MODEL ' * has_engine}[options]\n\n{summary}\n")
        print(describe(own) + "\n\nThe engine's options apply too: see `firstlight serve --help`." * has_engine)
        return
    others = KNOWN if has_engine else dict.fromkeys(options.NO_EFFECT, _ANY)
    line = CommandLine(arguments[1:], others | dict.fromkeys(options.UNSUPPORTED, _ANY) | own)
    if refused := [f"`{flag(name)}`" for name in line.values if name in options.UNSUPPORTED]:
        raise OptionError(f"`firstlight bench` does not support {' or '.join(refused)}", hint="see `--help`")
    if len(line.positionals) > has_engine:  # not shown: one could be a key
        raise OptionError("some arguments belong to no flag", hint="quote values that hold spaces")
    checked = shape(**{name: value for name, value in line.values.items() if name in own})
    rest: dict[str, Any] = {name: value for name, value in line.values.items() if name not in own}
    if has_engine:
        rest["model"] = line.positionals[0] if line.positionals else rest.get("model")
        if not rest["model"]:
            raise OptionError("no model is named", hint=f"firstlight bench {kind} --model MODEL")
        resolve_name(f"firstlight.bench.{entry}")(checked, rest)
    else:
        if rest:
            logger.info("no effect in firstlight: %s", ", ".join(map(flag, rest)))
        resolve_name(f"firstlight.bench.{entry}")(checked)
