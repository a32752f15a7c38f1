"""tinygrad's own language-model app, `tinygrad.llm`. The 0.14.0 wheel leaves out a module that it imports."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "tinygrad.llm.kernels"


class _MissingKernels:
    """It comes last among the finders, so it is asked only where tinygrad lacks the module.

    The real one holds kernels for some AMD GPUs. This one says that there are none.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = name == _PACKAGE or (name == f"{_PACKAGE}.amd" and not path)
        return ModuleSpec(name, self, is_package=name == _PACKAGE) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from tinygrad import nn

        vars(module).update(Linear=nn.Linear, amd_custom_kernels_supported=lambda device: False)
        vars(module).update(gated_delta_prefill=None, flash_attention=None)


_FINDER = _MissingKernels()


def make_importable() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
