#!/usr/bin/env python3
"""How much of one user's decoding goes to Python and messaging, and not to the kernels.

    python_share.py HuggingFaceTB/SmolLM2-135M-Instruct --quantization int4

Further flags go to `firstlight serve`. It streams completions over HTTP, and adds up two costs for each token:
the engine's time between its calls of the kernels, and all the CPU time of the front. On a machine with a core to
spare, the second delays nothing. What ctypes takes to enter and leave a call counts as the kernels' time.
"""

import argparse
import http.client
import json
import mmap
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import race

# Run by the engine as it starts. It keeps the nanoseconds between native calls in a file.
_HOOK = """
import mmap, sys, time
if "firstlight.engine" in sys.orig_argv:
    from firstlight.kernels.cpu.library import load_library
    with open({counter!r}, "r+b") as file:
        between = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
    library, now = load_library().c, time.perf_counter_ns
    run, left_at = library.fl_run, now()

    def timed_run(*arguments):
        global left_at
        between[0] += now() - left_at
        result = run(*arguments)
        left_at = now()
        return result

    library.fl_run = timed_run
"""


def cpu_ns(pid: int) -> int:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))


def measure(port: int, pid: int, between: memoryview, tokens: int, temperature: float) -> tuple[float, ...]:
    """Microseconds for each token after the first: in all, in the engine's Python, and in the front."""

    def read() -> tuple[int, int, int]:
        return time.perf_counter_ns(), between[0], cpu_ns(pid)

    body = {"prompt": list(range(1000, 1032)), "max_tokens": tokens, "temperature": temperature, "ignore_eos": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}), headers)
        reply = connection.getresponse()
        reply.readline()
        first = read()
        reply.read()
    return tuple((end - start) / 1000 / (tokens - 1) for start, end in zip(first, read(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--repeats", type=int, default=5)
    args, flags = parser.parse_known_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags += ["--served-model-name", "m", "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "counter").open("w+b") as counter:
        counter.truncate(8)
        between = memoryview(mmap.mmap(counter.fileno(), 8)).cast("q")
        Path(folder, "sitecustomize.py").write_text(_HOOK.format(counter=counter.name))
        command = [sys.executable, "-m", "firstlight", "serve", args.model, *flags]
        server = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": folder}, stdout=sys.stderr)
        try:
            race.wait_for_token(server, port)
            runs = [measure(port, server.pid, between, args.tokens, args.temperature) for _ in range(args.repeats)]
        finally:
            server.terminate()
            server.wait()
    token_us, engine_us, front_us = map(statistics.median, zip(*runs, strict=True))
    figures = {"token_us": token_us, "engine_python_us": engine_us, "front_us": front_us}
    figures["share_percent"] = 100 * (engine_us + front_us) / token_us
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
