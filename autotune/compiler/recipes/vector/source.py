"""A vector kernel's C source and arguments as plain data, and the tinygrad program that they make."""

from __future__ import annotations

from dataclasses import dataclass

from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.renderer import Estimates, Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import KernelInfo, ProgramInfo, UOp

from autotune.compiler.codegen import scratch

_ONCE = 1, 1, 1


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
        floats = self.scratch
        last = (max(self.buffers) + 1,) if floats else ()
        memory = (UOp.param(slot, dtypes.float32, (floats,), buffers[0].arg.device, name=scratch.NAME) for slot in last)
        params = *buffers, *memory, *variables
        sink = UOp(Ops.SINK, src=params, arg=KernelInfo(self.name, estimates=Estimates(self.operations, moved, moved)))
        slots = self.buffers + last, self.written + last, self.read
        info = ProgramInfo(self.name, _ONCE, _ONCE, variables, *slots, renderer.target)
        source = UOp(Ops.SOURCE, arg=self.text)
        return UOp(Ops.PROGRAM, src=(sink, UOp(Ops.LINEAR, src=params), source), arg=info)
