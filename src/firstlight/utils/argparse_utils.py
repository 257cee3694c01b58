"""The parser that scripts pass to `EngineArgs.add_cli_args`."""

import argparse
import re
import sys
from collections.abc import Iterable
from typing import Any


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes `--max_model_len` for `--max-model-len`."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        def respell(flag: re.Match[str]) -> str:
            return flag[0] if flag[0] in self._option_string_actions else flag[0].replace("_", "-")

        given = sys.argv[1:] if args is None else args
        return super().parse_known_args([re.sub(r"^--[\w-]+", respell, each) for each in given], namespace)
