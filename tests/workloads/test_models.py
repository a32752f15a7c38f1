"""The built-in models. Large ones are cut to a block or two where only their structure matters."""

import numpy as np
import pytest
from tinygrad import Context, Variable, nn

from autotune.compiler.kernel import capture
from autotune.workloads import builtin
from autotune.workloads.models import DTYPES, MODELS, ModelSpec, bert, flux, llama, resnet
from autotune.workloads.models.layers import Model, SeededValues, Values, linear, training

pytestmark = pytest.mark.usefixtures("no_opts")


def kernels(action):
    with capture.dry_run() as seen:
        action().realize()
    assert not any(each.refusal for each in seen)
    return seen


@pytest.mark.parametrize(
    ("name", "millions"),
    [("bert", 108.9), ("bert-large", 334.1), ("resnet50", 25.6), ("flux", 11891.2), ("llama", 1235.8)],
)
def test_models_are_full_size(name, millions):
    values = Values()
    ModelSpec(name).build(values)
    assert round(sum(each.numel() for each in values.parameters if each.is_param) / 1e6, 1) == millions


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["flux", "flux-double", "flux-single", "llama"])
@pytest.mark.slow
def test_each_dtype_schedules(name, dtype, monkeypatch):
    for module, depth in [(flux, "DOUBLE_BLOCKS"), (flux, "SINGLE_BLOCKS"), (llama, "DEPTH")]:
        monkeypatch.setattr(module, depth, 1)
    with Context(DEFAULT_FLOAT=dtype):
        model = ModelSpec(name, dtype=dtype).build(Values())
        assert any("matmul" in each.label for each in kernels(lambda: model.forward(*model.inputs)))
        if name == "llama":
            assert {"start_pos": 128} in [each.values for each in kernels(model.follow_up)]


def tiny_bert(values):
    return bert._build(values, ModelSpec("bert", seq_len=16, train=True), width=16, heads=2, depth=1)


def tiny_resnet(optimizer):
    return lambda values: ModelSpec("resnet50", batch_size=2, train=True, optimizer=optimizer).build(values)


@pytest.mark.parametrize("build", [tiny_bert, tiny_resnet("sgd"), tiny_resnet("lars")])
@pytest.mark.slow
def test_a_captured_training_step_has_the_kernels_of_a_real_later_step(build, monkeypatch):
    monkeypatch.setattr(resnet, "STAGES", ())
    monkeypatch.setattr(bert, "VOCABULARY", 50)
    with capture.dry_run():
        model = build(Values())
    captured = {each.data for each in kernels(lambda: model.forward(*model.inputs))}

    values, ran = SeededValues(), []
    real = build(values)
    before = values.parameters[0].numpy().copy()
    assert np.isfinite(real.forward(*real.inputs).item())
    stop = capture.watch(ran.extend)
    try:
        real.forward(*real.inputs)
    finally:
        stop()
    assert {each.data for each in ran} == captured
    assert not np.array_equal(values.parameters[0].numpy(), before)


@pytest.mark.slow
def test_llama_s_decode_step_agrees_with_its_prefill(monkeypatch):
    for name, size in {"WIDTH": 32, "HIDDEN": 48, "HEADS": 4, "KV_HEADS": 2, "HEAD": 8, "DEPTH": 1}.items():
        monkeypatch.setattr(llama, name, size)
    monkeypatch.setattr(llama, "VOCABULARY", 50)
    model = ModelSpec("llama", seq_len=6).build(SeededValues())
    [prompt] = model.inputs
    at_once = model.forward(prompt).numpy()
    stepped = model.forward(prompt[:, 5:], Variable("start_pos", 1, 1023).bind(5)).numpy()
    np.testing.assert_allclose(stepped, at_once, atol=1e-5)


def test_models_lists_them_all(cli):
    assert [each["name"] for each in cli.json("models")] == list(MODELS)
    assert "sgd or lars" in cli("models").stdout


def test_a_training_step_s_calls_are_those_of_the_whole_stack_though_only_a_few_blocks_are_built():
    built = []

    class Stack:
        dtype, train = "float32", True

        def build(self, values):
            layers = [linear(values, 8, 8) for _ in values.blocks(6)]
            built.append(len(layers))
            layers = [linear(values, 8, 8), *layers, linear(values, 8, 8)]
            optimizer = nn.optim.SGD(values.parameters)
            return Model(training(optimizer, lambda x: x.sequential(layers).square().sum()), (values.floats(4, 8),))

    counted = builtin._calls(builtin.sightings(Stack()))
    assert built == [2, 3]
    assert counted == builtin._calls(builtin.schedule(Stack(), None)[0])
