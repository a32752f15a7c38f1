"""What each released format stored must open, whole, in every later release. Add samples; never change one.

The samples of format 1 come from one real `tune --model dummy` with an export, a JIT run and a small policy after it.
"""

import json
import shutil

import msgpack
import pytest
from tinygrad import Tensor

from autotune.compiler.kernel import codec
from autotune.compiler.recipes import KINDS
from autotune.db import exports, wire
from autotune.fleet.jobs import Msgpack
from autotune.fleet.schedule import Member, Slice
from autotune.fleet.submissions import Submissions
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance
from autotune.model.record import Record, Withdrawal
from autotune.model.target import Peaks
from autotune.model.workload import Sighting
from autotune.serve.resolver import Resolver
from autotune.tune.cost import rankers
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.search import policy
from autotune.tune.search.actions import Observer
from autotune.tune.space.moves import Move
from tests.records import in_process
from tests.support import SAMPLES, best_offers, free_port, instance_of

FIRST = SAMPLES / "1"
EVERY_KIND = SAMPLES / "every-kind-1"  # 98d47dd stored one record of each kind, on CPU and CL
FIRST_KINDS = {"tiles", "rows", "columns", "packed", "workgroups", "split", "hoist", "transpose", "unpack", "windows"}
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
    assert best_offers(resolver, item.record.target, item.record.kernel) == [item.record.best]
    resolver.close()


def test_a_program_s_origin():
    [path] = (FIRST / "home" / "programs").iterdir()
    assert Kernel(wire.unpack(Sighting, path.read_bytes()).data).key == EXPECTED["records"][0]["kernel"]


def test_a_policy_checkpoint():
    trained = policy.load((FIRST / "policy.safetensors").read_bytes())
    [item] = exports.read(FIRST / "export").items
    [variant], _ = trained.roll_out([observer := Observer(item.structure)])
    logits, _ = trained(observer.view(()).observation[None])
    assert [list(move) for move in variant] == EXPECTED["policy"]["plan"]
    assert logits[0, :40].tolist() == pytest.approx(EXPECTED["policy"]["logits"], abs=1e-4)
    assert (trained.origin.training_set, len(trained.curve)) == (("dummy 64 float32",), 3)


def test_a_ranker():
    """This sample has three trees, fitted on the trials of the export's kernel."""
    [item] = exports.read(FIRST / "export").items
    ranker = rankers.load((SAMPLES / "ranker-1" / "ranker.safetensors").read_bytes())
    guesses = ScoredSpace(item.structure, ranker).describe([(), (Move("UPCAST", 0, 4), Move("UPCAST", 1, 8))])[0][:, 0]
    assert len(ranker.roots) == 3
    assert guesses.tolist() == pytest.approx(json.loads((SAMPLES / "ranker-1" / "expected.json").read_text()))


def test_a_target_s_peaks():
    peaks = wire.unpack(Peaks, (SAMPLES / "peaks-1" / "peaks").read_bytes())
    assert peaks == Peaks(230e9, 45e9, ((2 << 20, 200e9), (34 << 20, 150e9)), cores=2, quiet=True)


def test_the_same_layer_still_has_the_same_key():
    layer = Tensor.empty(64, 256).linear(Tensor.empty(256, 256).T, Tensor.empty(256))
    assert instance_of(layer).kernel.key == EXPECTED["records"][0]["kernel"]


@pytest.mark.parametrize(
    "sample",
    [
        "recipes/version-1",
        "recipes/with-tasks",
        "recipes-1/export",
        "tasks-1/export",
        "every-kind-1/export",
        "group-1/export",
    ],
)
def test_every_stored_recipe_still_gives_right_code(measurer_of, sample):
    export = exports.read(SAMPLES / sample)
    kernels = {kernel.key: kernel for kernel in export.kernels}
    assert export.items
    for record in (item.record for item in export.items):
        instance = KernelInstance.of(kernels[record.kernel], record.entry)
        assert measurer_of(record.target.device).verify(instance, record.best, record.default_s) is None, record.best


@pytest.mark.parametrize("sample", ["recipes/with-tasks", "recipes-1/export", "tasks-1/export", "every-kind-1/export"])
def test_a_stored_recipe_keeps_only_numbers_that_its_kind_still_has(sample):
    for item in exports.read(SAMPLES / sample).items:
        whole = item.record.best
        for recipe in filter(None, (each.recipe for each in (whole, *(whole.recipe.parts if whole.recipe else ())))):
            assert dict(recipe.numbers).items() <= KINDS[recipe.kind].nearest_numbers(dict(recipe.numbers)).items()


def test_the_first_recipes_get_names_for_their_numbers():
    recipes = {
        item.record.best.kind: item.record.best.recipe for item in exports.read(SAMPLES / "recipes/version-1").items
    }
    assert [name for name, _ in recipes["rows"].numbers] == ["lanes", "rows"]
    assert dict(recipes["tiles"].numbers).keys() == {
        "side",
        "lanes",
        "vectors",
        "rows",
        "width",
        "height",
        "depth",
        "pack",
    }


@pytest.mark.parametrize("source", ["redis.msgpack", "export"])
def test_a_store_with_every_kind_of_recipe_shows_what_its_release_showed(server, store, source):
    if source == "export":
        in_process("import", EVERY_KIND / source)
    else:
        for command in msgpack.unpackb((EVERY_KIND / source).read_bytes()):
            server.client.execute_command(*command)
        assert [each.name for each in Submissions(store).all()] == ["tensors"] * len(FIRST_KINDS)
    expected, found = (
        json.loads((EVERY_KIND / "expected.json").read_text()),
        json.loads(in_process("show", "--json").stdout),
    )
    assert {each["kind"] for each in found} == FIRST_KINDS
    assert holds(found, documented(expected))
    for record in store.all_records():
        [progress] = store.progress([record.pair])
        assert (progress.default.kernel, store.trials(record.pair)[-1].candidate) == (record.kernel, record.best)
        assert progress.standings[1].judged < 1 or record.tuned_s >= record.default_s
        assert wire.unpack(Record, wire.pack(record)) == record


def documented(shown):
    """A recipe is shown by its numbers' values, in an order that has changed. Its hashes are no longer shown."""
    if isinstance(shown, dict):
        hidden = {"recipe", "code", "recipe_code", "binaries"}
        return {name: documented(value) for name, value in shown.items() if name not in hidden}
    return list(map(documented, shown)) if isinstance(shown, list) else shown


def test_a_search_slice_and_a_withdrawal():
    members = wire.unpack(Slice, (EVERY_KIND / "slice").read_bytes()).members
    assert members == (Member(3, ("ba9876543210",)), Member(1))
    withdrawal = wire.unpack(Withdrawal, (EVERY_KIND / "withdrawal").read_bytes())
    assert (withdrawal.record.kernel, withdrawal.record.best.kind) == (withdrawal.kernel.key, "split")
