"""ResNet-50 v1.5 (He et al., 2015, with the stride on the 3x3 convolution) at 224x224."""

from __future__ import annotations

from tinygrad import Tensor, nn

from autotune.workloads.models import ModelSpec
from autotune.workloads.models.layers import Layer, Model, Values, linear, training

STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # width, blocks, the first block's stride
CLASSES = 1000


def _conv_norm(values: Values, channels_in: int, channels: int, window: int, stride: int = 1) -> Layer:
    weight, norm = values.parameter(channels, channels_in, window, window), nn.BatchNorm(channels)
    norm.weight, norm.bias = (values.parameter(channels, mean=mean, spread=0.1) for mean in (1, 0))
    norm.running_var, norm.running_mean = (
        values.parameter(channels, mean=mean, spread=0.1).is_param_(False) for mean in (1, 0)
    )
    values.parameters.append(norm.num_batches_tracked)
    return lambda x: norm(x.conv2d(weight, stride=stride, padding=window // 2))


def _bottleneck(values: Values, channels_in: int, width: int, stride: int) -> Layer:
    squeeze = _conv_norm(values, channels_in, width, 1)
    spatial = _conv_norm(values, width, width, 3, stride)
    expand = _conv_norm(values, width, 4 * width, 1)
    project = None if channels_in == 4 * width else _conv_norm(values, channels_in, 4 * width, 1, stride)
    return lambda x: (expand(spatial(squeeze(x).relu()).relu()) + (project(x) if project else x)).relu()


def build(values: Values, spec: ModelSpec) -> Model:
    stem, channels = _conv_norm(values, 3, 64, 7, 2), 64
    blocks = []
    for width, count, stride in STAGES:
        for index in range(count):
            blocks.append(_bottleneck(values, channels, width, 1 if index else stride))
            channels = 4 * width
    classify = linear(values, channels, CLASSES)

    def forward(images: Tensor) -> Tensor:
        x = stem(images).relu().pad((1, 1, 1, 1)).max_pool2d((3, 3), stride=2)
        assert isinstance(x, Tensor)
        return classify(x.sequential(blocks).mean((2, 3)).float())

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return forward(images).sparse_categorical_crossentropy(labels, label_smoothing=0.1)

    images = values.floats(spec.batch, 3, 224, 224)
    if not spec.train:
        return Model(forward, (images,))
    make = nn.optim.LARS if spec.optimizer == "lars" else nn.optim.SGD
    optimizer = make(values.parameters, lr=0.01, momentum=0.9, weight_decay=1e-4)
    return Model(training(optimizer, loss), (images, values.ints(spec.batch, low=0, high=CLASSES)))
