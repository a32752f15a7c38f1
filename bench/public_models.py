"""Run a public ONNX model as a plain tinygrad program. Print when its first result came, then a step's time.

Usage: python -m bench.public_models NAME [DIMENSION=SIZE ...] [OPTION ...]

The files are kept in $BENCH_MODELS, or else in bench/out/models. A missing one is downloaded, which needs
huggingface_hub, or exported, which needs torch, transformers and onnx. `--fetch` does only that, and needs no tinygrad.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_STARTED = time.perf_counter()
_LEAST_S = 0.05  # a shorter step is repeated, since the first one after a pause finds its threads asleep
_TOKEN_IDS = 1000, 20000  # ordinary words in each of the vocabularies

Shapes = Mapping[str, tuple[int | str, ...]]  # by input. A name stands for a size that can be chosen
_TOKENS = "batch", "tokens"
_IMAGES: Shapes = {"pixel_values": ("batch", 3, "side", "side")}


@dataclass(frozen=True)
class Model:
    source: str  # a repository at Hugging Face, or a transformers config to give random weights
    inputs: Shapes
    sizes: Mapping[str, int]  # the usual ones
    file: str = ""  # in the repository, if it has the model as ONNX
    exported_as: str = "AutoModel"  # otherwise, the transformers class that loads it


class Runtime(NamedTuple):
    step: Callable[[], object]
    result: Callable[[], np.ndarray]  # a step too, which gives the first output


MODELS = {
    "minilm": Model(
        "Xenova/all-MiniLM-L6-v2",
        dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), _TOKENS),
        {"batch": 1, "tokens": 128},
        file="onnx/model.onnx",
    ),
    "whisper": Model(
        "Xenova/whisper-tiny", {"input_features": ("batch", 80, 3000)}, {"batch": 1}, file="onnx/encoder_model.onnx"
    ),
    "t5": Model(
        "google-t5/t5-small", {"input_ids": _TOKENS}, {"batch": 1, "tokens": 256}, exported_as="T5EncoderModel"
    ),
    "dinov2": Model("facebook/dinov2-small", {"pixel_values": ("batch", 3, 224, 224)}, {"batch": 1}),
    "resnet50": Model("microsoft/resnet-50", _IMAGES, {"batch": 1, "side": 224}),
    "mobilenet": Model("MobileNetV2Config", _IMAGES, {"batch": 1, "side": 224}),
    "convnext": Model("ConvNextConfig", _IMAGES, {"batch": 1, "side": 224}),
    "segformer": Model(
        "SegformerConfig", _IMAGES, {"batch": 1, "side": 256}, exported_as="SegformerForSemanticSegmentation"
    ),
    "hifigan": Model(
        "SpeechT5HifiGanConfig",
        {"spectrogram": ("batch", "frames", 80)},
        {"batch": 1, "frames": 32},
        exported_as="SpeechT5HifiGan",
    ),
}


def file_of(name: str) -> Path:
    """The model's ONNX file, which is downloaded or exported the first time."""
    path = Path(os.environ.get("BENCH_MODELS") or Path(__file__).parent / "out" / "models") / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        model, unfinished = MODELS[name], path.with_suffix(f".{os.getpid()}")
        try:
            (_download if model.file else _export)(model, unfinished)
        except ModuleNotFoundError as error:
            sys.exit(f"{path} is missing, and making it needs the package {error.name}")
        unfinished.replace(path)
    return path


def _download(model: Model, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(model.source, model.file), path)


def _export(model: Model, path: Path) -> None:
    import torch
    import transformers

    loader = getattr(transformers, model.exported_as)
    torch.manual_seed(0)
    inputs = {name: torch.from_numpy(values) for name, values in inputs_of(model, {}).items()}
    if "/" in model.source:
        net = loader.from_pretrained(model.source, attn_implementation="eager")
    else:
        config = getattr(transformers, model.source)()
        net = loader.from_config(config) if hasattr(loader, "from_config") else loader(config)
        with torch.no_grad():
            for weights in net.parameters():  # the exporter would merge the equal ones
                weights += 0.01 * torch.randn_like(weights)
            for layer in net.modules():
                layer.momentum = None  # so that batch norms take their statistics from this one call
            net.train()(**inputs)

    forward = net.forward
    net.forward = lambda *values: forward(**dict(zip(inputs, values)))[0]
    axes = {name: {at: n for at, n in enumerate(shape) if isinstance(n, str)} for name, shape in model.inputs.items()}
    names = {"input_names": list(inputs), "output_names": ["output"], "dynamic_axes": axes}
    torch.onnx.export(net.eval(), tuple(inputs.values()), str(path), opset_version=17, dynamo=False, **names)


