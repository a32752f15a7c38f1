"""A vector kernel's source is written once on a machine, and what is kept never changes what a program runs."""

import os
from dataclasses import replace

import pytest
from tinygrad import Device, dtypes

from autotune.compiler import recipes
from autotune.compiler.codegen import source_cache
from autotune.compiler.codegen.build import build
from autotune.compiler.codegen.code_hashes import code_hash
from autotune.compiler.device import target
from autotune.compiler.kernel import codec
from autotune.compiler.recipes.loops import Unfit
from autotune.compiler.recipes.vector import tiles
from autotune.types import Candidate, Recipe
from tests import odd_kernels
from tests.support import instance_of

TILES = Recipe.of("tiles", side=0, lanes=8, vectors=2, rows=6, width=32, height=64, depth=64, pack=0)


def kernel(name="matmul", rows=33):
    return codec.decode(instance_of(odd_kernels.make(name, dtypes.float, rows, 37, 72)).kernel, "CPU")


def generated(ast, recipe=TILES):
    return build(ast, Candidate.of(recipe), Device["CPU"].renderer)


def through_the_cache(ast, recipe=TILES, code=None):
    code = code or code_hash(generated(ast, recipe))
    return source_cache.build(ast, recipe, code, target.of_device("CPU"), Device["CPU"].renderer)


@pytest.mark.parametrize("name", ["gated", "convolution", "symbolic rows", "int8 weights", "layer norm", "pooling"])
def test_the_second_time_gives_the_same_program_without_the_generator(home, monkeypatch, name):
    ast = kernel(name)
    recipe = recipes.seeds(ast, Device["CPU"].renderer, ())[0].recipe
    first = through_the_cache(ast, recipe)
    monkeypatch.delattr(recipes, "written")
    assert through_the_cache(ast, recipe, code_hash(first)) is first  # equal UOps are one object


def test_a_record_cannot_lead_a_kernel_to_another_s_source(home):
    large, small = through_the_cache(kernel(rows=99)), kernel()
    assert through_the_cache(small, code=code_hash(large)) is generated(small)
    assert len(list((home / "sources").iterdir())) == 1  # nor is unverified source kept


@pytest.mark.parametrize("fault", ["cut short", "other source"])
def test_a_bad_file_is_replaced(home, fault):
    first = through_the_cache(kernel())
    [path] = (home / "sources").iterdir()
    through_the_cache(kernel(rows=99))
    [other], good = set((home / "sources").iterdir()) - {path}, path.read_bytes()
    path.write_bytes(good[:100] if fault == "cut short" else other.read_bytes())
    assert (through_the_cache(kernel()), path.read_bytes()) == (first, good)


def test_a_home_that_cannot_be_written_only_costs_time(home):
    home.write_text("a file, in the folder's place")
    assert through_the_cache(kernel()) is generated(kernel())


def test_kept_source_is_refused_when_the_generator_would_refuse(home, monkeypatch):
    code = code_hash(through_the_cache(kernel()))
    monkeypatch.setitem(recipes.KINDS, "tiles", replace(tiles.KIND, version=2))
    with pytest.raises(Unfit, match="version 1"):
        through_the_cache(kernel(), code=code)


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
