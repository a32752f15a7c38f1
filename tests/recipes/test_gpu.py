"""The kinds for devices with workgroups. They run on pocl and on emulators, and are compiled for real GPUs."""

import importlib
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from tinygrad import Device, Tensor, dtypes
from tinygrad.device import CompileError
from tinygrad.helpers import Context, Target
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import CUDARenderer, MetalRenderer, OpenCLRenderer
from tinygrad.runtime.ops_python import PythonRenderer
from tinygrad.runtime.support.compiler_cuda import NVRTCCompiler
from tinygrad.uop import Ops

from autotune.compiler import recipes
from autotune.compiler.codegen import build, parts, scratch
from autotune.compiler.device import launch
from autotune.compiler.kernel import codec, inspection
from autotune.compiler.recipes.loops import Unfit
from autotune.compiler.recipes.rewrites.rewriting import MOST_SCRATCH_BYTES
from autotune.db import exports
from autotune.model.candidate import BARE, Candidate, Recipe
from autotune.model.program import Program
from autotune.model.submission import Search
from autotune.model.trial import Outcome, Trial
from autotune.tune.cost.history import History
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.measure.cases import Case, Fill
from autotune.tune.measure.loaded import LoadedKernel
from autotune.tune.search import guided
from autotune.tune.search.batches import batch
from autotune.tune.search.problem import Problem
from tests import broken_kernels
from tests.packed_kernels import USES, layer, sized_weights
from tests.support import ROOT, SAMPLES, instance_of

SIGNED = Case(Fill.SIGNED)
SMALL = Recipe.of("workgroups", rows=2, teams=2, threads=4, width=4, unroll=1, bits=0)
OPENCL = OpenCLRenderer(Target("CL"))


def ast_of(tensor):
    return codec.decode(instance_of(tensor).kernel, "CPU")


def emulator(arch):
    return PythonRenderer(Target("PYTHON", arch=arch))


def program_of(tensor, candidate, renderer):
    built = build.launchable(build.build_and_compile(ast_of(tensor), candidate, renderer))
    source = "\n".join(each.src[2].arg for each in parts.each(built))
    return Program(opts=(), code=str(candidate), name="", compile_s=0, source=source, payload=pickle.dumps(built))


def source_of(kernel, recipe, renderer):
    return build._rendered(recipes.build(kernel, recipe, renderer), renderer).src[2].arg


def emulated_error(tensor, recipe, renderer):
    """Against the CPU's kernel with no opts, in tolerances."""
    instance, found = instance_of(tensor), []
    for device, candidate, own in (("PYTHON", Candidate.of(recipe), renderer), ("CPU", BARE, Device["CPU"].renderer)):
        kernel = LoadedKernel(launch.KernelBuffers(device, instance))
        found.append(kernel.run(program_of(tensor, candidate, own), SIGNED)[0])
    assert len(np.unique(found[1][0])) > 2
    return kernel.error(*found, SIGNED)


def why_wrong_on(measurer, tensor, recipe):
    instance = instance_of(tensor)
    return measurer.check(instance, 1e-4).why_wrong(measurer.program(instance, Candidate.of(recipe)), "brief")


@pytest.mark.parametrize(
    ("name", "use", "numbers"),
    [
        ("Q4_K", "normed", {"bits": 1}),
        ("Q6_K", "rotary", {"threads": 64, "width": 2}),
        ("Q8_0", "gated", {"bits": 1, "unroll": 2}),
        ("Q4_0", "into a cache", {"width": 2}),
        ("Q4_1", "experts", {"rows": 1}),
        ("IQ4_XS", "decoding", {"rows": 1}),
        ("F16", "prompt", {"width": 2, "rows": 4}),
    ],
)
def test_rows_and_blocks_that_do_not_come_out_even_are_right_on_cl(measurer_of, name, use, numbers):
    assert why_wrong_on(measurer_of("CL"), layer(name, use, rows=18, blocks=3), SMALL.with_numbers(**numbers)) == ""


