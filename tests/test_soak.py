"""benchmarks/soak.py, for seconds on a hollow model: a sound server passes, and a faulty one fails."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.shapes import write_shape

pytestmark = pytest.mark.full

SOAK = Path(__file__).parents[1] / "benchmarks" / "soak.py"
SHORT = "--rounds 3 --round-seconds 5 --think 0.02 --context 512 --sample 30"
FAULTY_FRONT = """
import sys

if "serve" in sys.orig_argv and "--no-enable-prefix-caching" not in sys.orig_argv:
    import os, subprocess, threading
    from firstlight.engine.jobs import Held
    from firstlight.engine.ranks import Ranks
    from firstlight.server.errors import HttpError

    resumed, start, response, hoard = Held.resumed, Ranks.start, HttpError.response, []

    def forget_last_token(held, *rest):
        job = resumed(held, *rest)
        del job.output[-1:]
        return job

    def leak(*arguments):
        for _ in range(4):
            hoard.append((os.dup(2), os.urandom(2**22)))
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        start(*arguments)

    def blame_self(error, path):
        error.status = 500
        return response(error, path)

    Held.resumed, Ranks.start, HttpError.response = forget_last_token, leak, blame_self
    subprocess.run("sleep 600 &", shell=True)
"""


def soak(folder, **variables):
    model, output = write_shape(folder, "hollow"), folder / "soak.json"
    command = [sys.executable, SOAK, "--model", model, *SHORT.split(), "--output", output, "--", "--load-format=dummy"]
    status = subprocess.run(command, env=os.environ | variables).returncode
    return status, json.loads(output.read_text())


def test_a_server_loses_and_alters_nothing_while_its_engine_is_killed(tmp_path):
    status, report = soak(tmp_path)
    faults, figures = report["faults"], report["figures"]
    assert status == any(faults.values())
    rises = faults.pop("levels stay level")  # memory and pools of threads take longer than this to settle
    assert [rise for rise in rises if "MiB" not in rise and "front threads" not in rise] == []
    assert faults == {promise: [] for promise in faults}
    assert figures["kills"] == 3
    assert figures["compared with an idle run"] > figures["  that met a kill"] > 0


def test_the_soak_finds_a_faulty_servers_faults(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_FRONT)
    status, report = soak(tmp_path, PYTHONPATH=str(tmp_path))
    found = {promise: "\n".join(faults) for promise, faults in report["faults"].items()}
    assert status == 1
    assert "it was cut at" in found["no request lost"]
    assert "it differs in text, logprobs" in found["no answer altered"]
    assert "status 500" in found["malformed get 4xx"]
    assert all(f"front {what} rose" in found["levels stay level"] for what in ("MiB", "threads", "descriptors"))
    assert "outlived the front" in found["no process left"]
