"""What can be checked of the deployment with no Docker engine."""

import os
import re
import shlex
import shutil
import subprocess
from urllib.parse import urlsplit

import pytest
import yaml

from autotune.cli import autotune
from tests.support import ROOT

PASSWORDS = {"REDIS_PASSWORD": "first-secret", "GRAFANA_PASSWORD": "second-secret"}
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
UNIT = (ROOT / "deploy/systemd/autotune-worker@.service").read_text()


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
    ours = ("_PASSWORD", "_BIND", "_VERSION", "_DEVICE", "_COMPILER")
    inherited = {name: value for name, value in os.environ.items() if not name.endswith(ours)}
    return subprocess.run(command, cwd=ROOT, env=inherited | passwords, capture_output=True, text=True)


def services_with(**settings):
    done = compose_config(PASSWORDS | settings)
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)["services"]


@pytest.fixture(scope="module")
def services():
    return services_with()


def parse(words):
    """Raises unless these are a command and flags that autotune has."""
    return autotune.get_command(None, words[0]).make_context(words[0], words[1:]).params


@pytest.mark.parametrize("missing", PASSWORDS)
def test_there_is_no_default_password(missing):
    done = compose_config({name: value for name, value in PASSWORDS.items() if name != missing})
    assert done.returncode and f"set {missing} in .env" in done.stderr


