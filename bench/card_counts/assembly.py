"""Count what one thread of a kernel executes, from its machine code for an NVIDIA or an AMD GPU."""

from __future__ import annotations

import importlib.metadata
import itertools
import math
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

from tinygrad.dtype import AddrSpace
from tinygrad.runtime.autogen import llvm
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

_FIRST_ARGUMENT, _POINTER = 0x210, 8  # where sm_90 has a kernel's arguments, and the bytes of each
_SASS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
_NO_RESULT = re.compile(r"ST|BRA|BAR|.?[IF]SETP|s_cmp|s_c?branch|s_wait|s_delay|v_cmp|\w+_store")


class Uncountable(Exception):
    """The compiler has arranged the loops so that their turns cannot be told from the source's."""


class Instruction(NamedTuple):
    name: str
    results: Sequence[str] = ()  # registers
    sources: Sequence[str] = ()  # registers, and arguments by number
    loads: int = 0  # bytes, from global memory
    jumps_to: str = ""
    is_label: bool = False  # or the rest of the instruction before it. Neither is counted


@dataclass(frozen=True)
class Counts:
    instructions: int
    loads: Counter[int]  # by the buffer's position among the arguments
    registers: int
    spills: int  # the instructions in the code that move a register to or from its thread's stack


def counted(program: UOp, compiler: Any, activations: int) -> Counts:
    """`activations` is the position of a buffer that the main loop reads, and no element of it twice.

    What only some threads execute counts in full. Raises Uncountable.
    """
    is_nvidia = compiler.arch.startswith("sm_")
    text = (_sass if is_nvidia else _amd_assembly)(program.src[2].arg, compiler)
    code = list((_read_sass if is_nvidia else _read_amd)(text))
    buffers = _buffers_read(code)
    runs = _runs(
        code, [each.loads * (buffer == activations) for each, buffer in zip(code, buffers)], program, activations
    )
    loads: Counter[int] = Counter()
    for buffer, count in zip(buffers, runs):
        if buffer is not None:
            loads[buffer] += count
    return Counts(
        sum(count for each, count in zip(code, runs) if not each.is_label and each.name != "NOP"),
        loads,
        1 + max(map(int, re.findall(r"\b[Rv](\d+)\b", text))),
        sum(each.name.startswith(("STL", "LDL", "scratch_")) for each in code if not each.is_label),
    )


