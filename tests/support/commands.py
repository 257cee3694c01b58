"""Takes a `firstlight` command as far as reading its flags, and no further."""

import contextlib
import io
import re
from unittest.mock import patch

from firstlight.cli.flags import CommandLine
from firstlight.cli.main import main


class _FlagsRead(BaseException):
    pass


def help_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return text.getvalue()


def commands(*parent):
    """Each as its words, such as ("bench", "serve")."""
    names = re.findall(r"^  ([a-z][\w-]*) ", text, re.MULTILINE) if _has_kinds(text := help_of(*parent)) else ()
    return [each for name in names for each in commands(*parent, name)] or [parent]


def _has_kinds(text):
    return re.match(r"usage: .* (COMMAND|KIND) ", text)


def read_flags(arguments):
    """The options that the command knows, by name. None if it refuses the arguments."""
    read = CommandLine.__init__

    def read_and_stop(line, words, known):
        read(line, words, known)
        raise _FlagsRead(known)

    with patch.object(CommandLine, "__init__", read_and_stop), contextlib.suppress(SystemExit):
        try:
            main(arguments)
        except _FlagsRead as stop:
            return stop.args[0]
    return None
