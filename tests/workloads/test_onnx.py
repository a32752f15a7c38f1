import asyncio
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from autotune.compiler.kernel import capture
from autotune.errors import UsageError
from autotune.workloads.capture import capture as capture_workload
from autotune.workloads.onnx import OnnxFile, all_shapes, concrete_shapes
from autotune.workloads.onnx import main as feed

USER = """
import numpy as np, onnxruntime
from tinygrad import Tensor
from tinygrad.nn.onnx import OnnxRunner
x = np.random.default_rng(1).normal(size=(32, 128)).astype("float32")
[expected] = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})
np.testing.assert_allclose(OnnxRunner("model.onnx")({"x": Tensor(x)})["y"].numpy(), expected, atol=1e-4)
"""


def write_model(folder, last_op="Relu", rows="rows"):
    weight = numpy_helper.from_array(np.random.default_rng(0).normal(size=(128, 64)).astype("float32"), "w")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"], "/fc/MatMul"), helper.make_node(last_op, ["h"], ["y"])]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [rows, w]) for n, w in (("x", 128), ("y", 64)))
    graph = helper.make_graph(nodes, "test", [x], [y], [weight])
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx"
    )


def test_a_tuned_file_hits_in_a_user_s_run_and_matches_onnxruntime(warm_cli, tmp_path):
    write_model(tmp_path)
    report = warm_cli.json("tune", "--onnx", "model.onnx", "--shape", "x=32x128", "--budget", "1s")
    heaviest = report["targets"][0]["kernels"][0]
    assert (heaviest["shape"], heaviest["line"]) == ("32x64 / 128", "/fc/MatMul")
    stats = warm_cli.run(sys.executable, "-c", USER).stats
    assert (stats["hits"], stats["misses"]) == (len(report["targets"][0]["kernels"]), 0)


def test_a_missing_dimension_an_unsupported_op_and_another_kind_of_file_are_named(cli, tmp_path):
    write_model(tmp_path)
    assert cli("submit", "--onnx", "model.onnx", code=2).stderr.endswith("rows; add --shape x=Nx128\n")
    write_model(tmp_path, "Frobnicate")
    assert "does not support: Frobnicate" in cli("submit", "--onnx", "model.onnx", code=1).stderr
    for content in (b"", b"name,value\n1,2\n", (tmp_path / "model.onnx").read_bytes()[:99]):
        (tmp_path / "other").write_bytes(content)
        [line] = cli("submit", "--onnx", "other", code=1).messages
        assert "does not read as an ONNX model" in line


@pytest.mark.parametrize("rows", [None, -1])
def test_a_dimension_with_no_name_works_as_a_named_one_does(tmp_path, rows):
    def kernels(**shapes):
        with capture.dry_run() as seen:
            feed(OnnxFile(str(tmp_path / "model.onnx"), shapes))
        return [each.data for each in seen]

    write_model(tmp_path)
    named = kernels(x=[[[4, 128]]])
    write_model(tmp_path, rows=rows)
    assert kernels(x=[[[4, 128]]]) == named != []
    with pytest.raises(UsageError, match=r"no size for x\[0\]; add --shape x=Nx128"):
        kernels()


DECLARED = {"ids": ("batch", "tokens"), "mask": ("batch", "tokens"), "scale": (3,)}


@pytest.mark.parametrize("given", [{"ids": [1, 8]}, {"batch": [1], "tokens": [8]}, {"mask": [1, 8], "batch": [1]}])
def test_a_shared_dimension_is_given_once(given):
    assert concrete_shapes(DECLARED, given) == {"ids": [1, 8], "mask": [1, 8], "scale": [3]}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"idz": [1, 8]}, "no input 'idz'"),
        ({"ids": [8]}, "does not fit"),
        ({"ids": [1, 8], "mask": [2, 8]}, "does not fit"),
        ({"ids": [1, 8], "scale": [4]}, "does not fit"),
        ({"batch": [1]}, "no size for tokens"),
    ],
)
def test_shapes_that_do_not_fit_are_named(given, cause):
    with pytest.raises(UsageError, match=cause):
        concrete_shapes(DECLARED, given)


@pytest.mark.parametrize("text", ["1x128", "x=", "x=1xscalar", "x=1x", "x=-1"])
def test_malformed_shapes(text):
    with pytest.raises(UsageError, match="malformed shape"):
        OnnxFile.parse(__file__, [text])


def sizes_of(*flags):
    return [(*each["ids"], *each["mask"]) for each in all_shapes(DECLARED, OnnxFile.parse(__file__, flags).shapes)]


