"""Which tinygrad is installed, whether it has the internals that we use, and which code generators are ours."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.system.processes import TINYGRAD_VARIABLE

_INSTALL = "pip install 'tinygrad==0.14.*'"
_VERSION_VARIABLE = "AUTOTUNE_TINYGRAD_VERSION"
# Whatever turns a kernel and its opts into code. A git checkout differs from the wheel under one version number.
_CODEGEN_SOURCES = ("codegen/**/*.py", "renderer/*.py", "uop/*.py", "dtype.py")
_READ_VARIABLES = ("schedule/*.py", "codegen/**/*.py", "renderer/**/*.py", "uop/*.py", "mixin/*.py")
_OTHER_COMPILER_SOURCES = ("*.py", "engine/*.py", "runtime/ops_cpu.py", "runtime/support/compiler_*.py")
_OWN_CODEGEN_SOURCES = ("codegen/*.py", "kernel/*.py", "recipes/**/*.py", "opts.py")
# What we use of tinygrad's internals, but for its devices' drivers. A test compares this with our imports.
NEEDED = {
    "codegen": "do_to_program to_program_cache to_program_key multi_pm pm_flatten_range pm_load_collapse pm_mops "
    "pm_simplify_ranges pm_split_ranges sym",
    "codegen.gpudims": "pm_add_gpudims",
    "codegen.opt": "KernelOptError Opt OptOps tc",
    "codegen.opt.postrange": "Scheduler.apply_opt Scheduler.convert_loop_to_global Scheduler.real_axis apply_opts",
    "device": "Buffer BufferSpec Compiler MultiBuffer TinyELF",
    "dtype": "AddrSpace ConstFloat DTYPES_DICT DType Invalid InvalidType dtypes.weaks float_to_bf16 fp8_to_float "
    "to_dtype",
    "engine.jit": "CapturedJit _TinyJit compile_linear graph_split_rewrite jit_lower run_linear",
    "engine.realize": "ExecContext _resolve compile_linear estimate_uop get_call_arg_uops get_graph_runtime "
    "get_runtime lower_and_compile optimize_local_size "
    "pm_beam pm_exec pm_optimize_local_size resolve_params run_linear",
    "helpers": "CACHEDB CACHELEVEL CCACHE Context ContextVar DEBUG DEV GlobalCounters IMAGE JIT JIT_BATCH_SIZE "
    "NOLOCALS NUM_CPU_THREADS PROFILE SCACHE Target USE_TC VERSION VIZ ansistrip db_connection diskcache_get "
    "VALIDATE_WITH_CPU all_int diskcache_put getenv mv_address to_tuple",
    "mixin.gradient": "compute_gradient pm_gradient",
    "renderer": "Estimates Renderer",
    "renderer.cstyle": "ClangRenderer.render_dtype",
    "schedule": "create_linear_with_vars lower_sink_to_linear pm_schedule schedule_cache",
    "tensor": "Tensor._apply_uop all_tensors run_linear transform_to_call",
    "uop": "GroupOp Ops.BINARY Ops.CALL Ops.FLOORDIV Ops.LINEAR Ops.PARAM Ops.PROGRAM Ops.SOURCE Ops.STACK",
    "uop.ops": "AxisType KernelInfo.opts_to_apply ParamArg PatternMatcher ProgramInfo UOp UPat buffers exec_alu "
    "graph_rewrite remove_all_tags sym_infer RewriteContext.unified_rewrite RewriteContext.walk_rewrite UOpMetaClass",
}


@dataclass(frozen=True)
class Installation:
    """One copy of tinygrad on this machine."""

    folder: str  # the one that holds the package
    build: str

    @property
    def environment(self) -> dict[str, str]:
        """What makes one of our child processes use this copy."""
        return {TINYGRAD_VARIABLE: self.folder, _VERSION_VARIABLE: self.build.rpartition("+")[0]}


def installation() -> Installation:
    return Installation(str(package_dir().absolute().parent), build())


@functools.cache
def package_dir() -> Path:
    spec = importlib.util.find_spec("tinygrad")
    if spec is None or spec.origin is None:
        raise AutotuneError(f"tinygrad is not installed; run: {_INSTALL}")
    return Path(spec.origin).parent


def import_tinygrad() -> None:
    import tinygrad  # noqa: F401


def device_kinds() -> set[str]:
    return {path.stem.removeprefix("ops_").upper() for path in (package_dir() / "runtime").glob("ops_*.py")}


def installed() -> str:
    """The version that this copy's own metadata names. A bare copy goes by the first one that is installed."""
    home = package_dir().parent
    if told := os.environ.get(_VERSION_VARIABLE):
        return told
    return _from_dist_info([str(home)]) or _from_checkout(home) or _from_dist_info(sys.path) or "unknown"


def _from_dist_info(folders: list[str]) -> str:
    # importlib.metadata would find the same, after 30 ms of imports.
    names = (info.name for folder in folders for info in Path(folder).glob("tinygrad-*.dist-info"))
    return next(names, "").removeprefix("tinygrad-").removesuffix(".dist-info")


def _from_checkout(folder: Path) -> str:
    import tomllib

    try:
        project = tomllib.loads((folder / "pyproject.toml").read_text()).get("project", {})
    except (OSError, ValueError):
        return ""
    return str(project.get("version", "")) if project.get("name") == "tinygrad" else ""


@functools.cache
def require_supported() -> None:
    """Import tinygrad, and raise an error that names whatever it lacks."""
    package_dir()
    if missing := [name for module, names in NEEDED.items() for name in _missing(f"tinygrad.{module}", names)]:
        listed = ", ".join(missing[:4]) + (f" and {len(missing) - 4} more" if len(missing) > 4 else "")
        raise AutotuneError(
            f"tinygrad {installed()} in {package_dir().parent} is not supported: it lacks {listed}; run: {_INSTALL}"
        )


def _missing(module_name: str, names: str) -> list[str]:
    try:
        module = importlib.import_module(module_name)
    except ImportError:
        return [module_name]
    missing = []
    for name in names.split():
        try:
            functools.reduce(getattr, name.split("."), module)
        except AttributeError:
            missing.append(f"{module_name}.{name}")
    return missing


@functools.cache
def build() -> str:
    """The version and a hash of the code generator, as in `0.14.0+1a2b3c4d`."""
    return f"{installed()}+{_hash_of_files(package_dir(), _CODEGEN_SOURCES)}"


@functools.cache
def generators() -> str:
    """A hash of all of our own code that has a say in a kernel's source."""
    return _hash_of_files(Path(__file__).parent, _OWN_CODEGEN_SOURCES)


@functools.cache
def whole_compiler() -> tuple[object, ...]:
    """What tinygrad's schedules and programs depend on besides its context: its code, and the variables it reads."""
    texts = (path.read_bytes() for pattern in _READ_VARIABLES for path in package_dir().glob(pattern))
    names = {name.decode() for text in texts for name in re.findall(rb'getenv\("(\w+)"', text)}
    variables = sorted((name, os.environ[name]) for name in names if name in os.environ)
    return installed(), _hash_of_files(package_dir(), (*_READ_VARIABLES, *_OTHER_COMPILER_SOURCES)), variables


def _hash_of_files(folder: Path, patterns: tuple[str, ...]) -> str:
    sources = hashlib.sha256()
    for pattern in patterns:
        for path in sorted(folder.glob(pattern)):
            sources.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return sources.hexdigest()[:8]


def same_generator(build: str, other: str) -> bool:
    """Whether two builds differ in their version numbers at most."""
    return build.rpartition("+")[2] == other.rpartition("+")[2]
