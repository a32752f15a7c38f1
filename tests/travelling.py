"""Records as another machine would have exported them."""

from dataclasses import replace

from autotune.compiler.kernel.layers import with_layer
from autotune.db import exports
from autotune.model.candidate import Candidate, Opt, Recipe
from autotune.model.record import CHECK_VERSION, Record, Verdict, Verified
from tests.support import instance_of

PLAIN = Candidate((Opt("UPCAST", 0, 2),))
WITH_TASKS = Candidate.of(Recipe.of("tiles", lanes=8, vectors=2, rows=6, width=32, height=64, depth=64, grain=1))


def tuned(measurer, tensor, *candidates, **target):
    """The tensor's kernel, and a record whose candidates are four times as fast as the default."""
    instance = instance_of(tensor)
    programs = [measurer.served(instance, each) for each in candidates]
    verified = tuple(Verified(each.candidate, 1.0, each.code, each.binary) for each in programs)
    where = replace(measurer.device.target, **target)
    record = Record(instance.kernel.key, where, Verdict.TUNED, verified, 4.0, check=CHECK_VERSION)
    return instance.kernel, with_layer(record, instance.kernel)


def export(path, *found):
    """`found` are results of `tuned`."""
    kernels, records = zip(*found)
    exports.write(path, exports.Export(tuple(map(exports.Item, records)), kernels, {}))
    return path