@pytest.mark.parametrize(("arch", "name"), [("sm_80", "Q4_K"), ("gfx1100", "Q8_0"), ("METAL", "Q4_0")])
def test_it_is_right_on_each_emulator_which_also_checks_every_address(arch, name):
    tensor = layer(name, rows=5, blocks=1 if name == "Q4_K" else 3)
    assert emulated_error(tensor, SMALL.with_numbers(bits=int(arch == "sm_80")), emulator(arch)) < 0.5


@pytest.mark.parametrize("terms", [40, 37])
def test_plain_float16_is_right_whether_or_not_its_rows_start_on_a_word(terms):
    tensor = Tensor.empty(terms, dtype=dtypes.half) @ Tensor.empty(9, terms, dtype=dtypes.half).T
    assert emulated_error(tensor, recipes.seeds(ast_of(tensor), OPENCL, ())[0].recipe, emulator("gfx1100")) < 0.5


def test_the_check_catches_a_missing_barrier_and_other_faults_of_a_workgroup(measurer_of):
    measurer, instance = measurer_of("CL"), instance_of(layer("Q4_1", rows=66, blocks=5))
    right = broken_kernels.out_of_lockstep(measurer.program(instance, Candidate.of(SMALL)))
    check = measurer.check(instance, 1e-4)
    assert check.why_wrong(right) == ""
    assert broken_kernels.escapes(check, broken_kernels.of_workgroups(right)) == []


@pytest.mark.parametrize("rows", [1, 2])
def test_a_barrier_stands_between_each_store_to_local_memory_and_its_loads(rows):
    """A GPU's threads often run in lockstep, as the emulator's do. The output check might then not miss a barrier."""
    program = build.build_and_compile(
        ast_of(layer("F16")), Candidate.of(SMALL.with_numbers(rows=rows, width=2)), emulator("")
    )
    order = "".join(
        node.op.name[0]
        for node in program.src[1].src
        if node.op is Ops.BARRIER or (node.op in (Ops.LOAD, Ops.STORE) and node.src[0].addrspace.name == "LOCAL")
    )
    assert order.count("SBL") == order.count("B") == rows and "SL" not in order


@pytest.mark.slow
def test_q4_k_compiles_for_gfx1100_within_its_counts():
    """In another process, since two copies of LLVM cannot share one."""
    command = [sys.executable, "-m", "bench.card_counts", "Q4_K", "--arch", "gfx1100", "--tries", "1", "--no-rivals"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    [found] = re.findall(r"([\d.]+) instructions, ([\d.]+) loads of weights.* (\d+) spills", printed)
    instructions, loads, spills = map(float, found)
    assert spills == 0 and 1 / 32 <= loads <= 1 / 8 and 2 <= instructions <= 8


@pytest.mark.slow
def test_it_compiles_for_sm_90_with_no_spills():
    kernel, renderer = ast_of(layer("Q4_1", rows=4096, blocks=128)), CUDARenderer(Target("CUDA", arch="sm_90"))
    source = source_of(kernel, recipes.seeds(kernel, renderer, ())[0].recipe, renderer)
    compiler = NVRTCCompiler("sm_90", ptx=False)
    compiler.compile_options += [f"-I{importlib.import_module('nvidia.cuda_runtime').__path__[0]}/include"]
    compiler.compile_options += ["--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error"]
    assert compiler.compile(source).startswith(b"\x7fELF")
    with pytest.raises(CompileError, match="spill"):  # with far more threads, each has too few registers
        compiler.compile(source.replace("__launch_bounds__(128)", "__launch_bounds__(1024, 2)"))


def test_tinygrad_renders_it_for_metal():
    class WithoutApplesCompiler(MetalRenderer):
        __init__ = Renderer.__init__

    metal = WithoutApplesCompiler(Target("METAL"))
    assert source_of(ast_of(layer("F16")), SMALL.with_numbers(width=2), metal).count("threadgroup_barrier") == 2


@pytest.mark.parametrize(("use", "kind"), [("decoding", "workgroups"), ("normed", "workgroups"), ("prompt", "unpack")])
def test_a_gpu_s_search_tries_the_new_kinds_before_any_opts(use, kind):
    instance, renderer = instance_of(layer("Q8_0", use, rows=1024, blocks=32, tokens=32)), emulator("sm_80")
    kernel = codec.decode(instance.kernel, "CPU")
    scored = ScoredSpace(inspection.read(kernel, renderer, instance.bindings))
    seeds = recipes.seeds(kernel, renderer, instance.bindings)
    problem = Problem(History(scored, [Trial((), Outcome.TIMED, 1.0)], 1e-3), Search(), seeds=seeds)
    assert batch(guided.propose, problem, 1)[0].candidate.kind == kind


def test_plain_float16_gets_wide_loads_and_a_cpu_gets_neither_kind():
    kernel = ast_of(Tensor.empty(1024, dtype=dtypes.half) @ Tensor.empty(512, 1024, dtype=dtypes.half).T)
    first = recipes.seeds(kernel, OPENCL, ())[0].recipe
    assert (first.kind, dict(first.numbers)["width"]) == ("workgroups", 16)
    with pytest.raises(Unfit, match="not for this device"):
        recipes.build(kernel, first, Device["CPU"].renderer)
    with Context(NOLOCALS=1), pytest.raises(Unfit, match="not for this device"):
        recipes.build(kernel, first, OPENCL)


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        ({"threads": 256}, "too large"),
        ({"rows": 8}, "a thread for each"),
        ({"threads": 64, "unroll": 2}, "too short"),
        ({"width": 32}, "do not divide"),
    ],
)
def test_numbers_that_do_not_go_together_are_refused(numbers, cause):
    with pytest.raises(Unfit, match=cause):
        recipes.build(ast_of(layer("Q4_0")), SMALL.with_numbers(**numbers), OPENCL)


