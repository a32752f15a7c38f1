"""Shortens the start of a process that uses tinygrad, by keeping on disk what every such process works out anew.

What is kept lasts for one run of the tests.
"""

import atexit
import contextlib
import functools
import gc
import marshal
import os
import sys

FOLDER_VARIABLE = "QUICK_START_FOLDER"
_after_import = {}


def install():
    gc.set_threshold(50_000)  # tinygrad makes millions of short-lived nodes
    atexit.register(gc.freeze)  # so that the exit does not collect them
    after_import("tinygrad.uop.upat", _keep_compiled_rules)
    after_import("tinygrad.runtime.support.c", _keep_the_paths_of_libraries)
    after_import("tinygrad.runtime.ops_cpu", _keep_the_cpu_s_own_programs)
    sys.meta_path.insert(0, _Finder())


def after_import(name, action):
    """Have `action` called with the module, if this process ever imports it."""
    _after_import[name] = action


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in _after_import:
            return None
        from importlib.machinery import PathFinder

        if spec := PathFinder.find_spec(name, path):
            load = spec.loader.exec_module

            def load_and_act(module):
                load(module)
                _after_import[name](module)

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
    with contextlib.suppress(OSError):  # some tests limit the size of files
        with open(unfinished := f"{path}.{os.urandom(8).hex()}", "wb") as file:
            pickle.dump(made, file)
        os.replace(unfinished, path)
    return made


def settings():
    """The environment, without the variables that differ between tests and do not change what tinygrad compiles."""
    unused = "AUTOTUNE_", "PYTEST_", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"
    if os.environ.get("CCACHE") == "0":  # otherwise compiling fills this file, and a test may rely on that
        unused += ("CACHEDB",)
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
        return kept((ops_cpu.__file__, ast.arg.name, settings()), lambda: compile_program(ast, renderer))

    ops_cpu.do_to_program = compile_once
