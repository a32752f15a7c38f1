import pytest
from tinygrad import Context, Tensor, dtypes
from tinygrad.codegen import to_program_config

from autotune.compiler.device.devices import DeviceName
from autotune.compiler.kernel import capture, flags
from autotune.errors import FormatError, UsageError
from tests.support import convolution, matmul, symbolic, workload_of


def test_capturing_leaves_the_tensors_to_compute_their_right_values():
    doubled = Tensor([1.0, 2.0]).realize() * 2
    assert len(capture.of_tensors([doubled])) == 1
    assert doubled.tolist() == [2.0, 4.0]


def weight_gradient():
    weight = Tensor.empty(7, 6)
    return (Tensor.empty(2, 5, 7) @ weight).gradient(weight, gradient=Tensor.empty(2, 5, 6))[0]


def test_equal_kernels_are_one_entry_weighted_by_their_calls():
    [entry] = workload_of(matmul(), matmul(), matmul()).entries
    assert entry.calls == 3


@pytest.mark.parametrize(
    ("make", "label", "shape"),
    [
        (matmul, "matmul", "32x48 / 64"),
        (lambda: matmul(rows=1), "matvec", "48 / 64"),
        (convolution, "conv", "12x14x14 / 8x3x3"),
        (lambda: Tensor.empty(1, 4, 9, 9).conv2d(Tensor.empty(4, 1, 3, 3), groups=4), "conv", "4x7x7 / 3x3"),
        (weight_gradient, "matmul", "6x7 / 2x5"),
        (symbolic, "matmul", "16x32 / <=64"),
        (lambda: Tensor.empty(4, 9).exp().sum(1), "sum+exp", "4 / 9"),
        (lambda: Tensor.empty(4, 9) + 1, "elementwise", "4x9"),
    ],
)
def test_labels_and_shapes_are_read_from_the_ast(make, label, shape):
    [entry] = workload_of(make()).entries
    assert (entry.label, entry.shape) == (label, shape)


def test_a_kernel_past_the_limits_is_refused_and_the_rest_go_on(monkeypatch):
    monkeypatch.setattr("autotune.compiler.kernel.codec.MAX_NODES", 40)
    workload = workload_of(Tensor.empty(77).sin().erf().gelu().erf(), matmul())
    assert [entry.label for entry in workload.entries] == ["matmul"]
    assert "past the limit of 40" in workload.refused[0]


def test_our_flags_are_all_that_tinygrad_keys_its_programs_by():
    assert {setting.key for setting in to_program_config} == {*flags.DEFAULTS, "NUM_CPU_THREADS"}
    assert flags.current() == ()


@pytest.mark.parametrize("spelling", ["HALF", "float16", dtypes.half])
def test_a_flag_has_one_spelling(spelling):
    with Context(DEFAULT_FLOAT=spelling, TC=0):
        assert flags.current() == (("DEFAULT_FLOAT", "float16"), ("TC", 0))


def test_a_submission_cannot_set_other_settings():
    with pytest.raises(FormatError, match="not a codegen flag"):
        flags.applied((("DEV", "DISK"),))


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("cpu", ("CPU", 0, "CPU")),
        ("AMD:1", ("AMD", 1, "AMD")),
        ("CPU:LLVM", ("CPU", 0, "CPU:LLVM")),
        ("PYTHON::gfx1100", ("PYTHON", 0, "PYTHON::gfx1100")),
        ("MOCKKFD+AMD:LLVM", ("AMD", 0, "MOCKKFD+AMD:LLVM")),
    ],
)
def test_device_names(text, parsed):
    assert DeviceName.parse(text) == DeviceName(*parsed)


@pytest.mark.parametrize("text", ["", "TPU", "NULL", "CPU;CL"])
def test_unknown_devices_are_refused(text):
    with pytest.raises(UsageError, match="unknown device"):
        DeviceName.parse(text)
