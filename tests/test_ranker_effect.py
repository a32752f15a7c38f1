"""The arithmetic and the bookkeeping of bench/ranker_effect.py, with no tuning."""

import json

import pytest
from click.testing import CliRunner

from bench.ranker_effect import main, mean_and_margin, summary


def pairs(**speeds):
    return [{"program": name, "speed": x, "took_s": 50} for name, each in speeds.items() for x in each]


def test_the_interval_is_students():
    assert mean_and_margin([[1, 2, 3]]) == pytest.approx((2, 4.3 / 3**0.5))
    assert mean_and_margin([[1, 3], [11, 13]]) == pytest.approx((7, 4.3 * 0.5**0.5))
    assert mean_and_margin([[1], [2]]) == (1.5, None)


def test_it_decides_only_what_the_runs_show():
    lines = summary(pairs(a=[1.2, 1.21, 1.19], b=[0.8, 0.81, 0.79], c=[0.7, 1.5, 1.0])).splitlines()[1:]
    assert [line.rpartition(": ")[2] for line in lines] == ["it helps", "it hurts", "undecided", "undecided"]


def test_it_resumes_and_says_that_the_ranker_was_refused(tmp_path):
    results = {
        "settings": {"device": "CL", "teachers": ["bert"], "gather": 150, "budget": 15},
        "gathered": {"bert": 9},
        "fit": {"stored": False, "detail": "too few", "fitted": None},
        "forced": True,
        "pairs": pairs(tiny=[1.5]),
    }
    (tmp_path / "results.json").write_text(json.dumps(results))
    command = ["tiny", "--teacher", "bert", "--repeats", "1", "--out", str(tmp_path)]
    printed = CliRunner().invoke(main, command).output
    assert all(words in printed for words in ("REFUSED the ranker: too few", "by force", "1.50x from 1 runs"))
    assert "was begun with" in CliRunner().invoke(main, [*command, "--gather", "5"]).output
    assert "1.50x from 1 runs" in CliRunner().invoke(main, [*command, "--repeats", "2", "--minutes", "0.5"]).output
