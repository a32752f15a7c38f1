"""The shipped config, rules and dashboard, against a real Prometheus that scrapes a real run."""

import contextlib
import json
import math
import re
import shutil
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest

from autotune.fleet.presence import Heartbeat, Presence
from tests.support import DUMMY, HARDWARE, ROOT, eventually, fetch, free_port, program, scrape, use_up_budgets

CONFIG = ROOT / "deploy" / "prometheus"


@pytest.mark.parametrize(
    "words",
    [("check", "config", CONFIG / "prometheus.yml"), ("test", "rules", Path(__file__).with_name("alerts_test.yml"))],
)
def test_promtool(words):
    done = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def query(server, cli, tmp_path):
    exporter, web, folder = free_port(), free_port(), shutil.copytree(CONFIG, tmp_path / "prometheus")
    cli.start("exporter", "--port", exporter)
    text = (folder / "prometheus.yml").read_text().replace("exporter:9470", f"127.0.0.1:{exporter}")
    (folder / "prometheus.yml").write_text(text.replace("10s", "500ms"))
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command.append("--scrape.discovery-reload-interval=100ms")
    with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{web}"], cwd=folder) as prometheus:

        def values(expression):
            reply = fetch(web, f"/api/v1/query?{urlencode({'query': expression})}")
            found = [float(each["value"][1]) for each in json.loads(reply)["data"]["result"]] if reply else []
            return [value for value in found if not math.isnan(value)]

        yield values
        prometheus.kill()


def dashboard_queries():
    panels = json.loads((ROOT / "deploy/grafana/dashboards/throughput.json").read_text())["panels"]
    return [re.sub(r"\$__\w+", "5m", each["expr"]) for panel in panels for each in panel["targets"]]


def test_a_fleet_with_no_workers_shows_zeros_and_one_with_no_redis_shows_nothing(query, server):
    counts = [each for each in dashboard_queries() if "histogram_quantile" not in each and " / " not in each]
    eventually(lambda: query("autotune_redis_up") == [1])
    assert counts and [each for each in counts if set(query(each)) != {0}] == []
    server.stop()
    eventually(lambda: query("autotune_redis_up") == [0])
    assert [each for each in counts if "rate(" not in each and query(each)] == []
    server.start()


def test_discovery_leaves_out_other_machines_loopback_addresses_and_says_so(store, cli):
    here = socket.gethostname()
    addresses = {"a": "127.0.0.1:9471", "b": "[::1]:9471", "c": "localhost:9471", "d": "d:9471", here: "127.0.0.1:9471"}
    exporter = cli.start("exporter", "--port", port := free_port())
    with contextlib.ExitStack() as workers:
        for host, address in addresses.items():
            workers.enter_context(Heartbeat(store, Presence(HARDWARE, "CPU", host, address)))
        listed = json.loads(eventually(lambda: fetch(port, "/discovery")))
    assert {each["labels"]["host"]: each["targets"] for each in listed} == {"d": ["d:9471"], here: ["127.0.0.1:9471"]}
    exporter.terminate()
    assert sorted(re.findall(r"workers on (\w+), .*--metrics-host", exporter.communicate()[1])) == ["a", "b", "c"]


def test_every_dashboard_query_returns_data(query, cli, store, candidates_win):
    app = program("layer.py")
    cli.start("worker", "--metrics-port", free_port())
    eventually(lambda: query('up{job="autotune-workers", card="CPU"} == 1'))  # found through service discovery
    waiting = cli.start("submit", "--budget", "10m", "--wait", "--", *app)
    eventually(lambda: query("autotune_model_seconds_saved_total > 0"))
    use_up_budgets(store)
    assert waiting.wait(60) == 0
    cli.run(*app)
    eventually(lambda: query('autotune_lookups_total{result="hit"}') == [2])
    assert query("autotune_records") == [2] and query("autotune_model_seconds_saved_total > 0")

    queries = [each.partition(" or on () ")[0] for each in dashboard_queries()]
    alerted = set(re.findall(r"autotune_\w+", (CONFIG / "alerts.yml").read_text()))
    assert queries and alerted and [each for each in (*queries, *alerted) if not query(each)] == []


def test_the_exporter_sees_a_queue_with_no_worker_and_outlives_redis(server, cli):
    port = free_port()
    cli.start("exporter", "--port", port)
    submission = cli("submit", *DUMMY, "--device", "AMD").stdout.strip()
    server.client.hset("autotune:1:lookups", "hit:anything-at-all", 1)
    series = eventually(lambda: scrape(port))
    assert series['autotune_submissions{device="AMD",state="waiting"}'] == 1
    assert series['autotune_submission_wait_seconds{device="AMD"}'] > 0
    assert submission not in str(series) and "anything" not in str(series)
    server.stop()
    assert scrape(port) == {"autotune_redis_up": 0}
    server.start()
    assert scrape(port).keys() == series.keys()
