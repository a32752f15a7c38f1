"""Start autotune's hooks when this process imports tinygrad, and no sooner.

tinygrad reads its settings at import, and programs set them just before. Any Python may load this file, so it
uses only the standard library and old syntax.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HOOKS = {"AUTOTUNE_RUN_RELAY": "autotune.lookup.client", "AUTOTUNE_CAPTURE_RELAY": "autotune.workloads.recorder"}
_HERE = os.path.dirname(os.path.abspath(__file__))


def _start_hooks() -> None:
    if importlib.machinery.PathFinder.find_spec("autotune") is None:
        # The program lives in another environment. It gets ours last on its path, so that its own packages win.
        sys.path += [os.path.dirname(os.path.dirname(_HERE)), os.environ.get("AUTOTUNE_PACKAGES", _HERE)]
    for variable, module in _HOOKS.items():
        if variable in os.environ:
            try:
                importlib.import_module(module).start(os.environ[variable])
            except Exception as error:
                print(f"autotune: running without its hook, which failed to load: {error}", file=sys.stderr)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "tinygrad":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            load = spec.loader.exec_module

            def load_and_hook(module: Any) -> None:
                load(module)
                _start_hooks()

            spec.loader.exec_module = load_and_hook  # type: ignore[method-assign]
        return spec


def _run_the_one_we_shadow() -> None:
    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_one_we_shadow()
