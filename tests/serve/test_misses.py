import subprocess
import sys

from autotune.db.connection import Connection
from autotune.store import Store
from tests.support import eventually, free_port, program, use_up_budgets


def test_misses_are_submitted_once_with_their_counts_and_the_next_run_hits(warm_cli, candidates_win):
    for note in ("submitted 2 for tuning", "2 submitted but not tuned yet;"):
        assert note in warm_cli.run(*program("layer.py", "jit"), flags=["--submit-misses"]).stderr
    [waiting] = warm_cli.json("status")
    assert (waiting["workload"], waiting["state"]) == ("misses of layer.py", "waiting")
    worker = warm_cli.start("worker", "--burst")
    with Connection() as connection:
        eventually(lambda: list(Store(connection.redis).all_records()))
        use_up_budgets(Store(connection.redis))
    assert worker.wait(60) == 0
    assert [kernel["calls"] for kernel in warm_cli.json("report", waiting["id"])["targets"][0]["kernels"]] == [5, 5]
    last = warm_cli.run(*program("layer.py"), flags=["--submit-misses"]).stderr
    assert last.startswith("autotune: 2 of 2 kernels hit, ")
    assert "submitted" not in last


def test_enable_submits_a_bounded_number_and_loads_no_rq(server, cli):
    code = """
import sys, autotune, autotune.serve.misses
from tinygrad import Tensor
autotune.serve.misses.MOST_KERNELS = 3
autotune.enable(submit_misses=True)
for size in range(2, 9): (Tensor.empty(size) + 1).realize()
autotune.disable()
assert "rq" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert len(server.client.keys("autotune:1:kernel:*")) == 3
    assert len(cli.json("status")) == 1


def test_with_redis_down_the_program_still_runs(cli):
    flags = ["--submit-misses", "--redis", f"redis://127.0.0.1:{free_port()}"]
    assert "cannot read Redis" in cli.run(*program("layer.py"), flags=flags).stderr
