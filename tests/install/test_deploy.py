"""The examples in deploy/, held against their formats and a real server. No container, cluster or systemd runs."""

import json
import os
import re
import shlex
import signal
import subprocess
from collections import defaultdict
from pathlib import Path
from string import Template

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from firstlight.cli.serve import parse
from firstlight.config.catalogue import for_server
from firstlight.diagnose.report import TERMINATION_LOG
from firstlight.server.run import _FLUSH_S
from tests.support import faults
from tests.support.server import COMMAND, launch, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
DEPLOYMENT, SERVICE = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
TEMPLATE = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = TEMPLATE["spec"]["containers"]
PROBES = [CONTAINER[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
UNIT_TEXT = (DEPLOY / "firstlight.service").read_text()
UNIT = dict(re.findall(r"^(\w+)=(.*)", UNIT_TEXT, re.M))
UNIT_VARIABLES = dict(each.split("=") for each in " ".join(re.findall(r"^Environment=(.*)", UNIT_TEXT, re.M)).split())
DASHBOARD = json.loads((DEPLOY / "grafana.json").read_text())
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4, "ignore_eos": True}


def server_options(arguments):
    assert arguments[0] == "serve"
    return for_server(parse(arguments[1:]))[1]


def unit_command(key, **variables):
    return [COMMAND, *shlex.split(Template(UNIT[key]).substitute(UNIT_VARIABLES, **variables))[1:]]


def test_the_pod_listens_where_it_is_probed_and_outlasts_its_own_shutdown():
    options, (port,) = server_options(CONTAINER["args"]), CONTAINER["ports"]
    assert (options.host, options.port) == ("0.0.0.0", port["containerPort"])
    assert TEMPLATE["metadata"]["annotations"]["prometheus.io/port"] == str(options.port)
    assert {SERVICE["spec"]["ports"][0]["targetPort"], *(probe["httpGet"]["port"] for probe in PROBES)} == {"http"}
    assert (
        SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["selector"]["matchLabels"] == TEMPLATE["metadata"]["labels"]
    )
    stopping_s = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"] + options.shutdown_timeout + _FLUSH_S
    assert stopping_s < TEMPLATE["spec"]["terminationGracePeriodSeconds"]
    assert PROBES[0]["periodSeconds"] * PROBES[0]["failureThreshold"] < DEPLOYMENT["spec"]["progressDeadlineSeconds"]
    assert Path(CONTAINER["terminationMessagePath"]) == TERMINATION_LOG


def test_the_unit_listens_on_loopback_and_outlasts_its_own_shutdown():
    options = server_options(unit_command("ExecStart")[1:])
    assert options.host == "127.0.0.1"
    assert options.shutdown_timeout + _FLUSH_S < int(UNIT["TimeoutStopSec"])


@pytest.mark.full
@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_manifests_fit_the_schema_of_kubernetes(version):
    from kubernetes_validate import validate

    assert [validate(each, version, strict=True) for each in (DEPLOYMENT, SERVICE)] == [version, version]


@pytest.mark.full
def test_systemd_finds_nothing_to_say_of_the_unit(tmp_path):
    (unit := tmp_path / "firstlight.service").write_text(UNIT_TEXT.replace("/opt/firstlight/bin/firstlight", COMMAND))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, [line for line in done.stderr.splitlines() if unit.name in line]) == (0, [])


@pytest.fixture(scope="module")
def image():
    """Each instruction's arguments, in the Dockerfile's last stage and those under it."""
    from dockerfile_parse import DockerfileParser

    stages = {}
    for each in DockerfileParser(str(DEPLOY)).structure:
        if each["instruction"] == "FROM":
            base, _, name = each["value"].partition(" AS ")
            stages[name] = stage = defaultdict(list, {key: list(old) for key, old in stages.get(base, {}).items()})
        elif stages:
            stage[each["instruction"]].append(each["value"])
    return stage


@pytest.mark.full
def test_the_image_has_no_compiler_and_is_what_the_pod_expects(image):
    installs = re.findall(r"apt-get install ([^&]*)", " ".join(image["RUN"]))
    assert " ".join(installs).split() == ["--yes", "--no-install-recommends", "ca-certificates", "python3"]
    assert image["USER"] == ["{runAsUser}:{runAsGroup}".format(**TEMPLATE["spec"]["securityContext"])] != ["0:0"]
    assert image["EXPOSE"] == [str(server_options(["serve", "model"]).port)]
    assert json.loads(image["ENTRYPOINT"][0]) == [Path(COMMAND).name]
    variables = dict(each.split("=") for each in " ".join(image["ENV"]).split())
    writable = {mount["mountPath"] for mount in CONTAINER["volumeMounts"]} & set(image["VOLUME"])
    assert {str(Path(variables[name]).parent) for name in ("HF_HOME", "FIRSTLIGHT_REPORT_FILE")} == writable


