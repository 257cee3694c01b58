#!/usr/bin/env python3
"""Keep a server under mixed load while its engine is killed, and check that nothing is lost, altered or leaked.

    soak.py --output soak.json                      30 minutes, with a kill in each
    soak.py --no-kills --think 0 -- -q int8         one engine throughout; what follows `--` goes to the server

Users send chats, tools, schemas, long prompts and malformed requests, and some leave early. Then a fresh server with no
prefix cache answers again, one at a time, each request that met a kill and a sample of the rest. Any fault makes the
status 1. It needs the `dev` extra.
"""

import argparse
import json
import random
import signal
import statistics
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from shapes import SMOL
from soaking import checks
from soaking.client import Exchange, send
from soaking.server import Server, StuckError
from soaking.strain import History, Load, strain

# The cache and the store are small, so that they are full, and evicting, for most of the run.
FLAGS = ["--kv-cache-memory-bytes=96M", "--responses-store-bytes=512K"]
FLAGS += ["--tool-call-parser=hermes", "--enable-force-include-usage"]
Pair = tuple[Exchange, Exchange]  # under strain, and idle


def choose(history: History, sample: int) -> list[Exchange]:
    answered = [each for each in history.exchanges if each.status == 200 and each.error is None]
    rest = [each for each in answered if not history.met_a_kill(each)]
    return [*filter(history.met_a_kill, answered), *random.Random(0).sample(rest, min(sample, len(rest)))]


def repeat(server: Server, exchange: Exchange) -> Exchange:
    """Never as a stream, so that streams are checked against whole replies too."""
    case = exchange.case
    assert isinstance(case.body, dict)
    enough = {"max_tokens": len(exchange.answer.logprobs) + 8} if case.kind == "disconnect" else {}
    whole = replace(case, body=case.body | enough | {"stream": False}, leaves_after_events=None, leaves_after_s=None)
    return send(server.port, whole)


def find_faults(history: History, pairs: list[Pair], server: Server) -> dict[str, list[str]]:
    """By the promise that they break."""

    def about(exchange: Exchange, fault: str) -> str:
        return f"{exchange.case.kind}: {fault}. The request: {exchange.case.body!r:.1000}"

    malformed = [each for each in history.exchanges if each.case.kind == "malformed"]
    well_formed = [each for each in history.exchanges if each.case.kind != "malformed"]
    restarts, kills = history.metrics.get("firstlight:engine_restarts"), len(history.killed_at)
    lapses = {
        history.stuck: history.stuck,
        f"{restarts} restarts for {kills} kills": restarts != kills,
        "its log has a traceback": "Traceback" in server.log.read_text(),
        f"it ended with status {server.exit_status}": server.exit_status != 0,
    }
    lapses |= {f"/health gave {answer}": answer != 200 for answer in history.probes}
    return {
        "no request lost": [about(each, fault) for each in well_formed for fault in checks.losses(each)],
        "no answer altered": [about(pair[0], fault) for pair in pairs for fault in checks.alterations(*pair)]
        + ([] if pairs else ["nothing was compared"]),
        "malformed get 4xx": [about(each, fault) for each in malformed for fault in checks.wrong_refusals(each)],
        "levels stay level": [fault for item in series_of(history).items() for fault in checks.growth(*item)],
        "the server stays up": [str(fault) for fault, is_so in lapses.items() if is_so],
        "no process left": [f"process {pid} outlived the front" for pid in server.left_behind],
    }


def series_of(history: History) -> dict[str, list[float]]:
    levels = history.levels
    return {name: [each[name] for each in levels] for name in levels[0]} if len(levels) >= 3 else {}


def figures_of(history: History, pairs: list[Pair]) -> dict[str, float]:
    cut = [each for each, _ in pairs if history.met_a_kill(each)]
    return {
        "minutes": round(history.elapsed_s / 60, 1),
        "server's cores, on average": round(history.cpu_s / (history.elapsed_s or 1), 2),
        "requests": len(history.exchanges),
        **{f"  {kind}": count for kind, count in Counter(each.case.kind for each in history.exchanges).most_common()},
        "output tokens": sum(each.answer.num_tokens or 0 for each in history.exchanges),
        "kills": len(history.killed_at),
        "seconds to restart, median": round(statistics.median(history.restart_s or [0]), 1),
        "seconds to restart, longest": round(max(history.restart_s, default=0), 1),
        "probes of /health": len(history.probes),
        "compared with an idle run": len(pairs),
        "  that met a kill": len(cut),
        "  between tokens of a stream": sum(
            any((each.first_text_at or at) < at < each.ended_at for at in history.killed_at) for each in cut
        ),
        "logprobs compared": sum(len(scores) for each, _ in pairs for scores in each.answer.logprobs),
    }


def show(report: dict[str, Any]) -> None:
    for name, figure in report["figures"].items():
        print(f"{name:30}{figure:>10}")
    print(f"\n{'at rest, median of each third':30}")
    for name, series in report["levels"].items():
        print(f"{name:30}" + "".join(f"{level:10g}" for level in checks.thirds(series)))
    print()
    for promise, faults in report["faults"].items():
        print(f"{promise:30}{f'{len(faults)} FAULTS' if faults else 'yes':>10}", *faults[:3], sep="\n    ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flags", nargs="*", help="for the server")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--round-seconds", type=float, default=60)
    parser.add_argument("--kills", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--users", type=int, default=6)
    parser.add_argument("--think", type=float, default=6, help="mean seconds between a user's requests")
    parser.add_argument("--context", type=int, default=4096, help="in tokens; long prompts take up to half")
    parser.add_argument("--sample", type=int, default=60, help="requests to compare, beside those that met a kill")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("soak.json"), help="the server's log goes beside it")
    args = parser.parse_args()
    if args.rounds < 3:
        parser.error("a trend takes at least 3 rounds")
    load = Load(args.rounds, args.round_seconds, args.kills, args.users, args.think, args.context, args.seed)
    flags = [*FLAGS, f"--max-model-len={load.context}", *args.flags]

    with Server(args.model, flags, args.output.with_suffix(".log")) as server:
        history = strain(server, load)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(args.model, [*flags, "--no-enable-prefix-caching"], Path(folder, "log")) as fresh,
    ):
        pairs = [(each, repeat(fresh, each)) for each in choose(history, args.sample)]

    faults = find_faults(history, pairs, server)
    report = {"model": args.model, "flags": flags, "load": asdict(load), "figures": figures_of(history, pairs)}
    report |= {"levels": series_of(history), "faults": faults}
    args.output.write_text(json.dumps(report, indent=1))
    show(report)
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its servers are stopped too
    try:
        main()
    except StuckError as error:
        sys.exit(f"error: {error}")
