import json
import os
import re
import shutil
import subprocess
from unittest.mock import patch

import kubernetes_validate
import pytest

from lendstream.cli import build_app
from lendstream.config import Config, load_config
from tests.deploy.files import DEPLOY, ROOT, alerts, kubernetes_objects, read_yaml
from tests.support.monitoring import program

SECRETS = (
    "LENDSTREAM_MONITOR_TOKEN",
    "LENDSTREAM_GATEWAY_TOKEN",
    "LENDSTREAM_WEBHOOK_SECRET",
    "GRAFANA_PASSWORD",
)
VARIABLES = {name: f"value-of-{name}" for name in (*SECRETS, "LENDSTREAM_WEBHOOK_URL")} | {"LENDSTREAM_BUNDLE": "/b"}


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def compose_config(variables, *options):
    has_plugin = shutil.which("docker") and not run("docker", "compose", "version").returncode
    compose = ("docker", "compose") if has_plugin else (program("docker-compose"),)
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES} | variables
    return run(*compose, *options, "--env-file", os.devnull, "config", "--format", "json", cwd=DEPLOY, env=environment)


@pytest.fixture(scope="module")
def services():
    result = compose_config(VARIABLES)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def check_container(arguments, volumes, variables):
    with patch.dict(os.environ, dict.fromkeys(variables, "set")):
        options = build_app(arguments[0]).parse_args(arguments, exit_on_error=False)[1].arguments
    for name in options.keys() & {"data_dir", "out", "config"}:
        assert any(options[name].is_relative_to(volume) for volume in volumes), f"{name} is on no volume"
    if arguments[0] != "topics":
        assert (options["host"], options["port"]) == ("0.0.0.0", 8080)
        assert arguments[0] in ("worker", "ingest") or "LENDSTREAM_TOKEN" in variables


@pytest.mark.parametrize("secret", SECRETS)
def test_compose_has_no_default_secret(secret):
    result = compose_config(VARIABLES | {secret: ""})
    assert result.returncode and secret in result.stderr


def test_compose_publishes_ports_on_loopback_only(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}


def test_compose_runs_real_commands_on_volumes_of_their_own(services):
    ours = [service for service in services.values() if "build" in service]
    assert {one["command"][0] for one in ours} == {"topics", "worker", "gateway", "dispatch", "record", "monitor"}
    for service in ours:
        volumes = [volume["target"] for volume in service.get("volumes", ())]
        check_container(service["command"], volumes, service["environment"])
    mounts = [volume for service in services.values() for volume in service.get("volumes", ())]
    named = [volume["source"] for volume in mounts if volume["type"] == "volume"]
    assert len(named) == len(set(named))
    assert all(os.path.exists(one["source"]) for one in mounts if one["type"] == "bind" and one["source"] != "/b")


def test_compose_can_add_ingest():
    result = compose_config(VARIABLES | {"LENDSTREAM_MAPPING": "/m"}, "-f", "compose.yaml", "-f", "compose.ingest.yaml")
    assert result.stderr == ""
    ingest = json.loads(result.stdout)["services"]["ingest"]
    check_container(ingest["command"], [volume["target"] for volume in ingest["volumes"]], ingest["environment"])
    assert "ports" not in ingest


def test_prometheus_scrapes_every_service(services):
    jobs = read_yaml("prometheus/prometheus.yml")["scrape_configs"]
    targets = {target for job in jobs for target in job.get("static_configs", [{}])[0].get("targets", ())}
    assert targets == {f"{name}:8080" for name, service in services.items() if "--port" in (service["command"] or ())}
    in_cluster = read_yaml("prometheus/kubernetes.yml")["scrape_configs"]
    assert [job["job_name"] for job in in_cluster] == [job["job_name"] for job in jobs]
    headless = {one["metadata"]["name"] for one in kubernetes_objects() if one["spec"].get("clusterIP") == "None"}
    assert {job["dns_sd_configs"][0]["names"][0].partition(".")[0] for job in in_cluster} == headless


@pytest.mark.parametrize("name", ["prometheus.yml", "kubernetes.yml"])
def test_promtool_accepts_the_configuration(name):
    result = run(program("promtool"), "check", "config", "--syntax-only", DEPLOY / "prometheus" / name)
    assert not result.returncode, result.stdout + result.stderr


def test_every_alert_fires_in_promtools_tests_and_has_a_runbook_entry():
    result = run(program("promtool"), "test", "rules", DEPLOY / "prometheus/alerts.test.yml")
    assert not result.returncode, result.stdout + result.stderr
    cases = [case for test in read_yaml("prometheus/alerts.test.yml")["tests"] for case in test["promql_expr_test"]]
    fired = {
        name for case in cases for one in case["exp_samples"] for name in re.findall(r"Lendstream\w+", one["labels"])
    }
    assert fired == alerts().keys()
    _, _, runbook = (ROOT / "docs/operations.md").read_text().partition("\n## Runbook\n")
    assert re.findall(r"^### (\w+)$", runbook, re.MULTILINE) == list(alerts())


def test_the_manifests_fit_the_kubernetes_schemas_and_run_real_commands():
    commands = set()
    for manifest in kubernetes_objects():
        kubernetes_validate.validate(manifest, kubernetes_validate.utils.latest_version(), strict=True)
        if template := manifest["spec"].get("template"):
            (container,) = template["spec"]["containers"]
            mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
            claims = [claim["metadata"] for claim in manifest["spec"].get("volumeClaimTemplates", ())]
            assert mounts.keys() == {volume["name"] for volume in template["spec"]["volumes"] + claims}
            assert mounts["kafka-tls"] == "/kafka-tls"
            assert template["spec"]["securityContext"]["runAsNonRoot"]
            check_container(container["args"], mounts.values(), [one["name"] for one in container.get("env", ())])
            commands.add(container["args"][0])
    assert commands == {"topics", "worker", "ingest", "gateway", "dispatch", "record", "monitor"}
    assert load_config(DEPLOY / "kubernetes/lendstream.toml") == Config()


def test_the_image_is_built_from_files_that_exist_and_are_let_in():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    copied = {name for line in re.findall(r"^COPY ([^-].*) \S+$", dockerfile, re.MULTILINE) for name in line.split()}
    assert copied == set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / name).exists() for name in copied)
