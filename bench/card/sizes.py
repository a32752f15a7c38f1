"""How large bench/card/'s programs are: on a GPU, and in a rehearsal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from autotune.workloads.models import ModelSpec
from bench.llm.gguf_files import Shape

FORMATS = "Q4_K", "Q8_0"
LANGUAGE_MODEL = "model.gguf"


@dataclass(frozen=True)
class Sizes:
    layer: tuple[int, int]  # its rows and their terms
    layers: int  # in one step, which makes as many copies
    copied_bytes: int
    language_model: Shape
    language_format: str
    models: Mapping[str, ModelSpec]
    in_a_row: int  # the steps in one timing
    timing_s: float
    fuzzed_pairs: int  # at most, by each fuzzer
    beam: Mapping[str, str]  # further settings of tinygrad's search
    language_settings: Mapping[str, str]  # of every run of the language model


SIZES = {
    "full": Sizes(
        layer=(4096, 14336),
        layers=24,
        copied_bytes=512 << 20,
        language_model=Shape(4096, 14336, 8, 32064),  # a quarter of an 8B model's layers and of its words
        language_format="Q4_K_M",
        models={"bert": ModelSpec("bert"), "bert-half": ModelSpec("bert", 8, dtype="float16")},
        in_a_row=10,
        timing_s=1.0,
        fuzzed_pairs=6000,
        beam={},
        language_settings={},
    ),
    "small": Sizes(
        layer=(128, 1024),
        layers=2,
        copied_bytes=1 << 20,
        language_model=Shape(256, 256, 1, 512),
        language_format="Q4_K",  # these Q6_K scales would be subnormal, which is zero where float16 is emulated
        models={"bert": ModelSpec("dummy"), "bert-half": ModelSpec("dummy", dtype="float16")},
        in_a_row=1,
        timing_s=0.1,
        fuzzed_pairs=1,
        beam={"BEAM_UPCAST_MAX": "1", "BEAM_LOCAL_MAX": "1", "BEAM_MIN_PROGRESS": "1e9", "PARALLEL": "0"},
        language_settings={"NOOPT": "1"},  # its many defaults then compile far sooner
    ),
}
