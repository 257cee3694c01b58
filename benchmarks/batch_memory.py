"""The memory of `firstlight run-batch`'s own process, as it works through a long file of one-token requests.

python benchmarks/batch_memory.py MODEL --lines 100000 [flags of run-batch]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--lines", type=int, default=100_000)
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        source, results = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            for index in range(arguments.lines):
                body = {"prompt": [3 + index % 250], "max_tokens": 1}
                print(json.dumps({"custom_id": f"request-{index}", "url": "/v1/completions", "body": body}), file=file)
        results.touch()
        command = [sys.executable, "-m", "firstlight", "run-batch", "-i", source, "-o", results, "--model"]
        with subprocess.Popen([*command, arguments.model, *flags]) as run, results.open("rb") as written:
            front, done, tenths = psutil.Process(run.pid), 0, 0
            while run.poll() is None:
                done += written.read().count(b"\n")
                with suppress(psutil.NoSuchProcess):
                    if 10 * done // arguments.lines > tenths and (held := front.memory_info().rss):
                        tenths, cpu_s = 10 * done // arguments.lines, sum(front.cpu_times()[:2])
                        print(f"{done:>9,} lines  {held / 2**20:6.1f} MiB  {cpu_s:6.1f} s of CPU", flush=True)
                time.sleep(0.1)
        sys.exit(run.returncode)


if __name__ == "__main__":
    main()
