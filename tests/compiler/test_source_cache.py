"""A vector kernel's source is written once on a machine, and what is kept never changes what a program runs."""

import os
import shutil
from pathlib import Path

import pytest
from tinygrad import Device, dtypes

from autotune.compiler import recipes, version
from autotune.compiler.codegen import source_cache
from autotune.compiler.codegen.build import build
from autotune.compiler.device import target
from autotune.compiler.kernel import codec
from autotune.model.candidate import Candidate, Recipe
from tests import odd_kernels
from tests.support import instance_of

TILES = Recipe.of("tiles", side=0, lanes=8, vectors=2, rows=6, width=32, height=64, depth=64, pack=0)


def kernel(name="matmul", rows=33):
    return codec.decode(instance_of(odd_kernels.make(name, dtypes.float, rows, 37, 72)).kernel, "CPU")


def generated(ast, recipe=TILES):
    return build(ast, Candidate.of(recipe), Device["CPU"].renderer)


def through_the_cache(ast, recipe=TILES):
    return source_cache.build(ast, recipe, target.of_device("CPU"), Device["CPU"].renderer)


@pytest.mark.parametrize("name", ["gated", "convolution", "symbolic rows", "int8 weights", "layer norm", "pooling"])
def test_the_second_time_gives_the_same_program_without_the_generator(home, monkeypatch, name):
    ast = kernel(name)
    recipe = recipes.seeds(ast, Device["CPU"].renderer, ())[0].recipe
    first = through_the_cache(ast, recipe)
    monkeypatch.delattr(recipes, "written")
    assert through_the_cache(ast, recipe) is first  # equal UOps are one object


def test_each_kernel_and_each_number_has_its_own_source(home):
    through_the_cache(kernel(rows=99))
    for recipe in (TILES, TILES.with_numbers(grain=1)):
        assert through_the_cache(kernel(), recipe) is generated(kernel(), recipe)


def test_a_damaged_file_is_replaced(home):
    first = through_the_cache(kernel())
    [path] = (home / "sources").iterdir()
    path.write_bytes((good := path.read_bytes())[:100])
    assert (through_the_cache(kernel()), path.read_bytes()) == (first, good)


def test_a_home_that_cannot_be_written_only_costs_time(home):
    home.write_text("a file, in the folder's place")
    assert through_the_cache(kernel()) is generated(kernel())


def test_an_edit_to_a_generator_leaves_the_kept_source_unused(home, monkeypatch, tmp_path):
    through_the_cache(kernel())
    shutil.copytree(Path(version.__file__).parent, tmp_path / "compiler")
    monkeypatch.setattr(version, "__file__", tmp_path / "compiler" / "version.py")
    monkeypatch.setattr(version, "generators", version.generators.__wrapped__)
    monkeypatch.delattr(recipes, "written")
    through_the_cache(kernel())
    (tmp_path / "compiler" / "recipes" / "vector" / "tiles.py").write_text("# another generator")
    with pytest.raises(AttributeError, match="written"):
        through_the_cache(kernel())


def test_the_sources_that_were_used_longest_ago_are_forgotten(home, monkeypatch):
    def start(rows):
        """Returns the files that are kept afterwards, each made a minute older."""
        source_cache._tidy_once.cache_clear()
        through_the_cache(kernel(rows=rows))
        for path in (kept := set((home / "sources").iterdir())):
            os.utime(path, (path.stat().st_mtime - 60,) * 2)
        return kept

    [first] = start(33)
    monkeypatch.setattr(source_cache, "MOST_BYTES", 2.5 * max(4096, first.stat().st_size))
    [second] = start(34) - {first}
    assert start(33) == {first, second}
    kept = start(35)
    assert len(kept) == 2 and first in kept and second not in kept
