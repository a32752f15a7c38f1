"""Every setting that tinygrad reads on the way to a kernel's code and time is in the target, or known not to matter."""

import ast
from types import SimpleNamespace

from tinygrad import helpers

from autotune.compiler import version
from autotune.compiler.device import process_settings
from autotune.compiler.kernel import flags

SOURCES = (
    "codegen/**/*.py",
    "renderer/**/*.py",
    "uop/*.py",
    "dtype.py",
    "runtime/support/compiler_*.py",
    "runtime/support/am/*.py",
    "runtime/support/nv/*.py",
    *(f"runtime/ops_{kind}.py" for kind in ("amd", "cl", "cpu", "cuda", "metal", "nv")),
)
LEFT_OUT = {
    "it chooses the device or the compiler, which the target names": "DEV CC CUDA_PATH ROCM_PATH",
    "it is applied before a kernel exists, so it changes the kernel's key": "SUM_DTYPE DISALLOW_BROADCAST",
    "a record serves hosts of any core count": "NUM_CPU_THREADS",
    "it steers only tinygrad's own search": """
        BEAM_DEBUG BEAM_DEV_TIMEOUT BEAM_ESTIMATE BEAM_LOCAL_MAX BEAM_LOG_SURPASS_MAX BEAM_MIN_PROGRESS BEAM_PADTO
        BEAM_STRICT_MODE BEAM_TIMEOUT_SEC BEAM_UOPS_MAX BEAM_UPCAST_MAX CACHELEVEL IGNORE_BEAM_CACHE""",
    "it is for debugging or profiling": """
        AM_DEBUG CAPTURE_PROCESS_REPLAY CHECK_OOB DEBUG DEBUG_LINEARIZE IOCTL NO_HIPCC NOSKIP NV_DEBUG PMA
        PMA_BUFFER_SIZE PMC PMC_COUNTERS PRINT_MATCH_STATS PROFILE PROFILE_DATA REWRITE_DATA SPEC SQTT SQTT_BUFFER_SIZE
        SQTT_EVENT SQTT_ITRACE_SE_MASK SQTT_LIMIT_SE SQTT_SIMD_SEL SQTT_TOKEN_EXCLUDE TEST_PICKLE TRACEMETA
        TRACK_MATCH_STATS VIZ""",
    "it changes how rewrites are run, not their result": "REWRITE_STACK_LIMIT UPAT_COMPILE",
    "it concerns opening the GPU, copies, or the order of launches": """
        AM_RESET AMD_DISABLE_SDMA AMD_KFD_QUEUE_PRIORITY AMD_SDMA_BIND HCQ2""",
}
GPU = SimpleNamespace(renderer=SimpleNamespace(has_local=True), xccs=1, is_am=lambda: True)
IN_THE_TARGET = process_settings.defaults("AMD", GPU) | process_settings.defaults("QCOM", GPU)


def settings_read(source):
    """The name of each setting that the code reads, with its default where that is written out beside it."""
    shared = {name: each.key for name, each in vars(helpers).items() if isinstance(each, helpers.ContextVar)}
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Name(id=name) | ast.alias(name=name) if name in shared:
                yield shared[name], None
            case ast.Call(func=ast.Name("getenv" | "ContextVar") | ast.Attribute(attr="getenv"), args=[name, *rest]):
                default = getattr(rest[0], "value", None) if rest else 0
                yield ast.unparse(name).strip("'"), default


READ = {
    setting
    for pattern in SOURCES
    for path in version.package_dir().glob(pattern)
    for setting in settings_read(path.read_text())
}


def test_every_setting_that_the_code_generator_reads_is_classified():
    classified = {*flags.DEFAULTS, *IN_THE_TARGET, *" ".join(LEFT_OUT.values()).split()}
    assert {name for name, _ in READ} == classified


def test_our_defaults_are_tinygrad_s():
    theirs = {name: default for name, default in READ if name in IN_THE_TARGET and default is not None}
    theirs |= {name: getattr(helpers, name).value for name in ("TUPLE_ORDER", "FLOAT16")}
    assert theirs | {"AMD_AQL": 0} == IN_THE_TARGET  # tinygrad computes that one from the GPU's dies


def test_the_scan_sees_each_way_to_read_a_setting():
    source = "getenv('NEW', 3); helpers.getenv('OTHER'); ContextVar('OWN', 1); USE_TC.value"
    assert set(settings_read(source)) == {("NEW", 3), ("OTHER", 0), ("OWN", 1), ("TC", None)}
