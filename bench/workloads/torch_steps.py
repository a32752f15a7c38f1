"""The benchmark's workloads in PyTorch, as the practical limit: the same layers and sizes, with random weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from autotune import settings
from autotune.system.cores import usable_cores
from bench.workloads import WORKLOADS, llama_step, training_step

Step = Callable[[], Any]


def make_step(name: str, on_card: bool) -> Step:
    """On a GPU it replays a CUDA graph, as TinyJit does. On a CPU it has as many threads as our kernels do."""
    spec = WORKLOADS[name].model
    torch.set_grad_enabled(name == "training")
    torch.set_num_threads(settings.threads() or usable_cores())
    torch.set_default_device("cuda" if on_card else "cpu")
    torch.set_default_dtype(getattr(torch, spec.dtype if spec else "float32"))
    if spec and spec.name == "bert":
        step = _bert(spec.batch, spec.tokens)
    else:
        step = {"resnet50": _resnet, "llama": _llama, "training": _training}[name]()
    step()
    if not on_card:
        return step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def _weight(*shape: int) -> Any:
    return torch.randn(shape) * (shape[0] / torch.Size(shape).numel()) ** 0.5


def _bert(batch: int, tokens: int) -> Step:
    words, ids, norm = _weight(30522, 768), torch.randint(30522, (batch, tokens)), torch.nn.LayerNorm(768)
    places = _weight(tokens, 768)
    blocks = [torch.nn.TransformerEncoderLayer(768, 12, 3072, 0, "gelu", batch_first=True) for _ in range(12)]
    encoder = torch.nn.Sequential(norm, *blocks).eval()
    return lambda: encoder(words[ids] + places)


def _resnet() -> Step:
    def conv(channels_in: int, channels: int, window: int, stride: int = 1) -> Any:
        layer = torch.nn.Conv2d(channels_in, channels, window, stride, window // 2, bias=False)
        return torch.nn.Sequential(layer, torch.nn.BatchNorm2d(channels)).eval()

    stem, blocks, channels = conv(3, 64, 7, 2), [], 64
    for width, count, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in (first_stride, *[1] * (count - 1)):
            shortcut = torch.nn.Identity() if channels == 4 * width else conv(channels, 4 * width, 1, stride)
            blocks.append(
                (conv(channels, width, 1), conv(width, width, 3, stride), conv(width, 4 * width, 1), shortcut)
            )
            channels = 4 * width
    images, classify = torch.randn(1, 3, 224, 224), torch.nn.Linear(channels, 1000)

    def step() -> Any:
        x = functional.max_pool2d(stem(images).relu(), 3, 2, 1)
        for squeeze, spatial, expand, shortcut in blocks:
            x = (expand(spatial(squeeze(x).relu()).relu()) + shortcut(x)).relu()
        return classify(x.mean((2, 3)))

    return step


def _llama() -> Step:
    width, hidden, head, position = llama_step.WIDTH, llama_step.HIDDEN, llama_step.HEAD, llama_step.POSITION
    shared = llama_step.KV_HEADS * head
    sizes = [(width, width), (shared, width), (shared, width), (width, width), *[(hidden, width)] * 2, (width, hidden)]
    blocks = [[_weight(*size) for size in sizes] for _ in range(llama_step.DEPTH)]
    caches = torch.randn(llama_step.DEPTH, 2, 1, llama_step.KV_HEADS, position + 1, head)
    last, start, scale = _weight(llama_step.VOCABULARY, width), torch.randn(1, 1, width), torch.randn(width)
    cos, sin = torch.randn(2, head // 2)

    def rotate(x: Any) -> Any:
        a, b = x.chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)

    def step() -> Any:
        x = start
        for (*projections, mix, gate, up, down), cache in zip(blocks, caches):
            h = functional.rms_norm(x, (width,), scale)
            q, k, v = (functional.linear(h, each).reshape(1, -1, 1, head) for each in projections)
            cache[0, :, :, position:], cache[1, :, :, position:] = rotate(k), v
            attended = functional.scaled_dot_product_attention(rotate(q), cache[0], cache[1], enable_gqa=True)
            x = x + functional.linear(attended.reshape(x.shape), mix)
            h = functional.rms_norm(x, (width,), scale)
            x = x + functional.linear(functional.silu(functional.linear(h, gate)) * functional.linear(h, up), down)
        return functional.linear(functional.rms_norm(x, (width,), scale), last)

    return step


def _training() -> Step:
    nn, channels, layers = torch.nn, training_step.CHANNELS, []
    for a, b in itertools.pairwise(channels):
        layers += [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(training_step.FEATURES, training_step.CLASSES))
    images = torch.randn(training_step.BATCH, channels[0], training_step.SIDE, training_step.SIDE)
    labels = torch.randint(training_step.CLASSES, (training_step.BATCH,))
    optimiser = torch.optim.Adam(net.parameters(), fused=True, capturable=images.is_cuda)

    def step() -> None:
        optimiser.zero_grad()
        functional.cross_entropy(net(images), labels).backward()
        optimiser.step()

    return step
