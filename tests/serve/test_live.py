"""A running program takes up records that are stored after it started."""

import re
import signal
import sys
from pathlib import Path

import pytest

from autotune.model.candidate import Opt
from tests.records import LISTED
from tests.support import Serving, program


def is_tuned(state):
    return LISTED in state["opts"]


def test_a_captured_jit_swaps_a_record_in_and_keeps_it_when_the_next_one_fails(put):
    autotune = Path(sys.executable).with_name("autotune")
    with Serving(autotune, "run", "--live", "--submit-misses", "--", *program("serving.py", "jit")) as server:
        assert not is_tuned(server.step())
        put()
        stats = server.until(is_tuned)["stats"]
        assert (stats["hits"], stats["tuned"], 0 < stats["covered"] < 1) == (1, 1, True)
        put((Opt("UPCAST", 0, 5),))
        assert is_tuned(server.until(lambda state: state["stats"]["errors"]))
    *news, last = server.errors.splitlines()
    assert "autotune: swapped in new code for 1 kernel" in news
    assert any(re.fullmatch(r"autotune: submitted [12] kernels? for tuning", line) for line in news)
    assert "the old program stays" in last
    overall, at_the_end = map(int, re.search(r"(\d+)% of the time covered, (\d+)% at the end", last).groups())
    assert at_the_end > overall


def test_steps_go_on_while_redis_is_frozen_and_records_follow_when_it_is_back(put, server):
    with Serving(*program("serving.py", "enable", "live")) as serving:
        serving.step()
        server.process.send_signal(signal.SIGSTOP)
        assert not is_tuned(serving.until(lambda state: state["stats"]["errors"]))
        server.process.send_signal(signal.SIGCONT)
        put()
        serving.until(is_tuned)


@pytest.mark.parametrize("redis_was_down", [False, True])
def test_without_live_a_miss_and_a_redis_error_expire(put, server, redis_was_down):
    if redis_was_down:
        server.stop()
    with Serving(*program("serving.py", "enable")) as serving:
        assert serving.step()["stats"]["errors"] == redis_was_down
        if redis_was_down:
            server.start()
        put()
        assert serving.until(is_tuned)["stats"]["hits"] == 1
