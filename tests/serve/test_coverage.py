"""How much of a program's time ran on searched records."""

import sys

import pytest

from autotune import settings
from autotune.errors import UsageError
from autotune.model.record import Verdict
from autotune.serve.offers import Runs
from autotune.serve.usage import Usage, summary
from tests.support import program


def test_kernels_weigh_by_time_and_calls_and_unsearched_ones_hit_without_covering():
    usage = Usage()
    usage.add(
        [
            Runs("a", "t", "CPU", "tuned", "", "matmul", "8x8", 3, 2.0, 1.0, 1e10),
            Runs("b", "t", "CPU", "unsearched", "", "copy", "8", 1, 2.0, 2.0, 1e10),
            Runs("c", "t", "CPU", "missed", "never submitted", "conv", "9", 2, operations=1e10),
        ]
    )
    stats = usage.stats(errors=0)
    assert (stats["hits"], stats["tuned"], stats["unsearched"], stats["misses"]) == (2, 1, 1, 1)
    assert stats["covered"] == pytest.approx(3 / 9, abs=1e-4)
    assert "heaviest: conv 9 (44%, never submitted), copy 8 (22%, unsearched)" in summary(stats, [])


def test_require_exits_3_below_the_share_and_keeps_a_failed_command_s_code(put, cli):
    put((), index=1, verdict=Verdict.DEFAULT)
    short = cli.run(*program("layer.py"), flags=["--require", "90%"], code=3)
    assert "heaviest: matmul" in short.stderr
    assert "90% is required" in short.stderr
    put()
    assert cli.run(*program("layer.py"), flags=["--require", "100%"]).stats["covered"] == 1
    cli.run(sys.executable, "-c", "exit(7)", flags=["--require", "90%"], code=7)


@pytest.mark.parametrize("text", ["90%", " 90 % ", "90.0%", "0.9"])
def test_a_share_as_people_type_it(text):
    assert settings.share(text) == pytest.approx(0.9)


@pytest.mark.parametrize("text", ["", "most", "101%", "-1%", "nan%"])
def test_a_bad_share_is_refused(text):
    with pytest.raises(UsageError):
        settings.share(text)
