"""Write a language model with random weights as a GGUF file, which both tinygrad and llama.cpp can run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

HEAD = 64
# For each format: where in a block its scale lies, a scale that makes its weights about 1, and where a second one lies.
_SCALES = {
    "Q4_0": (0, 1 / 4, None),
    "Q8_0": (0, 1 / 70, None),
    "Q4_K": (0, 1 / 250, 2),
    "Q5_K": (0, 1 / 500, 2),
    "Q6_K": (208, 1 / 1300, None),
    "IQ4_XS": (0, 1 / 1200, None),
}
_MIDDLE_CODES = {"Q4_K": 7.5, "Q5_K": 15.5}
FORMATS = "Q4_K_M", "F16", *_SCALES


@dataclass(frozen=True)
class Shape:
    width: int
    hidden: int
    layers: int
    vocabulary: int
    architecture: str = "llama"
    experts: int = 0  # an eighth of which serve each token


SHAPES = {
    "tiny": Shape(256, 512, 3, 512),
    "small": Shape(2048, 5632, 3, 8000),
    "1b": Shape(2048, 8192, 16, 128256),  # as Llama 3.2 1B
    "8b": Shape(4096, 14336, 32, 128256),
    "qwen": Shape(1024, 3072, 8, 32000, "qwen3"),
    "experts": Shape(2048, 768, 4, 8000, "qwen3moe", 64),
}


def write(path: Path, shape: Shape, format_: str) -> None:
    """The output layer shares the embedding's weights, as in most small models."""
    file, rng = gguf.GGUFWriter(path, shape.architecture), np.random.default_rng(0)
    _describe(file, shape)
    for name, sizes in _tensors(shape).items():
        if len(sizes) == 1 or "gate_inp" in name:
            file.add_tensor(name, _floats(rng, sizes, "float32"))
        elif (stored := _stored_as(name, format_)) == "F16":
            file.add_tensor(name, _floats(rng, sizes, "float16"))
        else:
            file.add_tensor(name, random_blocks(rng, sizes, stored), raw_dtype=gguf.GGMLQuantizationType[stored])
    for step in (file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file, file.close):
        step()


def _describe(file: Any, shape: Shape) -> None:
    settings = {
        "context_length": 8192,
        "embedding_length": shape.width,
        "block_count": shape.layers,
        "feed_forward_length": shape.hidden,
        "head_count": shape.width // HEAD,
        "head_count_kv": _shared_heads(shape),
        "layer_norm_rms_eps": 1e-5,
        "rope_freq_base": 1e4,
        "rope_dimension_count": HEAD,
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "llama-bpe",
        "bos_token_id": shape.vocabulary - 2,
        "eos_token_id": shape.vocabulary - 1,
        "token_merges": ["w 0"],
        "token_types": [1] * (shape.vocabulary - 2) + [3, 3],
    }
    if shape.experts:
        settings |= {"expert_count": shape.experts, "expert_used_count": shape.experts // 8}
        settings |= {"expert_feed_forward_length": shape.hidden}
    # GPT-2 spells a byte as itself if that prints, and as a character after U+00FF if not.
    letters = [chr(code) for code in range(33, 256 + 68) if not 127 <= code <= 160 and code != 173]
    settings["token_list"] = [*letters, *(f"w{at}" for at in range(shape.vocabulary - 258)), "<s>", "</s>"]
    for name, value in settings.items():
        getattr(file, f"add_{name}")(value)


def _shared_heads(shape: Shape) -> int:
    return shape.width // HEAD // 4


def _tensors(shape: Shape) -> dict[str, tuple[int, ...]]:
    width, shared, experts = shape.width, _shared_heads(shape) * HEAD, (shape.experts,) if shape.experts else ()
    layer: dict[str, tuple[int, ...]] = {"attn_norm": (width,), "ffn_norm": (width,), "attn_output": (width, width)}
    layer |= {"attn_q": (width, width), "attn_k": (shared, width), "attn_v": (shared, width)}
    for name, sizes in (
        ("gate", (shape.hidden, width)),
        ("up", (shape.hidden, width)),
        ("down", (width, shape.hidden)),
    ):
        layer[f"ffn_{name}{'_exps' * bool(experts)}"] = *experts, *sizes
    if experts:
        layer["ffn_gate_inp"] = shape.experts, width
    if shape.architecture.startswith("qwen3"):
        layer |= {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
    found = {f"blk.{at}.{name}.weight": sizes for at in range(shape.layers) for name, sizes in layer.items()}
    return {"token_embd.weight": (shape.vocabulary, width), "output_norm.weight": (width,), **found}


def _stored_as(name: str, format_: str) -> str:
    """Q4_K_M gives six bits to the output layer, and to two matrices in half of the layers."""
    if format_ != "Q4_K_M":
        return format_
    is_sensitive = ("attn_v" in name or "ffn_down" in name) and int(name.split(".")[1]) % 2 == 0
    return "Q6_K" if is_sensitive or name.startswith("token_embd") else "Q4_K"


def _floats(rng: np.random.Generator, sizes: tuple[int, ...], dtype: str) -> np.ndarray:
    if len(sizes) == 1:
        return rng.uniform(0.5, 1.5, sizes).astype(dtype)
    return (rng.standard_normal(sizes, "float32") * sizes[-1] ** -0.5).astype(dtype)


def random_blocks(rng: np.random.Generator, sizes: tuple[int, ...], stored: str) -> np.ndarray:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[stored]]
    blocks = rng.integers(0, 256, (int(np.prod(sizes)) // weights, size), np.uint8)
    at, scale, second = _SCALES[stored]
    scales = rng.uniform(0.5, 1, (len(blocks), 1)) * scale * sizes[-1] ** -0.5
    blocks[:, at : at + 2] = scales.astype("float16").view(np.uint8)
    if second:
        blocks[:, second : second + 2] = (scales * _MIDDLE_CODES[stored]).astype("float16").view(np.uint8)
    return blocks.reshape(*sizes[:-1], -1)
