"""Start autotune's hooks when this process imports tinygrad, and no sooner.

tinygrad reads its settings at import, and programs set them just before. Any Python may load this file, so it
uses only the standard library and old syntax.
"""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PRIVATE = "_autotune_hook_"  # before the name of each package that the hook loads for itself
_PRIVATE_FOLDERS = {
    "autotune": os.path.dirname(os.path.dirname(os.path.dirname(_HERE))),
    "msgpack": os.environ.get("AUTOTUNE_PACKAGES", _HERE),
}


def _serve(address: str) -> None:
    from autotune.serve import attachment

    attachment.start(address)


def _capture(address: str) -> None:
    from autotune.workloads import recorder

    recorder.start(address)


def _start_hooks() -> None:
    for variable, start in (("AUTOTUNE_RUN_RELAY", _serve), ("AUTOTUNE_CAPTURE_RELAY", _capture)):
        if variable in os.environ:
            try:
                _use_our_clang()
                if not _program_has_autotune():
                    start = types.FunctionType(start.__code__, {"__builtins__": _PRIVATE_BUILTINS})
                start(os.environ[variable])
            except Exception as error:
                print(f"autotune: running without its hook, which failed to load: {error}", file=sys.stderr)


def _program_has_autotune() -> bool:
    """If so the hook comes from that copy, where `autotune.disable()` can reach it. A namesake does not count."""
    from importlib.util import find_spec

    folders = getattr(find_spec("autotune"), "submodule_search_locations", None) or ()
    return any(os.path.isfile(os.path.join(folder, "serve", "boot", "sitecustomize.py")) for folder in folders)


def _use_our_clang() -> None:
    """The one that scripts/setup installed, where the user's PATH would not find it. tinygrad reads CC."""
    if "AUTOTUNE_CLANG" in os.environ:
        import shutil

        if shutil.which("clang") != os.environ["AUTOTUNE_CLANG"]:
            os.environ.setdefault("CC", os.environ["AUTOTUNE_CLANG"])


def _restore_path() -> None:
    """scripts/autotune puts its environment on PATH for programs that live there. Any other gets the user's PATH."""
    lent, folders = os.environ.get("AUTOTUNE_LENT_PATH", ""), os.environ.get("PATH", "").split(os.pathsep)
    if lent and lent in folders and os.path.realpath(lent) != os.path.realpath(os.path.dirname(sys.executable)):
        folders.remove(lent)
        os.environ["PATH"] = os.pathsep.join(folders)
        del os.environ["AUTOTUNE_LENT_PATH"]


def _import_privately(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    private = level == 0 and name.partition(".")[0] in _PRIVATE_FOLDERS
    return __import__(_PRIVATE + name if private else name, globals, locals, fromlist, level)


_PRIVATE_BUILTINS = dict(vars(builtins), __import__=_import_privately)


class _PrivateLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        module.__builtins__ = _PRIVATE_BUILTINS
        super().exec_module(module)


class _PrivateFinder:
    """Loads autotune and msgpack under other names, so that what the program's own imports find does not change."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not name.startswith(_PRIVATE):
            return None
        from importlib.util import spec_from_file_location

        parts = name[len(_PRIVATE) :].split(".")
        stem = os.path.join(_PRIVATE_FOLDERS[parts[0]], *parts)
        for file in (os.path.join(stem, "__init__.py"), stem + ".py"):
            if os.path.isfile(file):
                return spec_from_file_location(name, file, loader=_PrivateLoader(name, file))
        # msgpack's C extension would register under its public name. Refused, it gives way to the Python version.
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)


class TinygradFinder:
    """Calls `action` once tinygrad has been imported."""

    def __init__(self, action: Any) -> None:
        self._action = action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "tinygrad":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # an earlier one may be asking us
        others = (finder for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            load = spec.loader.exec_module

            def load_and_hook(module: Any) -> None:
                load(module)
                self._action()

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
    _restore_path()
    sys.meta_path[:0] = [TinygradFinder(_start_hooks), _PrivateFinder()]
    _run_the_one_we_shadow()
