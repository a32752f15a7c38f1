"""ResNet-50 v1.5 (He et al., 2015, with the stride on the 3x3 convolution) at 224x224, in inference."""

from __future__ import annotations

from tinygrad import Tensor

from autotune.workloads.models.layers import Layer, Model, Values, linear

STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # width, blocks, the first block's stride


def _conv_norm(values: Values, channels_in: int, channels: int, window: int, stride: int = 1) -> Layer:
    weight = values.weight(channels, channels_in, window, window)
    scale, variance = (values.floats(channels, mean=1, spread=0.1) for _ in range(2))
    shift, mean = (values.floats(channels, spread=0.1) for _ in range(2))

    def layer(x: Tensor) -> Tensor:
        x = x.conv2d(weight, stride=stride, padding=window // 2)
        spread = variance.reshape(1, -1, 1, 1).expand(x.shape)
        return x.batchnorm(scale, shift, mean, (spread + 1e-5).rsqrt())

    return layer


def _bottleneck(values: Values, channels_in: int, width: int, stride: int) -> Layer:
    squeeze = _conv_norm(values, channels_in, width, 1)
    spatial = _conv_norm(values, width, width, 3, stride)
    expand = _conv_norm(values, width, 4 * width, 1)
    project = None if channels_in == 4 * width else _conv_norm(values, channels_in, 4 * width, 1, stride)
    return lambda x: (expand(spatial(squeeze(x).relu()).relu()) + (project(x) if project else x)).relu()


def build(values: Values, batch: int) -> Model:
    stem, channels = _conv_norm(values, 3, 64, 7, 2), 64
    blocks = []
    for width, count, stride in STAGES:
        for index in range(count):
            blocks.append(_bottleneck(values, channels, width, 1 if index else stride))
            channels = 4 * width
    classify = linear(values, channels, 1000)

    def forward(images: Tensor) -> Tensor:
        x = stem(images).relu().pad((1, 1, 1, 1)).max_pool2d((3, 3), stride=2)
        assert isinstance(x, Tensor)
        return classify(x.sequential(blocks).mean((2, 3)).float())

    return Model(forward, (values.floats(batch, 3, 224, 224),))
