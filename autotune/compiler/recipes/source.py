"""A vector kernel's C source and arguments as plain data, and the tinygrad program that they make."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tinygrad.dtype import AddrSpace
from tinygrad.renderer import Estimates, Renderer
from tinygrad.uop import Ops
from tinygrad.uop.ops import KernelInfo, ProgramInfo, UOp


@dataclass(frozen=True)
class VectorSource:
    FORMAT: ClassVar[int] = 1

    name: str
    text: str
    buffers: tuple[int, ...]  # the slots of those that it takes, writes and reads
    written: tuple[int, ...]
    read: tuple[int, ...]
    variables: tuple[str, ...]
    operations: int

    @classmethod
    def of(cls, program: UOp) -> VectorSource:
        """The reverse of `program`."""
        info, (sink, _, text) = program.arg, program.src
        variables = tuple(each.arg.name for each in info.vars)
        return cls(info.name, text.arg, info.globals, info.outs, info.ins, variables, sink.arg.estimates.ops)

    def program(self, kernel: UOp, renderer: Renderer) -> UOp:
        """tinygrad only has to compile it. It takes the kernel's own arguments."""
        own = {
            node.arg.name if node.arg.addrspace is AddrSpace.ALU else node.arg.slot: node
            for node in kernel.toposort()
            if node.op is Ops.PARAM
        }
        buffers, variables = tuple(own[slot] for slot in self.buffers), tuple(own[name] for name in self.variables)
        moved, params = sum(each.max_numel() * each.dtype.itemsize for each in buffers), (*buffers, *variables)
        sink = UOp(Ops.SINK, src=params, arg=KernelInfo(self.name, estimates=Estimates(self.operations, moved, moved)))
        once = 1, 1, 1
        info = ProgramInfo(self.name, once, once, variables, self.buffers, self.written, self.read, renderer.target)
        return UOp(Ops.PROGRAM, src=(sink, UOp(Ops.LINEAR, src=params), UOp(Ops.SOURCE, arg=self.text)), arg=info)