@pytest.mark.parametrize(
    "flags",
    [
        ["ids=1x8,1x16"],
        ["ids=1x8, 1x16, 1x8"],
        ["ids=1x8", "ids=1,16"],
        ["ids=1x8,1x16", "mask=1x8,1x16"],
        ["batch=1", "tokens=8,16"],
    ],
)
def test_several_sizes(flags):
    assert sizes_of(*flags) == [(1, 8, 1, 8), (1, 16, 1, 16)]


def test_dimensions_combine_up_to_a_limit_and_inputs_must_pair_up():
    assert [each[:2] for each in sizes_of("batch=1,4", "tokens=8,16")] == [(1, 8), (1, 16), (4, 8), (4, 16)]
    with pytest.raises(UsageError, match="81 sizes, and one command takes at most 64"):
        sizes_of("batch=1,2,3,4,5,6,7,8,9", "tokens=1,2,3,4,5,6,7,8,9")
    with pytest.raises(UsageError, match="mask has 2 sizes and another input has 3"):
        sizes_of("ids=1x8,1x16,1x32", "mask=1x8,1x16")


@pytest.mark.slow
def test_several_sizes_make_one_workload_in_which_they_weigh_alike(tmp_path):
    """The model reshapes by its input's shape, which tinygrad's runner remembers from one call to the next."""
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Reshape", ["x", "shape"], ["h"]),
        helper.make_node("MatMul", ["h", "w"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["rows", w]) for n, w in (("x", 16), ("y", 4)))
    graph = helper.make_graph(nodes, "test", [x], [y], [numpy_helper.from_array(np.ones((16, 4), "float32"), "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "model.onnx")
    workload = asyncio.run(capture_workload(OnnxFile.parse(str(tmp_path / "model.onnx"), ["rows=2,8"]), None))
    products = [(entry.shape, entry.calls) for entry in workload.entries if entry.label == "matmul"]
    assert (workload.name, products) == ("model.onnx rows=2,8", [("2x4 / 16", 4), ("8x4 / 16", 1)])


def kernels_of(folder, nodes, inputs, *flags):
    """`inputs` gives each one's type and declared shape."""
    declared = [helper.make_tensor_value_info(name, *its) for name, its in inputs.items()]
    graph = helper.make_graph(nodes, "test", declared, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx")
    with capture.dry_run() as seen:
        feed(OnnxFile.parse(str(folder / "model.onnx"), flags))
    return [each.shape for each in seen]


SQUARE = [helper.make_node("Mul", ["x", "x"], ["y"])]


@pytest.mark.parametrize(("past", "flags"), [("past", ["past=0"]), ("past", ["cache=0x8"]), (0, [])])
def test_an_empty_cache_is_a_size_like_any_other(tmp_path, past, flags):
    nodes = [helper.make_node("Concat", ["cache", "new"], ["x"], axis=0), *SQUARE]
    inputs = {"cache": (TensorProto.FLOAT, [past, 8]), "new": (TensorProto.FLOAT, [3, 8])}
    without_a_cache = kernels_of(tmp_path, SQUARE, {"x": (TensorProto.FLOAT, [3, 8])})
    assert kernels_of(tmp_path, nodes, inputs, *flags) == without_a_cache != []


@pytest.mark.parametrize("kind", ["FLOAT", "FLOAT16", "BFLOAT16", "INT64", "INT32", "BOOL"])
def test_an_input_takes_little_more_memory_than_its_elements(tmp_path, kind):
    tracemalloc.start()
    try:
        assert kernels_of(tmp_path, SQUARE, {"x": (getattr(TensorProto, kind), [count := 4 << 20])})
        assert tracemalloc.get_traced_memory()[1] < 16 * count
    finally:
        tracemalloc.stop()


def test_an_input_of_unknown_rank_takes_any_shape_and_is_not_a_scalar(tmp_path):
    unknown, scalar = ({"x": (TensorProto.FLOAT, shape)} for shape in (None, []))
    declared = kernels_of(tmp_path, SQUARE, {"x": (TensorProto.FLOAT, [4, 8])})
    assert kernels_of(tmp_path, SQUARE, unknown, "x=4x8") == declared
    assert kernels_of(tmp_path, SQUARE, unknown, "x=scalar") == kernels_of(tmp_path, SQUARE, scalar)
    for inputs, flags, cause in (
        (unknown, [], "input x declares no shape, not even a rank; .* --shape x=1x128"),
        (unknown, ["x=4,8"], "ambiguous"),
        (unknown, ["x=4x8", "x=4"], "differ in their number of dimensions"),
        (scalar, ["x=4x8"], "x=4x8 does not fit its shape scalar"),
    ):
        with pytest.raises(UsageError, match=cause):
            kernels_of(tmp_path, SQUARE, inputs, *flags)