def test_ports_are_on_loopback_and_no_command_holds_a_password(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert "secret" not in str([(each.get("command"), each.get("healthcheck")) for each in services.values()])


def test_every_mounted_file_and_build_stage_exists(services):
    volumes = [volume for service in services.values() for volume in service.get("volumes", ())]
    mounted = {volume["target"]: ROOT / volume["source"] for volume in volumes if volume["type"] == "bind"}
    assert all(any(folder.iterdir()) for folder in mounted.values())
    assert (mounted["/etc/autotune"] / "start.sh").is_file() and (
        mounted["/etc/prometheus"] / "prometheus.yml"
    ).is_file()
    assert "/etc/grafana/provisioning" not in mounted  # that would hide the image's other folders
    dashboards, sources = (mounted[f"/etc/grafana/provisioning/{name}"] for name in ("dashboards", "datasources"))
    [provider] = yaml.safe_load((dashboards / "autotune.yml").read_text())["providers"]
    [source] = yaml.safe_load((sources / "prometheus.yml").read_text())["datasources"]
    assert f'"uid": "{source["uid"]}"' in (mounted[provider["options"]["path"]] / "throughput.json").read_text()

    stages = re.findall(r"FROM \S+ AS (\S+)", DOCKERFILE)
    assert {service["build"]["target"] for service in services.values() if "build" in service} <= set(stages)


def test_the_services_and_the_systemd_unit_use_flags_that_exist(services):
    parsed = {name: parse(service["command"]) for name, service in services.items() if "build" in service}
    assert {each.get("device") for each in parsed.values()} == {"CPU", "AMD:all", None}
    assert f"exporter:{parsed['exporter']['port']}" in (ROOT / "deploy/prometheus/prometheus.yml").read_text()
    start = re.search(r"ExecStart=(.*)", UNIT)[1].replace("${METRICS_PORT}", "9471")
    assert parse(shlex.split(start)[1:])["device"] == "%I"  # %i would leave the + of PCI+AMD escaped


def test_each_systemd_instance_has_settings_of_its_own_and_may_load_a_driver():
    assert re.findall(r"^EnvironmentFile=(.*)", UNIT, re.M) == ["/etc/autotune/worker.env", "-/etc/autotune/%I.env"]
    assert not re.search(r"^NoNewPrivileges", UNIT, re.M)


@pytest.fixture
def script(tmp_path):
    """Runs one of the NVIDIA image's scripts, among programs that only print."""

    def run(path, *words, tinygrad_chooses=""):
        for name, prints in (("python", tinygrad_chooses), ("autotune", '"$@"'), ("pip", '"$@"')):
            (tmp_path / name).write_text(f"#!/bin/sh\necho {prints}\n")
            (tmp_path / name).chmod(0o755)
        command = ["sh", path.replace("/opt/nvidia", f"{ROOT}/deploy/nvidia"), *words]
        return subprocess.run(command, env={"PATH": f"{tmp_path}:{os.defpath}"}, capture_output=True, text=True)

    assert "COPY deploy/nvidia /opt/nvidia" in DOCKERFILE and "!deploy/nvidia" in (ROOT / ".dockerignore").read_text()
    return run


def test_the_nvidia_worker_takes_tinygrad_s_choice_of_back_end_unless_told(services, script):
    _, path, default = services["worker-nvidia"]["entrypoint"]
    command = services["worker-nvidia"]["command"]
    for given, chosen, device in ((default, "CUDA", "CUDA:all"), (default, "NV", "NV:all"), ("CUDA", "NV", "CUDA:all")):
        assert parse(script(path, given, *command, tinygrad_chooses=chosen).stdout.split())["device"] == device
    no_card = script(path, default, *command, tinygrad_chooses="CPU")
    assert no_card.returncode and "no NVIDIA GPU opens" in no_card.stderr


def test_the_images_pin_their_compilers_and_nvrtc_comes_with_its_headers(services, script, tmp_path):
    arguments = services["worker-amd"]["build"]["args"] | services["worker-nvidia"]["build"]["args"]
    assert set(re.findall(r"ARG (\w+)=(\S+)", DOCKERFILE)) == set(arguments.items())
    assert int(arguments["LLVM_VERSION"]) >= 20
    installed = script("/opt/nvidia/install-nvrtc.sh", "12.4", tmp_path).stdout.split()
    assert installed[-2:] == ["nvidia-cuda-nvrtc-cu12==12.4.*", "nvidia-cuda-runtime-cu12==12.4.*"]
    assert str((tmp_path / "include").readlink()) == "nvidia/cuda_runtime/include"
    assert "must be 12.x or 13.x" in script("/opt/nvidia/install-nvrtc.sh", "11.8", tmp_path).stderr


def test_opening_the_dashboard_leaves_prometheus_on_loopback():
    opened = services_with(WEB_BIND="0.0.0.0")
    assert [opened[name]["ports"][0]["host_ip"] for name in ("grafana", "prometheus")] == ["0.0.0.0", "127.0.0.1"]


def test_our_images_are_built_at_each_start_and_the_others_are_pinned(services):
    for service in services.values():
        assert service["pull_policy"] == "build" if "build" in service else re.search(r":v?\d+\.\d+", service["image"])


@pytest.mark.parametrize("own", [{}, {"WORKER_PASSWORD": "third", "READER_PASSWORD": "fourth"}])
def test_each_service_has_its_role_with_the_password_that_redis_is_given(own):
    services = services_with(**own)
    for name in (name for name, service in services.items() if "build" in service):
        url = urlsplit(services[name]["environment"]["AUTOTUNE_REDIS_URL"])
        assert url.username == ("reader" if name == "exporter" else "worker")
        variable = f"{url.username.upper()}_PASSWORD"
        assert url.password == services["redis"]["environment"][variable] == own.get(variable, "first-secret")


def test_the_amd_worker_compiles_with_rocm_unless_told(services):
    stages = {stage: image for image, stage in re.findall(r"FROM (\S+) AS (\S+)", DOCKERFILE)}
    assert stages[services["worker-amd"]["build"]["target"]].startswith("rocm/")
    assert stages[services_with(AMD_COMPILER="llvm")["worker-amd"]["build"]["target"]] == "clang"


def test_the_service_gets_the_compilers_of_the_shell_that_sets_it_up(tmp_path):
    def write(**variables):
        command = ["sh", ROOT / "deploy/systemd/worker-env.sh"]
        return subprocess.run(
            command, env={"PATH": f"{tmp_path}:{os.defpath}"} | variables, capture_output=True, text=True
        )

    (tmp_path / "clang-19").touch(0o755)
    given = {"AUTOTUNE_REDIS_URL": 'redis://worker:a"b\\c@host', "LLVM_PATH": "/opt/my llvm/libLLVM.so"}
    written = dict(each.split("=", 1) for each in shlex.split(write(CC="clang-19", **given).stdout))
    assert written == given | {"CC": str(tmp_path / "clang-19")}
    assert "clang-99 was not found" in write(CC="clang-99", **given).stderr
    assert "AUTOTUNE_REDIS_URL" in write().stderr


def test_a_role_that_the_file_lacks_is_named(tmp_path):
    (tmp_path / "roles.acl").write_text("user reader off +get\n")
    command = ["sh", shutil.copy(ROOT / "deploy/redis/start.sh", tmp_path)]
    done = subprocess.run(command, env={"PATH": os.defpath, "REDIS_PASSWORD": "x"}, capture_output=True, text=True)
    assert done.returncode == 1 and "has no line that starts with 'user worker off '" in done.stderr
