"""Scatters, gathers, scans and sorts as the rule builds them, beside tinygrad's default on awkward inputs."""

import numpy as np
import pytest
from tinygrad import Device, Tensor, dtypes
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.uop import Ops

from autotune.compiler.codegen import guess
from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.device import launch
from autotune.compiler.kernel import capture, codec, sparse_reductions
from autotune.compiler.recipes.loops import loops_of
from autotune.model.candidate import DEFAULT
from autotune.model.program import KernelInstance
from autotune.tune.measure.cases import SIGNED
from autotune.tune.measure.loaded import LoadedKernel
from tests import broken_kernels

empty = Tensor.empty
ODD_FLOATS = np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, 3e38


def indices(*shape, dtype=dtypes.int):
    return empty(*shape, dtype=dtype)


def gradient(x, layer):
    y = layer(x)
    return y.gradient(x, gradient=empty(y.shape, dtype=y.dtype))[0]


def scattered(how, dtype=dtypes.float):
    to = indices(90, 21, dtype=dtypes.long)
    return empty(70, 21, dtype=dtype).scatter_reduce(0, to, empty(90, 21, dtype=dtype), how, include_self=False)


def tied():
    table, hidden = empty(300, 40), empty(50, 40)
    return ((table[indices(50)] * hidden).sum() + (hidden @ table.T * empty(50, 300)).sum()).gradient(table)[0]


def assigned():
    table = empty(1500, 21).contiguous()
    table[indices(13)] = empty(13, 21)
    return table


def assigned_elements():
    table = empty(150, 90).contiguous()
    table[indices(13), indices(13)] = empty(13)
    return table


KERNELS = {  # the last kernel of each, with a kind that its recipe has
    "embedding gradient": (lambda: gradient(empty(700, 37), lambda table: table[indices(3, 100)]), "scatter"),
    "bfloat16 gradient": (lambda: gradient(empty(99, 37, dtype="bfloat16"), lambda x: x[indices(50)]), "scatter"),
    "tied gradient": (tied, "scatter"),
    "minimum": (lambda: scattered("amin"), "scatter"),
    "product": (lambda: scattered("prod"), "scatter"),
    "mean": (lambda: scattered("mean"), "scatter"),
    "int64 maximum": (lambda: scattered("amax", dtypes.long), "scatter"),
    "histogram": (lambda: empty(210_000).scatter_reduce(0, indices(300), empty(300), "sum"), "scatter"),
    "scatter": (lambda: empty(700, 21).scatter(0, indices(14, 21), empty(14, 21)), "overwrite"),
    "scattered constant": (lambda: empty(21, 700).scatter(1, indices(21, 14), 2.5), "overwrite"),
    "assigned rows": (assigned, "overwrite"),
    "assigned elements": (assigned_elements, "overwrite"),
    "two indices": (lambda: empty(20, 30, 25)[indices(40), :, indices(40)], "gather"),
    "gathered bools": (lambda: empty(30, 200, dtype=dtypes.bool).gather(1, indices(30, 50)), "gather"),
    "resize gradient": (lambda: gradient(empty(1, 37, 40), lambda x: x.interpolate((90,))), "scatter"),
    "reflection": (lambda: empty(21, 41, 70).pad((3, 2, 1, 3), mode="reflect"), "copies"),
    "concatenation": (lambda: empty(70_001).cat(empty(30_002)), "copies"),
    "transpose": (lambda: empty(3, 301, 150).transpose(1, 2).contiguous(), "copies"),
    "resize": (lambda: empty(900, 70)[:, (Tensor.arange(150) * (70 / 150)).int()], "copies"),
    "cumsum": (lambda: empty(7, 150).cumsum(1), "scan"),
    "cumsum of columns": (lambda: empty(150, 7, dtype=dtypes.long).cumsum(0), "scan"),
    "cumprod": (lambda: empty(37, 40).cumprod(1), "scan"),
    "logcumsumexp": (lambda: empty(7, 100).logcumsumexp(1), "scan"),
    "cummax's indices": (lambda: empty(2, 768).cummax(1)[1], "join"),
    "argsort": (lambda: empty(3, 200).argsort(1), "join"),
    "top-k of float16": (lambda: empty(200, 3, dtype=dtypes.half).topk(9, 0)[1], "join"),
}


