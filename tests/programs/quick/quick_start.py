"""Shortens the start of a process that uses tinygrad, by keeping on disk what every such process works out anew.

What is kept lasts for one run of the tests. test_fresh_machine.py runs the commands with none of this.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import marshal
import os
import sys
import types

FOLDER_VARIABLE = "QUICK_START_FOLDER"
# A user's program and the compile pool differ in these, and a lowered kernel does not depend on them.
_NOT_FOR_LOWERING = {"ALLOW_DEVICE_USAGE", "BEAM", "CCACHE", "DEBUG", "DEV", "HCQ2", "PATH", "PROFILE", "SPEC", "VIZ"}
_after_import = {}


def install():
    gc.set_threshold(50_000)  # tinygrad makes millions of short-lived nodes
    atexit.register(gc.freeze)  # so that the exit does not collect them
    after_import("tinygrad.uop.upat", _keep_compiled_rules)
    after_import("tinygrad.runtime.support.c", _keep_the_paths_of_libraries)
    after_import("tinygrad.runtime.ops_cpu", _keep_the_cpu_s_own_programs)
    after_import("tinygrad.runtime.support.compiler_cpu", _keep_what_clang_compiles)
    sys.meta_path.insert(0, _Finder())


def install_outside_pytest():
    """What must stay out of the tests' own process, whose environment and modules the tests change as they go."""
    after_import("tinygrad.codegen", _keep_lowered_kernels)
    after_import("tinygrad.renderer.llvmir", _leave_out_the_cpu_s_other_renderers)


def after_import(name, action):
    """Have `action` called with the module, if this process ever imports it."""
    _after_import.setdefault(name, []).append(action)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in _after_import:
            return None
        from importlib.machinery import PathFinder

        if spec := PathFinder.find_spec(name, path):
            load = spec.loader.exec_module

            def load_and_act(module):
                load(module)
                for action in _after_import[name]:
                    action(module)

            spec.loader.exec_module = load_and_act
        return spec


def kept(key, make):
    """What `make` returned in the first process that asked for this key."""
    import hashlib
    import pickle

    path = os.path.join(os.environ[FOLDER_VARIABLE], hashlib.sha256(repr(key).encode()).hexdigest())
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return pickle.load(file)
    made = make()
    with contextlib.suppress(OSError, RecursionError):  # some tests limit the size of files, and some graphs are deep
        with open(unfinished := f"{path}.{os.urandom(8).hex()}", "wb") as file:
            pickle.dump(made, file)
        os.replace(unfinished, path)
    return made


def settings():
    """The environment, without the variables that differ between tests and do not change what tinygrad compiles."""
    unused = "AUTOTUNE_", "PYTEST_", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR", "PYTHONPATH", "CACHEDB"
    unused += "MADE_UP_CLOCK", "CONSTANTS", "PWD", "OLDPWD", "SHLVL", "_"
    return sorted(pair for pair in os.environ.items() if not pair[0].startswith(unused))


def _keep_compiled_rules(upat):
    """tinygrad turns each rewrite rule into Python code when it is first tried, which is most of a short run."""

    def described(pattern):
        if isinstance(pattern, list | tuple):
            return type(pattern).__name__, [described(each) for each in pattern]
        if pattern is None:
            return None
        ops = pattern.op and sorted(map(int, pattern.op))
        types, tags = (each and sorted(map(repr, each)) for each in (pattern.match_dtype, pattern.match_tag))
        rest = pattern.arg, pattern.name, pattern.strict_length, pattern.is_any
        return ops, types, tags, rest, described(pattern._in_src)

    @functools.cache
    def compile_rule(pattern, action):
        takes = action.__code__.co_varnames[: action.__code__.co_argcount + action.__code__.co_kwonlyargcount]

        def make():
            found = upat._get_code(pattern, "ctx" in takes)
            return found and (marshal.dumps(compile(found[0], "<rule>", "exec")), found[1])

        if not (found := kept((described(pattern), "ctx" in takes), make)):
            return None
        exec(marshal.loads(found[0]), names := found[1] | {"_fxn": action})
        return names["compiled_match"]

    upat.upat_compile = compile_rule


def _keep_the_paths_of_libraries(c):
    """tinygrad looks at every file in the system's library folders, for each library."""
    find = c.DLL.findlib
    c.DLL.findlib = staticmethod(lambda *args: kept((args, settings()), lambda: find(*args)))


def _keep_the_cpu_s_own_programs(ops_cpu):
    """Opening the CPU compiles four programs that drive its queues. Any other compiler or setting gets its own."""
    compile_program = ops_cpu.do_to_program

    def compile_once(ast, renderer):
        if "CC" in os.environ:  # a test's own compiler may work one moment and not the next
            return compile_program(ast, renderer)
        # Compiling also fills tinygrad's own cache, and a test may rely on that.
        cache = os.environ.get("CCACHE") != "0" and os.environ.get("CACHEDB")
        return kept((ops_cpu.__file__, ast.arg.name, cache, settings()), lambda: compile_program(ast, renderer))

    ops_cpu.do_to_program = compile_once


def _keep_what_clang_compiles(compiler_cpu):
    """The sandbox and the compile pool do without tinygrad's own cache. A test's own compiler is always called."""
    compile_source = compiler_cpu.ClangCompiler.compile

    def compile_once(self, source):
        if "CC" in os.environ:
            return compile_source(self, source)
        key = compiler_cpu.__file__, source, self.arch, self.args, os.environ.get("PATH")
        return kept(key, lambda: compile_source(self, source))

    compiler_cpu.ClangCompiler.compile = compile_once


def _keep_lowered_kernels(codegen):
    """Many processes lower the same few kernels. This step is tinygrad's alone: autotune patches nothing inside it."""
    from tinygrad.helpers import ContextVar

    lower, variables = codegen.full_rewrite_to_sink, dict(ContextVar._cache)

    def lower_once(ast, renderer, optimize=True):
        if getattr(ast.arg, "beam", 0):
            return lower(ast, renderer, optimize)
        kernel = ast.key, [node.tag for node in ast.toposort()], optimize
        its_own = {name: value for name, value in vars(renderer).items() if name != "compiler"}
        given = [*settings(), *((name, each.value) for name, each in variables.items())]
        key = codegen.__file__, kernel, type(renderer), its_own, [x for x in given if x[0] not in _NOT_FOR_LOWERING]
        lowered = kept(key, lambda: lower(ast, renderer, optimize))
        if codegen.SPEC:  # the process that lowered it may have left these checks out
            codegen.type_verify(ast, codegen.spec_tensor)
            codegen.type_verify(lowered, codegen.spec_program)
        return lowered

    codegen.full_rewrite_to_sink = lower_once


def _leave_out_the_cpu_s_other_renderers(_):
    """Opening the CPU imports two renderers that no test uses. Each is loaded if anything else asks for its module."""
    for name, renderer in (("tinygrad.renderer.nir", "LVPRenderer"), ("tinygrad.renderer.isa.x86", "X86Renderer")):
        if name in sys.modules:
            continue

        def from_the_real_module(attribute, name=name):
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            del sys.modules[name]
            return getattr(importlib.import_module(name), attribute)

        def refuse(*_):
            raise RuntimeError("the tests leave this renderer out")

        stand_in = sys.modules[name] = types.ModuleType(name)
        vars(stand_in).update({renderer: type(renderer, (), {"__init__": refuse}), "__getattr__": from_the_real_module})
