"""Fuzzes the parsers with atheris: `python -m tests.fuzz [--seconds N] [TARGET ...]`."""

import argparse
import sys
from pathlib import Path

from tests.fuzz.campaign import NAMES, fuzz

parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(NAMES)}; all by default")
parser.add_argument("--seconds", type=int, default=60, help="of CPU time, for each target")
parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="keeps the corpora and the findings")
arguments = parser.parse_args()
if unknown := set(arguments.targets) - set(NAMES):
    parser.error(f"no such target: {', '.join(sorted(unknown))}")

is_clean = True
for name in arguments.targets or NAMES:
    outcome = fuzz(name, arguments.folder / name, cpu_s=arguments.seconds)
    print(f"{name}: {outcome.runs:,} inputs, {outcome.edges:,} edges, {len(outcome.findings)} findings", flush=True)
    print(*outcome.findings, sep="\n", end="", flush=True)
    is_clean &= not outcome.findings
sys.exit(not is_clean)
