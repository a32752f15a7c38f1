"""Infinities, NaNs, and huge and tiny numbers: each kind of recipe must give what tinygrad's default gives."""

from dataclasses import replace

import numpy as np
import pytest
from tinygrad import Device, Tensor

from autotune.compiler import recipes
from autotune.compiler.device import launch
from autotune.compiler.kernel import codec
from autotune.model.candidate import BARE, DEFAULT, Candidate, Recipe
from autotune.tune.measure import inputs
from autotune.tune.measure.cases import Case, Fill
from autotune.tune.measure.contents import Contents
from autotune.tune.measure.loaded import LoadedKernel
from tests.packed_kernels import FORMATS, layer
from tests.recipes.test_gpu import OPENCL, SMALL, program_of
from tests.recipes.test_windows import CONVOLUTIONS, OTHERS, gradient
from tests.support import instance_of

E, SIGNED = Tensor.empty, Case(Fill.SIGNED)
UNWRITTEN = np.uint32(0x7F7F7F7F).view(np.float32)  # past the end of an output


def with_one(value, at):
    def change(numbers):
        numbers[at] = value

    return change


def times(factor):
    def change(numbers):
        numbers *= factor * np.linspace(1, 2, len(numbers))

    return change


CHANGES = {
    "an infinity": with_one(np.inf, 0),
    "minus infinity": with_one(-np.inf, -1),
    "a NaN": with_one(np.nan, 0),
    "a huge number": with_one(2.0**100, 0),
    # Times a byte it overflows, and times four bits it does not: tinygrad multiplies by those before their scale.
    "a number that nearly overflows": with_one(2.0**124, 0),
    "huge numbers": times(2.0**112),
    "tiny numbers": times(2.0**-118),
}


def extreme_inputs(kernel, case):
    """The name, buffer and contents of each change to one input. In packed weights, it is made to their scales."""
    for slot in (each for each in kernel.buffers.slots if not each.written):
        layout = kernel.buffers.operands.packed.get(slot.index)
        for name, change in CHANGES.items():
            raw = kernel.contents(slot, case).copy()
            if slot.dtype == "float32" or (slot.dtype == "float16" and "number" not in name):
                change(raw)
                yield f"{name} in buffer {slot.index}", slot, raw
        for field in layout.floats if layout else ():
            for value in (np.inf, np.nan, 60000.0, 0.0):
                raw, scale = kernel.contents(slot, case).copy(), np.array([value], launch.dtype_name(field.dtype))
                raw.view(np.uint8)[field.first : field.first + scale.itemsize] = scale.view(np.uint8)
                yield f"a scale of {value} at byte {field.first}", slot, raw


def output(kernel, program, case, slot, raw):
    kernel.distrust_inputs()
    kernel.put(case)
    kernel.buffers.write(slot, raw.view(np.uint8).data)
    with np.errstate(invalid="ignore"):
        return kernel.run(program, case)[0][0].astype(np.float64)


def are_alike(ours, theirs, tolerance):
    """Each finite number is held to the size of a typical one, so that a few huge ones excuse nothing."""
    sizes = np.abs(theirs[np.isfinite(theirs) & (theirs != UNWRITTEN)])
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 0
    return np.allclose(ours, theirs, tolerance, tolerance * typical + 1e-43, equal_nan=True)


def differences(tensor, candidate, device="CPU", reference=DEFAULT, case=SIGNED):
    kernel, renderer = LoadedKernel(launch.KernelBuffers(device, instance_of(tensor))), Device[device].renderer
    programs = [program_of(tensor, each, renderer) for each in (candidate, reference)]
    tried = list(extreme_inputs(kernel, case))
    assert tried
    tolerance = 10 * kernel.tolerance(SIGNED)
    return [
        name
        for name, slot, raw in tried
        if not are_alike(*(output(kernel, each, case, slot, raw) for each in programs), tolerance)
    ]


def first_try(tensor, kind, renderer=None):
    """With a vector kernel for each part that can have one."""
    instance = instance_of(tensor)
    seeds = recipes.seeds(codec.decode(instance.kernel, "CPU"), renderer or Device["CPU"].renderer, instance.bindings)
    seed = next(each for each in seeds if each.recipe.kind == kind)
    return replace(seed.recipe, parts=tuple(Candidate.of(own[0].recipe) if own else BARE for _, own in seed.parts))


