"""The built-in models. Naming one imports nothing; only building it loads tinygrad."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autotune.errors import UsageError

if TYPE_CHECKING:
    from autotune.workloads.models.layers import Model, Values

DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Architecture:
    module: str
    batch_size: int
    seq_len: int | None = None
    max_seq_len: int | None = None


MODELS = {
    "bert": Architecture("bert", batch_size=1, seq_len=128, max_seq_len=512),
    "resnet50": Architecture("resnet", batch_size=1),
    "dummy": Architecture("dummy", batch_size=64),
}


@dataclass(frozen=True)
class ModelSpec:
    """A built-in model and its sizes. None means the model's own default."""

    name: str
    batch_size: int | None = None
    seq_len: int | None = None
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.name not in MODELS:
            raise UsageError(f"unknown model {self.name!r}; choose from {', '.join(MODELS)}")
        if self.dtype not in DTYPES:
            raise UsageError(f"unknown dtype {self.dtype!r}; choose from {', '.join(DTYPES)}")
        longest = MODELS[self.name].max_seq_len
        if self.seq_len is not None and longest is None:
            raise UsageError(f"{self.name} has no sequence length; drop --seq-len")
        if self.seq_len is not None and longest is not None and self.seq_len > longest:
            raise UsageError(f"{self.name} takes at most {longest} tokens, not {self.seq_len}")

    @property
    def sizes(self) -> tuple[int, ...]:
        model = MODELS[self.name]
        sizes = (self.batch_size or model.batch_size, self.seq_len or model.seq_len)
        return tuple(size for size in sizes if size is not None)

    def __str__(self) -> str:
        return f"{self.name} {'x'.join(map(str, self.sizes))} {self.dtype}"

    def build(self, values: Values) -> Model:
        """Build the model in tinygrad's default float type, which the caller sets to `dtype`."""
        return importlib.import_module(f"{__name__}.{MODELS[self.name].module}").build(values, *self.sizes)
