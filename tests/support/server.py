"""Runs `firstlight` as a user would."""

import http.client
import json
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = str(Path(sys.executable).with_name("firstlight"))


def wait_until(condition, timeout_s=120):
    """The timeout only ends a test that hangs: nothing here is a measure of speed."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log: Path

    @property
    def client(self):
        import openai  # `make test-gpu` does without it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def connect(self):
        return closing(http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=600))

    def request(self, path, body=None, method=None, **headers):
        """The response, with its text as `body`. A body that is not bytes is sent as JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | {key.replace("_", "-"): text for key, text in headers.items()}
        with self.connect() as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
            response = connection.getresponse()
            response.body = response.read().decode()
        return response

    def json(self, path, body=None, **headers):
        return json.loads(self.request(path, body, **headers).body)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("/metrics").body)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, name
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_for_log(self, pattern):
        def search():
            is_alive, text = self.process.poll() is None, self.log.read_text()
            assert is_alive or re.search(pattern, text), text
            return re.search(pattern, text)

        return wait_until(search)

    def is_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(self.metric(f"vllm:{name}") for name in gauges)

    @property
    def engine(self):
        return psutil.Process(self.process.pid).children()[0]


@contextmanager
def launch(folder, model, *flags, env=None, wrapper=(), program=COMMAND, cwd=None):
    """Yields as soon as the port is open."""
    log = folder / "server.log"
    with log.open("w") as file:
        command = [*wrapper, program, "serve", str(model), "--host", "127.0.0.1", "--port", "0", *map(str, flags)]
        process = subprocess.Popen(command, stdout=file, stderr=file, env=env, cwd=cwd)
    server = Server(process, "", log)
    try:
        server.url = server.wait_for_log(r"listening on ([^\s\"]+)[\s\"]")[1]
        yield server
    finally:
        process.kill()
        process.wait()


@contextmanager
def serve(folder, model, *flags, **keywords):
    with launch(folder, model, *flags, **keywords) as server:
        server.wait_for_log("ready in")
        yield server
