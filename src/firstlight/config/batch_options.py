"""The options that only `firstlight run-batch` has."""

from dataclasses import MISSING, dataclass

from firstlight.config.declare import Options, option
from firstlight.readers import Boolean, Maybe, Text


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Options):
    input_file: str = option(MISSING, Text(), "Requests in OpenAI's batch format: a file, a pipe or a URL.", short="-i")
    output_file: str = option(
        MISSING, Text(), "A file to add the results to, or a URL to PUT them to at the end.", short="-o"
    )
    output_tmp_dir: str | None = option(
        None, Maybe(Text()), "Where results for a URL wait. Without it: the current folder."
    )
    overwrite: bool = option(False, Boolean(), "Start again, rather than go on from the results in the output.")
    retry_failed: bool = option(False, Boolean(), "Take failures out of the output, and run their lines again.")
    enable_metrics: bool = option(False, Boolean(), "Serve Prometheus metrics on `--host` and `--port` meanwhile.")