def inputs_of(model: Model, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    rng, chosen = np.random.default_rng(0), {**model.sizes, **sizes}
    fills: dict[str, Callable[[list[int]], np.ndarray]] = {
        "input_ids": lambda shape: rng.integers(*_TOKEN_IDS, shape),
        "attention_mask": lambda shape: np.ones(shape, "int64"),
        "token_type_ids": lambda shape: np.zeros(shape, "int64"),
    }
    shapes = {name: [chosen[n] if isinstance(n, str) else n for n in shape] for name, shape in model.inputs.items()}
    return {
        name: fills[name](shape) if name in fills else rng.standard_normal(shape, "float32")
        for name, shape in shapes.items()
    }


def _in_tinygrad(name: str, sizes: Mapping[str, int]) -> Runtime:
    from tinygrad import Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    runner = OnnxRunner(file_of(name))
    inputs = {input_name: Tensor(values).realize() for input_name, values in inputs_of(MODELS[name], sizes).items()}

    @TinyJit
    def forward(**inputs: Tensor) -> Any:
        first: Any = next(iter(runner(inputs).values()))
        return first.realize()

    return Runtime(lambda: (forward(**inputs), Device.default.synchronize()), lambda: forward(**inputs).numpy())


def _in_onnxruntime(name: str, sizes: Mapping[str, int]) -> Runtime:
    """With all of its graph optimisations, on the cores that this process may use."""
    import onnxruntime

    from autotune.system.cores import usable_cores

    options, inputs = onnxruntime.SessionOptions(), inputs_of(MODELS[name], sizes)
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(file_of(name), options, ["CPUExecutionProvider"])
    first = [session.get_outputs()[0].name]
    return Runtime(lambda: session.run(first, inputs), lambda: session.run(first, inputs)[0])


def _seconds_a_step(step: Callable[[], object]) -> float:
    start, done = time.perf_counter(), 0
    while time.perf_counter() - start < _LEAST_S or not done:
        step()
        done += 1
    return (time.perf_counter() - start) / done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("sizes", nargs="*", metavar="DIMENSION=SIZE")
    parser.add_argument("--steps", type=int, default=5, help="how many to time. 0 stops at the first result")
    parser.add_argument("--paced", action="store_true", help="print `ready`, then a step's seconds for each input line")
    parser.add_argument("--output", help="save the first result here")
    parser.add_argument("--onnxruntime", action="store_true", help="run it there, and not in tinygrad")
    parser.add_argument("--fetch", action="store_true", help="only download or export the file, and print its path")
    args = parser.parse_args()
    usual, given = MODELS[args.name].sizes, dict(each.partition("=")[::2] for each in args.sizes)
    if not all(name in usual and size.isdecimal() and int(size) for name, size in given.items()):
        parser.error(f"write {args.name}'s sizes as in: {' '.join(f'{name}={n}' for name, n in usual.items())}")
    if args.fetch:
        print(file_of(args.name))
        return

    load = _in_onnxruntime if args.onnxruntime else _in_tinygrad
    step, first_output = load(args.name, {name: int(size) for name, size in given.items()})
    result = first_output()
    if not args.paced:
        print(f"first result after {time.perf_counter() - _STARTED:.2f} s", flush=True)
    if args.output:
        np.save(args.output, result)
    if args.paced or args.steps:
        step()  # TinyJit's second call records
        step()
    if args.paced:
        print("ready", flush=True)
        for _ in sys.stdin:
            print(_seconds_a_step(step), flush=True)
    elif args.steps:
        print(f"a step takes {min(_seconds_a_step(step) for _ in range(args.steps)) * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