@pytest.mark.full
def test_probes_need_no_key_and_follow_a_start_and_an_engine_restart(image, tiny_llama, tmp_path):
    flags = [flag for flag in CONTAINER["args"][2:] if not flag.startswith("--port")]
    secrets = {each["name"]: "a-long-key" for each in CONTAINER["env"] if "optional" not in str(each)}
    env = faults.inject(tmp_path, faults.gated, str(tmp_path)) | secrets
    with launch(tmp_path, tiny_llama, *flags, env=env) as server:

        def probe():
            check = image["HEALTHCHECK"][0].partition("CMD ")[2].replace("127.0.0.1:8000", server.url)
            docker = subprocess.run(check.replace("firstlight", COMMAND), shell=True).returncode
            return {server.request(each["httpGet"]["path"]).status for each in PROBES}, docker

        for phase in ("importing", "self-testing", "warming-up"):
            (tmp_path / phase).touch()
        wait_until((tmp_path / "at-loading").exists)
        assert probe() == ({503}, 1)
        (tmp_path / "loading").touch()
        server.wait_for_log("ready in")
        assert probe() == ({200}, 0)
        assert server.request(TEMPLATE["metadata"]["annotations"]["prometheus.io/path"]).status == 200
        assert server.request("/v1/chat/completions", CHAT).status == 401
        (tmp_path / "loading").unlink()
        server.engine.kill()
        wait_until(lambda: server.metric("firstlight:replicas_ready") == 0)
        assert probe() == ({200}, 0)
        server.process.terminate()
        assert server.process.wait() == 0


@pytest.mark.full
def test_the_units_commands_start_and_stop_a_server_and_only_a_wrong_option_is_final(tiny_llama, tmp_path):
    env = os.environ | {"FIRSTLIGHT_REPORT_FILE": str(tmp_path / Path(UNIT_VARIABLES["FIRSTLIGHT_REPORT_FILE"]).name)}

    def status(**variables):
        return str(subprocess.run(unit_command("ExecStart", PORT=0, **variables), env=env).returncode)

    assert status(MODEL=tiny_llama, ARGS="--max-num-seqs many") == UNIT["RestartPreventExitStatus"]
    assert status(MODEL=tmp_path / "not-mounted-yet") not in ("0", UNIT["RestartPreventExitStatus"])
    assert "model-path-not-found" in (tmp_path / "last-failure.txt").read_text()

    command = unit_command("ExecStart", MODEL=tiny_llama, PORT=0)
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(found[1] for line in process.stderr if (found := re.search(r"listening on \S+:(\d+)", line)))
            assert subprocess.run(unit_command("ExecStartPost", PORT=port)).returncode == 0
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


@pytest.fixture(scope="module")
def exported(server):
    """The labels of each series by its name, with the two that Prometheus adds, and the names of the counters."""
    server.request("/v1/chat/completions", CHAT)
    series, counters = defaultdict(list), set()
    for family in text_string_to_metric_families(server.request("/metrics").body):
        for sample in family.samples:
            series[sample.name].append(sample.labels | {"job": "any", "instance": "any"})
            counters |= {sample.name} if family.type in ("counter", "histogram") else set()
    return series, counters


def labels_left(query, series, counters):
    """The labels of a query's result. Fails on any name or label that the server lacks, or a rate of the wrong type."""
    import promql_parser as promql

    def visit(node, in_rate=False):
        match node:
            case promql.VectorSelector():
                assert node.name in series, f"no metric {node.name}"
                assert (node.name in counters) == in_rate, f"`rate` is for counters, and all of them: {node.name}"
                labels = set(series[node.name][0])
                assert {each.name for each in node.matchers.matchers} <= labels, f"a label is not {node.name}'s"
                return labels
            case promql.MatrixSelector():
                return visit(node.vector_selector, in_rate)
            case promql.AggregateExpr():
                kept = set(node.modifier.labels if node.modifier else ())
                assert kept <= visit(node.expr), "it groups by a label that is not there"
                return kept
            case promql.BinaryExpr():
                assert visit(node.lhs) == visit(node.rhs), "the two sides would not match"
                return visit(node.lhs)
            case promql.Call():
                labels = visit(node.args[-1], node.func.name == "rate")
                assert ("le" in labels) >= (node.func.name == "histogram_quantile"), "the buckets are summed away"
                return labels - {"le"} if node.func.name == "histogram_quantile" else labels
        raise NotImplementedError(node)

    assert set(re.findall(r"\$(?!__)(\w+)", query)) <= {each["name"] for each in DASHBOARD["templating"]["list"]}
    return visit(promql.parse(query.replace("$__rate_interval", "1m")))


@pytest.mark.full
def test_the_dashboard_asks_only_for_what_the_server_exports(exported):
    asked = [
        (target["expr"], set(re.findall(r"{{(\w+)}}", target["legendFormat"])))
        for panel in DASHBOARD["panels"]
        for target in panel["targets"]
    ]
    assert asked
    for query, legend in asked:
        assert labels_left(query, *exported) == legend, query
    for variable in DASHBOARD["templating"]["list"][1:]:
        query, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert label in labels_left(query, *exported)


@pytest.mark.full
@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("rate(vllm:generation_tokens[1m])", "no metric"),
        ("sum(vllm:generation_tokens_total)", "for counters"),
        ('firstlight:replicas_ready{model_name="a"}', "a label is not"),
        ("sum by (finish_reason) (rate(vllm:request_success_total[1m]))", "groups by"),
        ("histogram_quantile(0.5, sum(rate(vllm:e2e_request_latency_seconds_bucket[1m])))", "summed away"),
    ],
)
def test_a_mistaken_query_would_be_caught(exported, query, complaint):
    with pytest.raises(AssertionError, match=complaint):
        labels_left(query, *exported)