def plain_layer(name, tokens=()):
    if name == "a zero and a scale":
        weights = ((E(18, 5, 32, dtype="uint8").float() - E(18, 5, 1)) * E(18, 5, 1) / 64).reshape(18, -1)
    else:
        weights = FORMATS[name](18, 2 if "K" in name or "IQ" in name else 5)
    return E(*tokens, weights.shape[1]) @ weights.T


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ4_XS", "F16", "a zero and a scale"])
def test_decoding_on_a_cpu(name):
    tensor = plain_layer(name)
    assert differences(tensor, Candidate.of(first_try(tensor, "packed")), reference=BARE) == []


def test_decoding_in_tasks_with_work_fused_around_it():
    recipe = Recipe.of("packed", lanes=8, rows=2, grain=1)
    assert differences(layer("Q4_0", "batch", blocks=5, tokens=2), Candidate.of(recipe)) == []


def test_a_weight_that_overflows_is_infinite_however_small_its_activations_are():
    tensor = E(64) @ (E(18, 64, dtype="uint8").float() * E(18, 1)).T
    for device, kind in (("CPU", "packed"), ("CL", "workgroups")):
        renderer = Device[device].renderer
        kernel = LoadedKernel(launch.KernelBuffers(device, instance_of(tensor)))
        values = {64: 1e-6, 18 * 64: 200, 18: 1e37}
        kernel.put(SIGNED)
        for slot in (each for each in kernel.buffers.slots if not each.written):
            kernel.write(Contents(slot, inputs.constant_block(slot.dtype, values[slot.size])))
        programs = (
            program_of(tensor, each, renderer) for each in (Candidate.of(first_try(tensor, kind, renderer)), BARE)
        )
        np.testing.assert_allclose(*(kernel.run(each, SIGNED)[0][0] for each in programs), rtol=1e-5)


@pytest.mark.parametrize(("name", "fill"), [("Q4_K", Fill.SIGNED), ("a zero and a scale", Fill.POSITIVE)])
def test_a_prompt_on_a_cpu(name, fill):
    tensor = plain_layer(name, (9,))
    assert differences(tensor, Candidate.of(first_try(tensor, "tiles")), reference=BARE, case=Case(fill)) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q4_1", "Q8_0"])
def test_decoding_in_workgroups(name):
    assert differences(plain_layer(name), Candidate.of(SMALL), "CL", BARE) == []


@pytest.mark.slow
def test_an_unpacked_prompt():
    tensor = plain_layer("Q4_0", (9,))
    recipe = first_try(tensor, "unpack", OPENCL)
    assert differences(tensor, Candidate.of(replace(recipe, parts=(BARE,) * len(recipe.parts))), "CL", BARE) == []


@pytest.mark.parametrize("name", ["padded", "dilated and strided"])
@pytest.mark.parametrize(
    ("device", "part"),
    [
        ("CPU", Candidate.of(Recipe.of("tiles", lanes=8, pack=1))),
        ("CPU", BARE),
        pytest.param("CL", BARE, marks=pytest.mark.slow),
    ],
    ids=["tiles", "opts", "opts on a GPU"],
)
def test_a_convolution_s_gradient_leaves_out_the_weights_at_its_edges(name, device, part):
    assert differences(gradient(*CONVOLUTIONS[name]), Candidate.of(Recipe.of("windows", (part,))), device, BARE) == []


@pytest.mark.parametrize(
    ("kind", "tensor"),
    [
        ("tiles", lambda: (E(21, 45) @ E(45, 37) + E(37)).relu()),
        ("tiles", lambda: E(1, 4, 9, 9).conv2d(E(9, 4, 3, 3), padding=1)),
        # The default leaves out the padding of so small an image.
        ("tiles", lambda: E(1, 4, 4, 4).conv2d(E(9, 4, 3, 3), padding=1)),
        ("columns", lambda: E(1, 4, 4, 4).conv2d(E(4, 1, 3, 3), padding=1, groups=4)),
        ("rows", lambda: (E(21, 45) - E(21, 1)).square().mean(1)),
        ("windows", lambda: gradient(*OTHERS["average pooling"])),
        ("hoist", lambda: ((E(21, 45) - E(21, 1)).exp() / E(21, 1)) @ E(45, 37)),
        ("split", lambda: (lambda x: (x @ E(45, 37)).relu() * (x @ E(45, 37)))(E(21, 45))),
        ("transpose", lambda: E(70, 45) @ E(67, 45).T),
    ],
)
def test_floats_in_each_other_kind(kind, tensor):
    made = tensor()
    assert differences(made, Candidate.of(first_try(made, kind))) == []
