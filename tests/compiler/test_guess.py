"""Which recipe the rule chooses for which structure, and that its choices build anywhere and give the right results."""

import pytest
from tinygrad import Device, Tensor, Variable, dtypes
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import ClangRenderer, OpenCLRenderer

from autotune.compiler.codegen import guess, parts, vector_rule
from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.kernel import capture, codec
from autotune.model.kernel import Kernel
from tests import packed_kernels
from tests.fuzz.guesses import GuessFuzzer

empty = Tensor.empty
_QUICK_LAYERS = "product", "depthwise", "convolution_gradient", "pooling", "reduction", "elementwise", "quantised"


def depthwise(side, taps, stride=1):
    return empty(1, 96, side, side).conv2d(empty(96, 1, taps, taps), groups=96, stride=stride, padding=taps // 2)


def input_gradient():
    y = (x := empty(4, 32, 14, 14)).conv2d(empty(48, 32, 3, 3), padding=1)
    return y.gradient(x, gradient=empty(y.shape))[0]


def one_query():
    weights = (empty(8, 1, 700) - empty(8, 1, 1)).exp()
    return (weights.transpose(1, 2) * empty(8, 700, 64)).sum(1)


KERNELS = {  # each with the kinds of its recipe and of that one's parts
    "product": (lambda: empty(70, 300) @ empty(300, 130), ["tiles"]),
    "bfloat16 product": (lambda: empty(70, 300, dtype="bfloat16") @ empty(300, 130, dtype="bfloat16"), ["tiles"]),
    "product of few terms": (lambda: empty(700, 6) @ empty(6, 600), ["threaded"]),
    "convolution": (lambda: empty(1, 20, 30, 30).conv2d(empty(24, 20, 3, 3), padding=1), ["tiles"]),
    "vector times matrix": (lambda: empty(500) @ empty(500, 900), ["columns"]),
    "quantised decoding": (lambda: packed_kernels.layer("Q4_K", "decoding", 600, 4), ["packed"]),
    "quantised prompt": (lambda: packed_kernels.layer("Q8_0", "prompt", 600, 8, 32), ["tiles"]),
    "softmax sum": (lambda: (empty(300, 200) - empty(300, 1)).exp().sum(1), ["rows"]),
    "symbolic sum": (lambda: empty(300, 900)[:, : Variable("length", 1, 900).bind(5)].sum(1), ["rows"]),
    "activation": (lambda: empty(300, 400).gelu(), ["columns"]),
    "plain pass": (lambda: empty(900, 700) + empty(700), ["columns"]),
    "transposed copy": (lambda: empty(900, 700).T.contiguous(), ["copies"]),
    "quantised batch": (lambda: packed_kernels.layer("Q4_K", "batch", 600, 4, 4), ["packed"]),
    "pooling": (lambda: empty(1, 64, 100, 100).max_pool2d(), ["threaded"]),
    "pooled product": (lambda: (empty(64, 4, 100) @ empty(100, 64)).max(1), ["split", "tiles", "opts"]),
    "one query": (one_query, ["hoist", "opts", "columns"]),
    "input gradient": (input_gradient, ["windows", "tiles"]),
}


def kernel_of(tensor):
    return codec.decode(Kernel(capture.of_tensors([tensor])[-1].data), "CPU")


def kinds_of(candidate):
    return [candidate.kind, *(part.kind for part in candidate.recipe.parts)]


@pytest.mark.parametrize("name", KERNELS)
def test_the_kind_follows_the_kernels_structure(name):
    make, kinds = KERNELS[name]
    candidate = guess.by_rule(kernel_of(make()), Device["CPU"].renderer)
    assert kinds_of(candidate)[: len(kinds)] == kinds
    assert candidate.recipe.has_tasks


def test_a_strided_depthwise_convolution_does_not_get_vectors_of_gathered_loads():
    assert guess.by_rule(kernel_of(depthwise(56, 3, stride=2)), Device["CPU"].renderer).kind != "columns"


def test_a_small_kernel_is_left_alone_without_being_analysed(monkeypatch):
    monkeypatch.setattr(guess, "loops_of", None)
    for tensor in (empty(40, 50) + 1, empty(16, 16) @ empty(16, 16), empty(30, 30).sum(1)):
        assert guess.by_rule(kernel_of(tensor), Device["CPU"].renderer) is None


def test_a_lookup_is_not_taken_for_a_sum_over_its_table():
    assert guess.by_rule(kernel_of(empty(30000, 64)[empty(8, dtype=dtypes.int32)]), Device["CPU"].renderer) is None


def test_nothing_is_guessed_for_a_gpu_or_after_a_fault_in_the_rule(monkeypatch):
    kernel = kernel_of(KERNELS["product"][0]())
    assert guess.guess(kernel, Device["CPU"].renderer)
    assert guess.guess(kernel, OpenCLRenderer(Target("CL"))) is None
    monkeypatch.setattr(vector_rule, "choose", lambda loops: 1 / 0)
    assert guess.guess(kernel, Device["CPU"].renderer) is None


@pytest.mark.parametrize(("arch", "lanes"), [("x86_64,skylake-avx512", 16), ("arm64,neoverse-n1", 4)])
def test_guesses_use_the_vectors_of_avx512_and_neon(arch, lanes):
    renderer = ClangRenderer(Target("CPU", "CLANG", arch))
    for name in ("product", "vector times matrix", "softmax sum", "pooling"):
        candidate = guess.by_rule(kernel := kernel_of(KERNELS[name][0]()), renderer)
        assert kinds_of(candidate) == KERNELS[name][1]
        assert dict(candidate.recipe.numbers).get("lanes", lanes) == lanes
        [program] = parts.each(build_and_compile(kernel, candidate, renderer))
        assert program.src[3].arg.startswith(b"\x7fELF")


@pytest.mark.slow
def test_guesses_for_random_layers_give_the_defaults_results():
    fuzzer = GuessFuzzer(is_timed=False)
    results = [result for name in _QUICK_LAYERS for result in fuzzer.try_layer(name, seed=1)]
    assert [str(each) for each in results if each.is_wrong] == []
    assert any(each.candidate for each in results)