def unpacked(tensor, renderer):
    instance = instance_of(tensor)
    seeds = recipes.seeds(codec.decode(instance.kernel, "CPU"), renderer, instance.bindings)
    return next((seed.recipe for seed in seeds if seed.recipe.kind == "unpack"), None)


def test_an_unpacked_prompt_is_as_exact_as_float32_on_cl(measurer_of):
    tensor = layer("Q4_0", "prompt", rows=18, blocks=3, tokens=9)
    recipe = unpacked(tensor, OPENCL)
    assert why_wrong_on(measurer_of("CL"), tensor, Recipe.of("unpack", (BARE,) * len(recipe.parts))) == ""


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [dtypes.float, dtypes.half], ids=str)
def test_an_unpacked_prompt_is_right_on_tensor_cores(dtype):
    tensor, renderer = Tensor.empty(8, 32, dtype=dtype) @ sized_weights("Q8_0", 7, 32).T, emulator("sm_80")
    recipe = unpacked(tensor, renderer)
    assert [opt.op for part in recipe.parts for opt in part.opts].count("TC") == 1
    on_cores = tuple(part if any(opt.op == "TC" for opt in part.opts) else BARE for part in recipe.parts)
    assert emulated_error(tensor, Recipe.of("unpack", on_cores), renderer) < 0.1


def test_a_layer_is_unpacked_only_within_the_limit_of_scratch():
    def built(rows):
        return recipes.written(
            ast_of(USES["prompt"](sized_weights("Q8_0", rows, 4096), 32)), Recipe.of("unpack"), OPENCL
        )

    wanted = {each for call in built(14336).src for each in call.src[1:] if scratch.is_wanted_by(each)}
    assert MOST_SCRATCH_BYTES / 2 < sum(each.max_numel() * each.dtype.itemsize for each in wanted) <= MOST_SCRATCH_BYTES
    with pytest.raises(Unfit, match="256 MB of scratch"):
        built(16384)


@pytest.mark.slow
def test_stored_recipes_for_gpus_still_build():
    """One was tuned on pocl, and the other on the simulated GPU."""
    export = exports.read(SAMPLES / "recipes" / "cards-1")
    kernels = {kernel.key: codec.decode(kernel, "CL") for kernel in export.kernels}
    assert {item.record.best.kind for item in export.items} == {"workgroups", "unpack"}
    for record in (item.record for item in export.items):
        kind, native = (OpenCLRenderer, "CL") if record.target.device == "CL" else (CUDARenderer, "CUDA")
        renderer = kind(Target(native, arch=record.target.arch))
        rendered = build.build_and_render(kernels[record.kernel], record.best, renderer)
        assert len(parts.searched(rendered)) == (len(record.best.recipe.parts) or 1)
