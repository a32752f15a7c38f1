"""Make one kernel's programs, for code that does not know tinygrad."""

from __future__ import annotations

import contextlib
import pickle
import sqlite3
from concurrent.futures import Executor, Future

from tinygrad import Device
from tinygrad.codegen import to_program_cache, to_program_key
from tinygrad.engine import realize
from tinygrad.helpers import diskcache_get, diskcache_put
from tinygrad.renderer import Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import alignment, parts, refit
from autotune.compiler.codegen.build import build, compile_part, launchable, room_for_candidate
from autotune.compiler.codegen.code_hashes import binary_hash
from autotune.compiler.device.place import Place
from autotune.compiler.kernel import codec, groups
from autotune.compiler.opts import with_opts
from autotune.compiler.runtime import disk_cache, start_up
from autotune.errors import FormatError
from autotune.model.candidate import DEFAULT, Candidate
from autotune.model.kernel import Kernel
from autotune.model.target import Target

Code = UOp  # a kernel at any stage: an AST, a program's source, a compiled program, or several parts


class Builder:
    """Its methods must be called under its target's flags."""

    def __init__(self, kernel: Kernel, target: Target, place: Place, ast: Code, renderer: bytes = b"") -> None:
        """It opens the device, unless it is given that device's pickled renderer by one of our own processes."""
        self.kernel, self.target, self.place, self.ast = kernel, target, place, ast
        self.renderer: Renderer = pickle.loads(renderer) if renderer else Device[place.device].renderer
        self.members = [Kernel(each.data) for each in ast.arg.members] if groups.is_group(ast) else []
        self._is_open = not renderer
        self._compiling: dict[Code, Future[bytes]] = {}

    @classmethod
    def of(cls, kernel: Kernel, target: Target, place: Place, renderer: bytes = b"") -> Builder:
        return cls(kernel, target, place, codec.decode(kernel, place.device), renderer)

    def guess(self) -> Candidate | None:
        from autotune.compiler.codegen.guess import guess

        return guess(self.ast, self.renderer)

    def fitted(self, candidate: Candidate, theirs: Kernel) -> Candidate | None:
        """A candidate of the same layer at another size, for this size. None if it does not fit."""
        with contextlib.suppress(FormatError):
            other = codec.decode(theirs, self.target.device)
            if candidate.recipe:
                recipe = refit.refit_recipe(candidate.recipe, other, self.ast, self.renderer)
                return None if recipe is None else Candidate.of(recipe)
            opts = refit.refit(candidate.opts or (), other, self.ast, self.renderer)
            return None if opts is None else Candidate(opts)
        return None

    def build(self, candidate: Candidate, threads: Executor) -> Code:
        """What there is to compile. A vector kernel's source starts to compile in one of the threads.

        Raises KeyError for an unknown opt, and ValueError for a recipe that does not fit.
        """
        with room_for_candidate(candidate):
            built = build(self.ast, candidate, self.renderer)
        for part in (each for each in parts.each(built) if each.op is Ops.PROGRAM):
            if not self._is_in_the_compile_cache(part):
                self._compiling[part] = threads.submit(self.renderer.compiler.compile, part.src[2].arg)
        return built

    def _is_in_the_compile_cache(self, part: Code) -> bool:
        with contextlib.suppress(sqlite3.Error):  # only the thread that first used it may
            table = self.renderer.compiler.cachekey
            return table is not None and diskcache_get(table, part.src[2].arg) is not None
        return False

    def compile(self, candidate: Candidate, built: Code) -> Code:
        """It takes each part from the threads or from tinygrad's cache of programs, if that has been compiled there."""
        renderer, table = self.renderer, self.renderer.compiler.cachekey

        def compiled(part: UOp) -> UOp:
            key = to_program_key(part, renderer)
            if compiling := self._compiling.pop(part, None):
                to_program_cache[key] = part.replace(src=(*part.src, UOp(Ops.BINARY, arg=compiling.result())))
                with contextlib.suppress(sqlite3.Error):
                    if table:
                        diskcache_put(table, part.src[2].arg, compiling.result())
            elif key not in to_program_cache:
                to_program_cache[key] = compile_part(part, candidate, renderer)
            program = to_program_cache[key]
            return program if candidate == DEFAULT else alignment.for_any_address(program, renderer)

        return parts.changed(built, compiled)

    def program_of(self, code: Code) -> Code:
        """An AST must have been compiled by tinygrad."""
        return to_program_cache[to_program_key(code, self.renderer)] if code.op is Ops.SINK else code

    def load(self, program: Code) -> None:
        """Load a program now, so that a failure raises while we can still fall back.

        Code that was verified elsewhere may call a helper that this machine's libraries lack. Loading early costs
        nothing, since tinygrad keeps the result for the first launch.
        """
        for part in parts.each(program) if self._is_open else ():
            realize.get_runtime(self.place.device, part)

    def what_runs(self, program: Code) -> str:
        """A hash of the loaded program, as far as this process can see it."""
        if not (self._is_open and self.place.device.startswith("CL")):
            return binary_hash(program)
        # OpenCL compiles as it loads. Two of its compilers may report one version, but their binaries differ.
        loaded = (realize.get_runtime(self.place.device, part).lib for part in parts.each(program))
        return disk_cache.name(binary_hash(program), *loaded)

    def entry_name(self, *depends_on: object) -> str:
        """For the disk cache."""
        where = self.target.key, self.target.instructions, self.place.driver
        return disk_cache.name(to_program_key(with_opts(self.ast, None), self.renderer), where, depends_on)

    def dumps(self, program: Code) -> bytes:
        return disk_cache.dumps(start_up.compact(program, self.renderer))

    def loads(self, candidate: Candidate, data: bytes) -> Code | None:
        """A program of opts also goes into tinygrad's cache of programs, as if it had been compiled."""
        if (program := disk_cache.loads(data)) is not None and not (candidate.recipe or self.members):
            to_program_cache.setdefault(to_program_key(with_opts(self.ast, candidate.opts), self.renderer), program)
        return program


def pickled(program: Code) -> bytes:
    """For another of our own processes to launch."""
    return pickle.dumps(launchable(program))
