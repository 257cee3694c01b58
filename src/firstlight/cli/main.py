"""The `firstlight` command."""

import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from firstlight.config.declare import suggest
from firstlight.exceptions import FirstlightError, OptionError
from firstlight.log import logger, quote, show_logs
from firstlight.version import __version__

_COMMANDS = {
    "serve": ("serve:main", "Serve a model over the OpenAI-compatible API."),
    "run-batch": ("run_batch:main", "Answer a file of requests in OpenAI's batch format."),
    "chat": ("client:chat", "Chat with a running server."),
    "complete": ("client:complete", "Have a running server complete text."),
    "wait": ("wait:main", "Wait until a server is ready or has failed."),
    "bench": ("bench:main", "Measure a server, or the engine by itself."),
    "doctor": ("doctor:main", "Say whether a model will run here, without loading it."),
    "explain": ("explain:main", "Name the root cause in a failed log of vLLM, SGLang or firstlight."),
    "collect-env": ("collect_env:main", "Print a report on this machine, fit for an issue."),
}


def _dispatch(arguments: Sequence[str]) -> None:
    command = arguments[0] if arguments else "--help"
    if command in ("-h", "--help"):
        print("usage: firstlight COMMAND [options]\n")
        for name, (_, summary) in _COMMANDS.items():
            print(f"  {name:13}{summary}")
    elif command in ("-v", "--version"):
        print(__version__)
    elif command in _COMMANDS:
        resolve_name(f"firstlight.cli.{_COMMANDS[command][0]}")(arguments[1:])
    else:
        hint = suggest(command, _COMMANDS) or f"the commands are {', '.join(_COMMANDS)}"
        raise OptionError(f"{quote(command)} is not a command", hint=hint)


def main(arguments: Sequence[str] | None = None) -> int:
    show_logs()
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments)
    except FirstlightError as error:
        logger.critical("%s", error)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    return 0
