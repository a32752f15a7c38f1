"""What can be checked of the deployment with no Docker engine."""

import os
import re
import shlex
import subprocess

import pytest
import yaml

from autotune.cli import autotune
from tests.support import ROOT

PASSWORDS = {"REDIS_PASSWORD": "first-secret", "GRAFANA_PASSWORD": "second-secret"}


def compose_config(passwords):
    command = [
        "docker-compose",
        "--env-file",
        "deploy/env.example",
        "--profile",
        "amd",
        "--profile",
        "nvidia",
        "config",
    ]
    inherited = {name: value for name, value in os.environ.items() if not name.endswith(("_PASSWORD", "_BIND"))}
    return subprocess.run(command, cwd=ROOT, env=inherited | passwords, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    done = compose_config(PASSWORDS)
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)["services"]


def parse(words):
    """Raises unless these are a command and flags that autotune has."""
    return autotune.get_command(None, words[0]).make_context(words[0], words[1:]).params


@pytest.mark.parametrize("missing", PASSWORDS)
def test_there_is_no_default_password(missing):
    done = compose_config({name: value for name, value in PASSWORDS.items() if name != missing})
    assert done.returncode and f"set {missing} in .env" in done.stderr


def test_ports_are_on_loopback_and_no_command_holds_a_password(services):
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", ())] == ["127.0.0.1"] * 3
    assert "secret" not in str([(each.get("command"), each.get("healthcheck")) for each in services.values()])


def test_every_mounted_file_and_build_stage_exists(services):
    volumes = [volume for service in services.values() for volume in service.get("volumes", ())]
    mounted = {volume["target"]: ROOT / volume["source"] for volume in volumes if volume["type"] == "bind"}
    assert len(mounted) == 4 and all(any(folder.iterdir()) for folder in mounted.values())
    assert (mounted["/etc/autotune"] / "start.sh").is_file() and (
        mounted["/etc/prometheus"] / "prometheus.yml"
    ).is_file()
    provisioning = mounted["/etc/grafana/provisioning"]
    [provider] = yaml.safe_load((provisioning / "dashboards/autotune.yml").read_text())["providers"]
    [source] = yaml.safe_load((provisioning / "datasources/prometheus.yml").read_text())["datasources"]
    assert f'"uid": "{source["uid"]}"' in (mounted[provider["options"]["path"]] / "throughput.json").read_text()

    stages = re.findall(r"FROM \S+ AS (\w+)", (ROOT / "deploy/Dockerfile").read_text())
    assert {service["build"]["target"] for service in services.values() if "build" in service} <= set(stages)


def test_the_services_and_the_systemd_unit_use_flags_that_exist(services):
    parsed = {name: parse(service["command"]) for name, service in services.items() if "build" in service}
    assert {each.get("device") for each in parsed.values()} == {"CPU", "AMD:all", "NV:all", None}
    assert f"exporter:{parsed['exporter']['port']}" in (ROOT / "deploy/prometheus/prometheus.yml").read_text()
    unit = (ROOT / "deploy/systemd/autotune-worker@.service").read_text().replace("${METRICS_PORT}", "9471")
    assert parse(shlex.split(re.search(r"ExecStart=(.*)", unit)[1])[1:])["device"] == "%i"
