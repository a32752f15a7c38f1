"""A seeded part of `python -m tests.fuzz.programs`: tuned programs give what stock tinygrad gives."""

import random

import pytest

from autotune.tune.measure.check import Check
from tests.fuzz.graphs import Graph
from tests.fuzz.programs import AnyCandidates, why_worse


@pytest.mark.parametrize(("device", "seed"), [("CPU", 3), ("CPU", 6), ("CPU", 11), ("CL", 21)])
def test_a_random_program_is_no_worse_for_being_tuned(measurer_of, device, seed):
    candidates = AnyCandidates(measurer_of(device), seed)
    assert why_worse(Graph.random(random.Random(seed)), device, candidates) == ""
    assert candidates.served


def test_a_pooling_after_a_gelu_keeps_its_gradient_and_its_recipes(measurer):
    def serves_windows(seed):
        candidates = AnyCandidates(measurer, seed, share_of_recipes=1)
        assert why_worse(Graph((4, 8, 16, 16), ("gelu",), "pooling"), "CPU", candidates) == ""
        return "windows" in {each.kind for each in candidates.served}

    assert any(map(serves_windows, range(1, 9)))


def test_it_finds_a_fault_that_the_check_is_blind_to(measurer, monkeypatch):
    why_wrong = Check.why_wrong
    monkeypatch.setattr(Check, "why_wrong", lambda *given: "" if "compare" in (why := why_wrong(*given)) else why)
    graph = Graph((3, 3, 6, 19), ("two scales",), "max of rows")
    assert any(why_worse(graph, "CPU", AnyCandidates(measurer, seed, share_of_recipes=0)) for seed in range(8))
