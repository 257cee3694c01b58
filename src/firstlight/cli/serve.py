"""firstlight serve"""

import itertools
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from firstlight.cli.flags import CommandLine
from firstlight.cli.help import serve_help
from firstlight.config.catalogue import KNOWN, for_server
from firstlight.config.declare import Option
from firstlight.config.options import EngineOptions
from firstlight.config.server_options import ServerOptions
from firstlight.config.text_files import user_path
from firstlight.diagnose.report import Report, as_fatal, describe_exit
from firstlight.exceptions import OptionError
from firstlight.log import log_as_json, logger
from firstlight.readers import Text

_EXAMPLE = "firstlight serve HuggingFaceTB/SmolLM2-360M-Instruct"


def parse(arguments: Sequence[str], known: Mapping[str, Option] = KNOWN, usage: str = _EXAMPLE) -> dict[str, Any]:
    """The options given, by name. The command line wins over the config file."""
    line = CommandLine(arguments, dict(known) | {"config": Option(None, Text())})
    values = line.values
    if path := values.pop("config", None):
        from firstlight.cli.config_file import read_config_file

        values = read_config_file(user_path(path), known) | values
    if len(line.positionals) > 1:  # not shown: after a mistyped flag, one could be a key
        raise OptionError(
            f"{len(line.positionals)} arguments belong to no flag, and only the model may",
            hint="quote values that hold spaces; a switch takes no value, and has a `--no-` twin",
        )
    values["model"] = line.positionals[0] if line.positionals else values.get("model")
    if not values["model"]:
        raise OptionError("no model is named", hint=usage)
    return values


def main(arguments: Sequence[str]) -> None:
    for index, argument in enumerate(arguments):
        name, _, topic = argument.partition("=")
        if name in ("-h", "--help"):
            following = "".join(arguments[index + 1 : index + 2])
            print(serve_help(topic or ("" if following.startswith("-") else following)))
            return
    with reporting(arguments) as report:
        _serve(arguments, report)


@contextmanager
def reporting(arguments: Sequence[str]) -> Iterator[Report]:
    """Any error ends the process, with its three lines and its report."""
    report = Report()
    try:
        report.aim_at(_report_file(arguments))
        yield report
    except Exception as unexpected:
        error = as_fatal(unexpected)
        path = report.save(error, anywhere=True)
        logger.info("%s%s", describe_exit(error), f"; the full report is in {path}" if path else "")
        logger.critical("%s", report.redact(str(error)))
        raise SystemExit(error.exit_status) from None


def settle(values: dict[str, Any], report: Report) -> tuple[EngineOptions, ServerOptions]:
    report.options = values
    if values.get("log_format") == "json":
        log_as_json()
    report.aim_at(values.get("report_file"))
    return for_server(values)


def _serve(arguments: Sequence[str], report: Report) -> None:
    engine_options, server_options = settle(parse(arguments), report)
    # Until the server takes over. As a container's first process, we would otherwise ignore it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    from firstlight.engine.replicas import open_engine
    from firstlight.server.listen import announce, bind

    with bind(server_options) as listener, closing(open_engine(engine_options)) as engine:
        report.startup = engine.startup
        announce(listener, server_options)
        from firstlight.server.run import run_server  # only now, while the engine imports torch

        run_server(engine_options, server_options, engine, listener)


def _report_file(arguments: Sequence[str]) -> str | None:
    """Found by itself, so that a mistake elsewhere on the command line is reported there too."""
    for argument, following in itertools.pairwise([*arguments, "-"]):
        name, _, value = argument.partition("=")
        if name.replace("_", "-") == "--report-file" and (value or not following.startswith("-")):
            return value or following
    path: str | None = KNOWN["report_file"].when_absent()
    return path
