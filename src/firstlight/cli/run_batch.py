"""firstlight run-batch"""

import os
import signal
from collections.abc import Sequence

from firstlight.cli.help import describe
from firstlight.cli.serve import parse, reporting, settle
from firstlight.config.batch_options import BatchOptions
from firstlight.config.catalogue import KNOWN
from firstlight.config.declare import flag
from firstlight.config.server_options import HttpOptions
from firstlight.exceptions import OptionError

_USAGE = "firstlight run-batch -i IN.jsonl -o OUT.jsonl --model MODEL"
_OWN = BatchOptions.declared()


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(f"usage: {_USAGE} [options]\n\n{describe(_OWN)}\n")
        print("It also takes the options of `firstlight serve`, apart from the http group.")
        return
    with reporting(arguments) as report:
        values = parse(arguments, KNOWN | _OWN, _USAGE)
        own = {name: values.pop(name) for name in _OWN if name in values}
        engine_options, server_options = settle(values, report)  # it reports no file, whose URL may be signed
        for name in ("input_file", "output_file"):
            if not own.get(name):
                raise OptionError(f"`{flag(name)}` is missing", hint=_USAGE)
        options = BatchOptions(**own)
        allowed = {"host", "port"} if options.enable_metrics else set()
        for name in sorted(values.keys() & HttpOptions.declared().keys() - allowed):
            raise OptionError(f"`{flag(name)}` is an option of `firstlight serve`, not of `run-batch`")
        # As a container's first process, we would otherwise ignore it.
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))

        from firstlight.server.batch.run import run_batch

        run_batch(options, engine_options, server_options, report)
