"""Make one kernel's programs, for code that does not know tinygrad."""

from __future__ import annotations

import contextlib
import pickle

from tinygrad import Device
from tinygrad.codegen import to_program_cache, to_program_key
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from autotune.compiler.codegen import alignment, parts, refit
from autotune.compiler.codegen.build import build, build_and_compile, launchable
from autotune.compiler.kernel import codec
from autotune.errors import FormatError
from autotune.model.candidate import DEFAULT, Candidate
from autotune.model.kernel import Kernel
from autotune.model.target import Target

Code = UOp  # a kernel at any stage: an AST, a program's source, a compiled program, or several parts


class Builder:
    """Its methods must be called under its target's flags."""

    def __init__(self, kernel: Kernel, target: Target, ast: Code, renderer: Renderer) -> None:
        self.kernel, self.target, self.ast, self.renderer = kernel, target, ast, renderer
        self._built: dict[Candidate, Code] = {}

    @classmethod
    def on(cls, device: str, kernel: Kernel, target: Target, renderer: bytes = b"") -> Builder:
        """It opens the device, unless it is given that device's pickled renderer by one of our own processes."""
        ours = pickle.loads(renderer) if renderer else Device[device].renderer
        return cls(kernel, target, codec.decode(kernel, device), ours)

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

    def build(self, candidate: Candidate) -> Code:
        """What tinygrad has to compile. Raises KeyError for an unknown opt, and ValueError for an unfit recipe."""
        if candidate not in self._built and candidate.recipe:
            from autotune.compiler.codegen import source_cache

            self._built[candidate] = source_cache.build(self.ast, candidate.recipe, self.target, self.renderer)
        elif candidate not in self._built:
            self._built[candidate] = build(self.ast, candidate, self.renderer)
        return self._built[candidate]

    def compile(self, candidate: Candidate) -> Code:
        """The candidate's program, from tinygrad's cache of programs. If it is not there, it is compiled and added."""
        built, renderer = self.build(candidate), self.renderer
        keys = [to_program_key(ast, renderer) for ast in parts.each(built)]
        if any(key not in to_program_cache for key in keys):
            to_program_cache.update(zip(keys, parts.each(build_and_compile(self.ast, candidate, renderer))))

        def finished(ast: UOp) -> UOp:
            program = to_program_cache[to_program_key(ast, renderer)]
            return program if candidate == DEFAULT else alignment.for_any_address(program, renderer)

        return parts.changed(built, finished)


def pickled(program: Code) -> bytes:
    """For another of our own processes to launch."""
    return pickle.dumps(launchable(program))
