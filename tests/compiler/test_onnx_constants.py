import contextlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from tinygrad import Tensor
from tinygrad.nn.onnx import OnnxRunner

from autotune.compiler.runtime import onnx_constants


@pytest.fixture(autouse=True)
def reading_directly():
    with contextlib.ExitStack() as undo:
        onnx_constants.read_directly(undo)
        yield


def test_a_model_s_shapes_and_scalars_take_no_schedule(tmp_path, monkeypatch):
    constants = {"shape": np.array([3, 2]), "scale": np.float32(2.5), "bias": np.array([1, -1], "float32")}
    steps = ("Reshape", "x", "shape", "a"), ("Mul", "a", "scale", "b"), ("Add", "b", "bias", "y")
    nodes = [helper.make_node(op, [first, second], [result]) for op, first, second, result in steps]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n, shape in (("x", [6]), ("y", [3, 2])))
    graph = helper.make_graph(nodes, "test", [x], [y], [numpy_helper.from_array(v, n) for n, v in constants.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "model.onnx")
    realized, realize, values = [], Tensor.realize, np.arange(6, dtype="float32")
    monkeypatch.setattr(Tensor, "realize", lambda *tensors: realized.append(tensors[0].dtype) or realize(*tensors))
    result = OnnxRunner(tmp_path / "model.onnx")({"x": Tensor(values)})["y"]
    assert {each.name for each in realized} <= {"unsigned char"}  # the file's own bytes
    assert np.array_equal(result.numpy(), values.reshape(3, 2) * 2.5 + [1, -1])


def test_a_program_s_own_read_holds_the_value_though_the_file_changes(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(range(8)))
    tensor = Tensor(path)[2:4].to("CPU")
    assert tensor.tolist() == [2, 3]
    with path.open("r+b") as file:
        file.write(bytes(8))
    assert tensor.tolist() == [2, 3]
