"""A vector kernel's C source and arguments as plain data, and the tinygrad program that they make.

A generator writes one function, which declares its scratch as arrays. The program wraps it, so that the arrays lie in
a buffer that it is given.
A kernel with tasks lays its scratch out itself, and is not wrapped.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.renderer import Estimates, Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import KernelInfo, ProgramInfo, UOp

from autotune.compiler.codegen import scratch

_ONCE = 1, 1, 1
_CACHE_LINE = 16  # floats
_HEAD = re.compile(
    r"^(?P<attribute>__attribute__\(\(min_vector_width.*?) void \w+\((?P<parameters>.*)\) \{\n"
    r"(?P<arrays>(?:  float \w+\[\d+\] __attribute__.*\n)*)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class VectorSource:
    name: str
    text: str
    buffers: tuple[int, ...]  # the slots of those that it takes, writes and reads
    written: tuple[int, ...]
    read: tuple[int, ...]
    variables: tuple[str, ...]
    operations: int
    scratch: int = 0  # the floats that the text takes as an argument

    def program(self, kernel: UOp, renderer: Renderer) -> UOp:
        """tinygrad only has to compile it. It takes the kernel's own buffers, then its scratch, then the variables."""
        own = {
            node.arg.name if node.arg.addrspace is AddrSpace.ALU else node.arg.slot: node
            for node in kernel.toposort()
            if node.op is Ops.PARAM
        }
        buffers, variables = tuple(own[slot] for slot in self.buffers), tuple(own[name] for name in self.variables)
        moved = sum(each.max_numel() * each.dtype.itemsize for each in buffers)
        text, floats = self._wrapped()
        last = (max(self.buffers) + 1,) if floats else ()
        memory = (UOp.param(slot, dtypes.float32, (floats,), buffers[0].arg.device, name=scratch.NAME) for slot in last)
        params = *buffers, *memory, *variables
        sink = UOp(Ops.SINK, src=params, arg=KernelInfo(self.name, estimates=Estimates(self.operations, moved, moved)))
        slots = self.buffers + last, self.written + last, self.read
        info = ProgramInfo(self.name, _ONCE, _ONCE, variables, *slots, renderer.target)
        source = UOp(Ops.SOURCE, arg=text)
        return UOp(Ops.PROGRAM, src=(sink, UOp(Ops.LINEAR, src=params), source), arg=info)

    def _wrapped(self) -> tuple[str, int]:
        """The text to compile, and how many floats of scratch it takes.

        Each array becomes a `restrict` parameter of an inner function, so that clang still knows that none overlap.
        """
        head = _HEAD.search(self.text)
        if head is None or not head["arrays"]:
            return self.text, self.scratch
        own, places, floats = head["parameters"].split(", "), {}, 0
        for name, length in re.findall(r"float (\w+)\[(\d+)\]", head["arrays"]):
            places[name], floats = floats, floats - (-int(length) // _CACHE_LINE) * _CACHE_LINE
        inner = [*own, *(f"float* restrict {name}" for name in places)]
        outer = [*own[: len(self.buffers)], "float* scratch", *own[len(self.buffers) :]]
        arguments = [*(each.split()[-1] for each in own), *(f"aligned + {start}" for start in places.values())]
        lines = [
            self.text[: head.start()].rstrip(),
            f"static inline __attribute__((always_inline)) void loops({', '.join(inner)}) {{",
            self.text[head.end() :].rstrip(),
            f"{head['attribute']} void {self.name}({', '.join(outer)}) {{",
            "  float* aligned = __builtin_assume_aligned(scratch, 64);",
            f"  loops({', '.join(arguments)});",
            "}\n",
        ]
        return "\n".join(lines), floats