def last_kernel(tensor):
    return [call.src[0] for call in capture.schedule_of([tensor])[0].src if call.src[0].op is Ops.SINK][-1]


@pytest.mark.parametrize("name", KERNELS)
def test_the_rule_skips_needless_terms_and_odd_inputs_give_the_default_s_result(measurer, name):
    make, kind = KERNELS[name]
    ast = last_kernel(make())
    candidate, instance = guess.by_rule(ast, Device["CPU"].renderer), KernelInstance(codec.encode(ast))
    assert kind in (candidate.kind, *(part.kind for part in candidate.recipe.parts))
    programs = [measurer.program(instance, each) for each in (candidate, DEFAULT)]
    assert measurer.check(instance, 1e-2).why_wrong(programs[0], "brief") == ""

    kernel, rng, found = LoadedKernel(launch.KernelBuffers("CPU", instance)), np.random.default_rng(0), []
    kernel.put(SIGNED)
    odd = ODD_FLOATS[:-1] if name != "minimum" else ODD_FLOATS[1:]  # a NaN's effect on a maximum depends on the order
    for slot in (slot for slot in kernel.buffers.slots if slot.dtype == "float32" and not slot.written):
        kernel.raw(slot)[rng.integers(0, slot.size, 12)] = np.resize(odd, 12)
    for program in programs:
        kernel.buffers.launch(program, {})
        found.append(kernel.outputs()[0])
    np.testing.assert_allclose(*found, rtol=1e-2 if "16" in name else 1e-4, atol=1e-5)


@pytest.mark.parametrize("arch", ["x86_64,skylake-avx512", "arm64,neoverse-n1"])
def test_each_kind_builds_for_other_vector_units(arch):
    renderer = ClangRenderer(Target("CPU", "CLANG", arch))
    for name in ("mean", "logcumsumexp", "cummax's indices", "reflection"):
        ast = last_kernel(KERNELS[name][0]())
        assert build_and_compile(ast, guess.by_rule(ast, renderer), renderer).src[3].arg.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "make",
    [
        lambda: indices(90).one_hot(70).T.float() @ empty(90, 21),  # an infinity times a zero is NaN
        lambda: (indices(90, 1) == Tensor.arange(70)).where(empty(90, 1), 1).sum(0),
        lambda: (
            (indices(90, 1, dtype=dtypes.uint8) == Tensor.arange(300).cast(dtypes.uint8)).where(empty(90, 1), 0).sum(0)
        ),
        lambda: empty(3, 1, 200).avg_pool2d((40,), stride=1, padding=(39, 0)),
        lambda: empty(70, 70).tril().sum(1),
    ],
    ids=["one-hot product", "others count too", "positions wrap", "moving sum", "triangle"],
)
def test_a_reduction_that_only_looks_like_one_is_neither_a_scatter_nor_a_scan(make):
    [total] = loops_of(last_kernel(make()), Device["CPU"].renderer).reductions
    assert sparse_reductions.scatter(total) is None and sparse_reductions.scan(total) is None


def test_the_check_finds_the_few_rows_of_a_large_table_that_get_a_term(measurer):
    ast = last_kernel(gradient(empty(30_000, 16), lambda table: table[indices(40)]))
    instance = KernelInstance(codec.encode(ast))
    program = measurer.program(instance, guess.by_rule(ast, Device["CPU"].renderer))
    damages = {
        "drops its last index": broken_kernels.edited(program, r"run \+ 256, 40", "run + 256, 39"),
        "drops its first index": broken_kernels.edited(program, r"int run = 0", "int run = 1"),
    }
    assert broken_kernels.escapes(measurer.check(instance, 1e-2), damages) == []