def _sass(source: str, compiler: Any) -> str:
    [tool] = (each for each in importlib.metadata.files("nvidia-cuda-nvdisasm") or () if each.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file, patch.object(compiler, "ptx", False):
        file.write(compiler.compile(source))
        file.flush()
        return subprocess.run([tool.locate(), "-c", file.name], capture_output=True, text=True, check=True).stdout


def _amd_assembly(source: str, compiler: Any) -> str:
    with patch.object(llvm, "LLVMObjectFile", llvm.LLVMAssemblyFile):
        return compiler.compile(source).decode().partition(".Lfunc_end")[0]


def _read_sass(text: str) -> Iterator[Instruction]:
    for label, name, rest in re.findall(r"(?m)^(\.L\w+):|\*/ +(?:@\S+ )?([A-Z][\w.]*)(.*);", text):
        if label:
            yield Instruction(label, is_label=True)
            continue
        size = next((_SASS_BYTES[each] for each in name.split(".") if each in _SASS_BYTES), 4)
        width = 2 if "WIDE" in name or name == "CS2R" else max(1, size // 4)
        first, _, others = rest.partition(",")
        results = [f"{kind}{int(at) + n}" for kind, at in re.findall(r"(U?R)(\d+)", first) for n in range(width)]
        sources = re.findall(r"U?R\d+", re.sub(r"desc\[\w+\]", "", others))
        for place in (int(each, 16) - _FIRST_ARGUMENT for each in re.findall(r"c\[0x0\]\[(\w+)\]", others)):
            sources += [str(place // _POINTER)] * (place >= 0)
        target = rest.partition("`(")[2].partition(")")[0] if name.startswith("BRA") else ""
        yield Instruction(
            name, () if _NO_RESULT.match(name) else results, sources, size * name.startswith("LDG"), target
        )


def _read_amd(text: str) -> Iterator[Instruction]:
    """A line of two operations is issued as one instruction."""
    for label, line in re.findall(r"(?m)^(\.L\w+):|^\t([a-z][^;\n]*)", text):
        if label:
            yield Instruction(label, is_label=True)
        for half, operation in enumerate(filter(None, line.split(" :: "))):
            name, _, rest = operation.partition(" ")
            first, _, others = rest.partition(",")
            if re.match(r"v_\w+_co_|v_mad_[iu]64", name):
                others = others.partition(",")[2]  # the second result is a carry
            results, sources = () if _NO_RESULT.match(name) else _amd_registers(first), _amd_registers(others)
            if name.startswith("s_load") and others.startswith(" s[0:1]"):  # of the arguments
                place = int(others.split(",")[1].replace("null", "0"), 0)
                for at, register in enumerate(results):
                    yield Instruction(name, [register], [str((place + 4 * at) // _POINTER)], is_label=at > 0)
                continue
            if name.startswith("scratch_"):
                yield from _spill(name, rest)
                continue
            bits = re.match(r"(?:global|s)_load_(?:d16_)?(?:hi_)?[bui](\d+)", name)
            target = rest.strip() if "branch" in name else ""
            yield Instruction(name, results, sources, int(bits[1]) // 8 if bits else 0, target, is_label=half > 0)


def _spill(name: str, operands: str) -> Iterator[Instruction]:
    """Each place on the stack counts as a register."""
    first = int((re.findall(r"offset:(\d+)", operands) or ["0"])[0])
    for at, register in enumerate(_amd_registers(operands)):
        ends = [register], [f"stack{first + 4 * at}"]
        result, source = ends if "load" in name else ends[::-1]
        yield Instruction(name, result, source, is_label=at > 0)


def _amd_registers(text: str) -> list[str]:
    found = re.findall(r"\b([sv])(?:(\d+)|\[(\d+):(\d+)\])", text)
    return [f"{kind}{at}" for kind, one, low, high in found for at in range(int(one or low), int(one or high) + 1)]


def _buffers_read(code: Sequence[Instruction]) -> list[int | None]:
    """For each load, the argument that its address was worked out from. A pointer may be spilled on the way."""
    origins: defaultdict[str, set[str]] = defaultdict(set)
    found: list[int | None] = []
    for each in code:
        own = {one for source in each.sources for one in ({source} if source.isdigit() else origins[source])}
        if each.loads and len(own) != 1:
            raise Uncountable(f"it is unclear which buffer {each.name} reads")
        found.append(int(own.pop()) if each.loads else None)
        origins.update(dict.fromkeys(each.results, own))
    return found


def _runs(code: Sequence[Instruction], activation_bytes: Sequence[int], program: UOp, activations: int) -> list[int]:
    """How often each instruction runs.

    Outer loops make the source's turns. The compiler may have unrolled the innermost, so that one makes as many as it
    takes to read the thread's activations.
    """
    labels = {each.name: at for at, each in enumerate(code) if each.is_label}
    jumps = ((labels[each.jumps_to], at) for at, each in enumerate(code) if each.jumps_to)
    loops = sorted((range(start, end + 1) for start, end in jumps if start < end - 1), key=len, reverse=True)
    main = [loop for loop in loops if any(activation_bytes[at] for at in loop)]
    # A sum is repaired after the last barrier, in a loop that ordinary numbers skip.
    barrier = max((at for at, each in enumerate(code) if each.name.startswith(("BAR", "s_barrier"))), default=0)
    skipped = [loop for loop in main if loop.start > barrier] if _repairs(program) else []
    main = [loop for loop in main if loop not in skipped]
    turns, last_turns, wanted = _loops_in_the_source(program, activations)
    if len(main) > len(turns) or any(inner.start not in outer for outer, inner in itertools.pairwise(main)):
        raise Uncountable("its loops are not the source's")
    made = dict.fromkeys(loops, last_turns) | dict(zip(main[:-1], turns)) | dict.fromkeys(main[-1:], 1)
    made |= dict.fromkeys(skipped, 0)

    def runs() -> list[int]:
        return [math.prod(count for loop, count in made.items() if at in loop) for at in range(len(code))]

    def read(places: range) -> int:
        return sum(count * size for at, (count, size) in enumerate(zip(runs(), activation_bytes)) if at in places)

    for innermost in main[-1:]:
        made[innermost] += (wanted - read(range(len(code)))) // read(innermost)
    if read(range(len(code))) != wanted:
        raise Uncountable("its loops do not read each activation once")
    return runs()


def _loops_in_the_source(program: UOp, activations: int) -> tuple[list[int], int, int]:
    """The turns of the loops that read activations, the most turns of any other, and the bytes that those read."""
    inside: list[UOp] = []
    main: list[UOp] = []
    read = 0
    for node in program.src[1].src:
        if node.op is Ops.RANGE:
            inside.append(node)
        elif node.op is Ops.END:
            inside.pop()
        elif node.op is Ops.LOAD and _is_in_buffer(node.src[0], activations) and all(map(_turns, inside)):
            main = max(main, inside[:], key=len)
            read += node.max_numel() * node.dtype.itemsize * math.prod(map(_turns, inside))
    others = (node for node in program.src[1].src if node.op is Ops.RANGE and node not in main)
    return list(map(_turns, main)), max(map(_turns, others), default=1), read


def _is_in_buffer(place: UOp, slot: int) -> bool:
    return place.addrspace is AddrSpace.GLOBAL and place.buf_uop.arg.slot == slot


def _turns(loop: UOp) -> int:
    return 0 if _is_a_repair(loop) else int(loop.vmax) + 1


def _is_a_repair(loop: UOp) -> bool:
    return any(node.op is Ops.LOAD for node in loop.src[0].toposort())


def _repairs(program: UOp) -> bool:
    return any(node.op is Ops.RANGE and _is_a_repair(node) for node in program.src[1].src)
