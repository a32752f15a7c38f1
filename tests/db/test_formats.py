"""What each released format stored must open, whole, in every later release. Add samples; never change one.

The samples of format 1 come from one real `tune --model dummy` with an export, a JIT run and a small policy after it.
"""

import json
import shutil

import msgpack
import pytest
from tinygrad import Tensor

from autotune.compiler.kernel import codec
from autotune.compiler.recipes.vector.source import VectorSource
from autotune.cost import rankers
from autotune.cost.scored_space import ScoredSpace
from autotune.db import exports, wire
from autotune.fleet.jobs import Msgpack
from autotune.fleet.schedule import Slice
from autotune.lookup import older_hooks
from autotune.lookup.resolver import Resolver
from autotune.program import KernelInstance
from autotune.search import policy
from autotune.search.actions import Observer
from autotune.space.moves import Move
from autotune.types import BARE, Candidate, Kernel, Outcome, Peaks, Recipe, Sighting, Trial
from tests.support import SAMPLES, free_port, instance_of

FIRST = SAMPLES / "1"
EXPECTED = json.loads((FIRST / "expected.json").read_text())


def holds(found, expected):
    """Later releases may add fields."""
    if isinstance(expected, dict):
        return all(holds(found[name], value) for name, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(holds, found, expected))
    return found == expected


def test_redis_data(server, store, cli):
    for command in msgpack.unpackb((FIRST / "redis.msgpack").read_bytes()):
        server.client.execute_command(*command)
    assert holds(cli.json("store show", "--workload", "dummy"), EXPECTED["records"])
    assert holds(cli.json("status"), EXPECTED["submissions"])
    [record] = store.all_records()
    assert [axis.size for axis in store.structure(record.pair).axes] == [64, 256, 256]
    assert codec.encode(codec.decode(store.kernel(record.kernel), "CPU")).key == record.kernel


def test_a_released_record_passed_the_first_check():
    [item] = exports.read(FIRST / "export").items
    assert (item.record.check, item.record.is_outdated) == (1, True)


def test_a_queued_job():
    assert wire.unpack(Slice, Msgpack.loads((FIRST / "job.msgpack").read_bytes())[2][0]).phase == "baseline"


def test_an_export(cli):
    cli("store", "import", FIRST / "export")
    assert holds(cli.json("store show", "--workload", "dummy"), EXPECTED["records"])


def test_the_local_copy(home):
    shutil.copytree(FIRST / "home", home)
    [item] = exports.read(FIRST / "export").items
    resolver = Resolver(f"redis://127.0.0.1:{free_port()}")
    assert older_hooks.find(resolver, item.record.target, [item.record.kernel]) == {
        item.record.kernel: item.record.plain.candidate
    }
    resolver.close()


def test_a_program_s_origin():
    [path] = (FIRST / "home" / "programs").iterdir()
    assert Kernel(wire.unpack(Sighting, path.read_bytes()).data).key == EXPECTED["records"][0]["kernel"]


def test_a_policy_checkpoint():
    trained = policy.load((FIRST / "policy.safetensors").read_bytes())
    [item] = exports.read(FIRST / "export").items
    [variant], _ = trained.roll_out([observer := Observer(item.anatomy)])
    logits, _ = trained(observer.view(()).observation[None])
    assert [list(move) for move in variant] == EXPECTED["policy"]["plan"]
    assert logits[0, :40].tolist() == pytest.approx(EXPECTED["policy"]["logits"], abs=1e-4)
    assert (trained.origin.training_set, len(trained.curve)) == (("dummy 64 float32",), 3)


def test_a_ranker():
    """This sample has three trees, fitted on the trials of the export's kernel."""
    [item] = exports.read(FIRST / "export").items
    ranker = rankers.load((SAMPLES / "ranker-1" / "ranker.safetensors").read_bytes())
    guesses = ScoredSpace(item.anatomy, ranker).describe([(), (Move("UPCAST", 0, 4), Move("UPCAST", 1, 8))])[0][:, 0]
    assert len(ranker.roots) == 3
    assert guesses.tolist() == pytest.approx(json.loads((SAMPLES / "ranker-1" / "expected.json").read_text()))


def test_a_target_s_peaks():
    peaks = wire.unpack(Peaks, (SAMPLES / "peaks-1" / "peaks").read_bytes())
    assert peaks == Peaks(230e9, 45e9, ((2 << 20, 200e9), (34 << 20, 150e9)), cores=2, quiet=True)


def test_the_same_layer_still_has_the_same_key():
    layer = Tensor.empty(64, 256).linear(Tensor.empty(256, 256).T, Tensor.empty(256))
    assert instance_of(layer).kernel.key == EXPECTED["records"][0]["kernel"]


@pytest.mark.parametrize("sample", ["recipes/version-1", "recipes/with-tasks", "recipes-1/export", "tasks-1/export"])
def test_every_stored_recipe_still_gives_right_code(measurer, sample):
    export = exports.read(SAMPLES / sample)
    kernels = {kernel.key: kernel for kernel in export.kernels}
    assert export.items
    for record in (item.record for item in export.items):
        instance = KernelInstance.of(kernels[record.kernel], record.entry)
        assert measurer.verify(instance, record.best, record.default_s) is None, record.best


def test_a_vector_kernel_s_kept_source():
    assert wire.unpack(VectorSource, (SAMPLES / "source-1" / "rows").read_bytes()).written == (0,)


def test_a_recipe_s_numbers_are_stored_by_name_and_also_where_the_last_release_reads_them():
    rows = Recipe.of("rows", rows=4, lanes=8, later=3)
    trial = Trial((), Outcome.TIMED, recipe=Recipe.of("transpose", 1, (Candidate.of(rows), BARE), side=1))
    stored = msgpack.unpackb(wire.checked_body(Trial, wire.pack(trial)))["recipe"]
    assert (stored["named"], stored["numbers"]) == ({"side": 1}, [1])
    assert stored["parts"][0] == {
        "opts": [],
        "recipe": ["rows", 1, [8, 4]],
        "named": {"lanes": 8, "later": 3, "rows": 4},
    }
    assert (wire.unpack(Trial, wire.pack(trial)), str(rows)) == (trial, "rows(8,4,later=3)")
