"""Open a device, hold one kernel's buffers on it, and launch programs."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import pickle
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tinygrad import Device
from tinygrad.device import Buffer
from tinygrad.dtype import AddrSpace, DType, dtypes
from tinygrad.engine.realize import optimize_local_size
from tinygrad.helpers import mv_address
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp, sym_infer

from autotune import settings
from autotune.compiler import version
from autotune.compiler.codegen import nans, parts, scratch
from autotune.compiler.codegen.build import build_and_compile, launchable
from autotune.compiler.device import clock, cold, native, target
from autotune.compiler.device.thread_pool import POOL
from autotune.compiler.kernel import codec, flags, variables
from autotune.compiler.kernel.operands import Operands
from autotune.model.candidate import DEFAULT
from autotune.model.program import DeviceInfo, KernelInstance, Program
from autotune.system.cores import usable_cores

_Launch = Callable[[dict[str, int]], clock.Launch]  # of one part, given the variables' values
_MOST_LOADED = 8
_HUGE_PAGE = 2 << 20
_GUARD = 256  # elements after an output, which the check compares too, to see a write past its end
# What CUDA, OpenCL, AMD, NV and Metal say of a kernel that wants too many threads, registers or shared bytes.
_REFUSALS = re.compile(
    r"CUDA Error (1|701),|OpenCL Error -5[45]:|Too many resources|Invalid global/local dims|local size .* bigger than"
)


class Refused(Exception):
    """The driver would not start a kernel. Nothing ran, so the device is as sound as before."""


@dataclass(frozen=True)
class Slot:
    """One of a kernel's buffers."""

    index: int
    size: int
    dtype: str  # a numpy name, "bfloat16", or one of tinygrad's "float8_" names
    written: bool


def open_device(name: str | None) -> DeviceInfo:
    version.require_supported()
    name = Device.canonicalize(name)
    renderer, on_host_cores = pickle.dumps(Device[name].renderer), target.runs_on_host_cores(name)
    cards, card = Device[name].count(), target.card(name)
    threads = (settings.threads() or usable_cores()) if native.is_cpu(Device[name]) else 1
    POOL.use(threads)
    return DeviceInfo(name, target.of_device(name), target.driver(name), on_host_cores, renderer, cards, card, threads)


def open_for_launches(name: str) -> str:
    """Open the device without finding out what it is. Returns its full name."""
    Device[name := Device.canonicalize(name)]
    return name


def default_payload(device: str, instance: KernelInstance) -> bytes:
    """tinygrad's own program for the kernel, ready to launch."""
    with flags.applied(instance.flags):
        program = build_and_compile(codec.decode(instance.kernel, device), DEFAULT, Device[device].renderer)
    return pickle.dumps(launchable(program))


class KernelBuffers:
    """One kernel's buffers on a device, and the programs that were last launched on them."""

    def __init__(self, device: str, instance: KernelInstance, is_timed: bool = True) -> None:
        """Buffers that are not timed need not be like a program's own, and may be quicker to get."""
        self.instance = instance
        self._device: Any = Device[device]
        self._clock = clock.of_device(self._device)
        self._ast = ast = codec.decode(instance.kernel, device)
        nodes = ast.toposort()
        params = [node for node in nodes if node.op is Ops.PARAM and node.arg.addrspace is not AddrSpace.ALU]
        written = {node.src[0].buf_uop for node in nodes if node.op is Ops.STORE}
        self.slots = [
            Slot(p.arg.slot, p.max_numel() + _GUARD * (p in written), dtype_name(p.dtype), p in written) for p in params
        ]
        by_slot = {each.arg.slot: each for each in params}
        self._params = [by_slot.get(slot, params[0]) for slot in range(max(by_slot) + 1)]  # a call's arguments
        self.float_types = float_types(ast)
        self.is_in_host_memory = native.is_cpu(self._device)
        self.keeps_subnormals = self.is_in_host_memory  # a GPU may take them for zero
        self.bounds = variables.bounds(ast)

        self.bytes = needed = sum(p.max_numel() * p.dtype.itemsize for p in params)
        limit = target.memory_bytes(device)
        if limit is not None and needed > limit:
            raise MemoryError(f"its buffers take {needed / 1e9:.1f} GB and the limit here is {limit / 1e9:.1f} GB")
        try:
            allocate = _in_huge_pages if self.is_in_host_memory and not is_timed else Buffer
            self._buffers = {
                s.index: allocate(device, s.size, p.dtype).ensure_allocated() for s, p in zip(self.slots, params)
            }
        except OSError as error:
            raise MemoryError(f"its buffers take {needed / 1e9:.1f} GB: {error}") from None
        cold_slots = instance.weights.slots if cold.is_due(self._device, instance.weights.step_bytes) else ()
        weights = [buffer for slot, buffer in self._buffers.items() if slot in cold_slots]
        on_a_gpu = is_timed and instance.weights.slots and cold.gpu_evictor(self._device, instance.weights.step_bytes)
        self._evict = on_a_gpu or functools.partial(cold.evict, self._device, weights)
        self._loaded: dict[tuple[str, bool], tuple[list[_Launch], list[Buffer]]] = {}  # each with its scratch

    @functools.cached_property
    def operands(self) -> Operands:
        return _operands(self._ast, self._device.renderer)

    def default_keeps_nans(self) -> bool:
        with flags.applied(self.instance.flags):
            return nans.default_keeps_them(self._ast, self._device.renderer)

    def in_place(self, slot: Slot) -> memoryview:
        """On a CPU, the buffer's own memory."""
        return _in_place(self._buffers[slot.index])

    def write(self, slot: Slot, data: memoryview) -> None:
        write(self._buffers[slot.index], data)

    def read(self, slot: Slot, into: memoryview) -> None:
        buffer = self._buffers[slot.index]
        buffer.allocator._copyout(into, buffer._buf)

    def load(self, program: Program) -> list[_Launch]:
        if (loaded := self._loaded.pop(program.key, None)) is None:
            found = parts.with_arguments(pickle.loads(program.payload), self._params)  # from our own compile pool
            wanted = {each for _, arguments in found for each in arguments if scratch.is_wanted_by(each)}
            buffers = {each: self._buffers.get(each.arg.slot) for each in self._params} | {
                each: scratch.allocate(self._device.device, each.max_numel(), each.dtype).ensure_allocated()
                for each in wanted
            }
            launches = [self._load_part(part, [buffers[each] for each in arguments]) for part, arguments in found]
            loaded = launches, [buffers[each] for each in wanted]  # type: ignore[misc]
        self._loaded[program.key] = loaded
        if len(self._loaded) > _MOST_LOADED:
            del self._loaded[next(iter(self._loaded))]
        return loaded[0]

    def memory(self, program: Program) -> tuple[list[memoryview], list[memoryview]]:
        """On a CPU, all that a program may write: its outputs, and its scratch."""
        self.load(program)
        outputs = [self._buffers[slot.index] for slot in self.slots if slot.written]
        return [_in_place(each) for each in outputs], [_in_place(each) for each in self._loaded[program.key][1]]

    def input_memory(self) -> list[memoryview]:
        """On a CPU, all that a program only reads."""
        return [_in_place(self._buffers[slot.index]) for slot in self.slots if not slot.written]

    def stores(self, values: dict[str, int]) -> int:
        """How many elements one run writes."""
        targets = (node.src[0] for node in self._ast.toposort() if node.op is Ops.STORE)
        return sum(math.prod(sym_infer(axis.src[0], values) for axis in each.ranges) for each in targets)

    def launcher(self, program: Program, values: dict[str, int]) -> Callable[[], float]:
        """Make everything ready for one run, and return the function that starts it and gives its time."""
        launches = [launch(values) for launch in self.load(program)]
        self._evict()
        return lambda: sum(max(self._clock(launch), 1e-9) for launch in launches)

    def launch(self, program: Program, values: dict[str, int]) -> float:
        """Run once and return the device's own time for it."""
        return sum(self.launch_parts(program, values))

    def launch_parts(self, program: Program, values: dict[str, int]) -> list[float]:
        with _noticing_refusals():
            launches = self.load(program)
            self._evict()
            if program.has_tasks:
                POOL.rouse()
            return [max(self._clock(launch(values)), 1e-9) for launch in launches]

    def _load_part(self, lowered: UOp, buffers: list[Any]) -> _Launch:
        if (sized := optimize_local_size(UOp(Ops.CALL, src=(lowered,)), lowered)) is not None:
            lowered = sized.src[0]  # the program names no workgroup, so tinygrad has picked one by trying them all
        with _noticing_refusals():
            info, runtime = lowered.arg, self._device.runtime(POOL.bound(lowered.to_elf()))

        def bind(values: dict[str, int]) -> clock.Launch:
            global_size, local_size = info.launch_dims(values)
            arguments = [buffers[index]._buf for index in info.globals]
            sizes = {"global_size": global_size, "local_size": local_size, "vals": info.vals(values)}
            return lambda wait: runtime(*arguments, **sizes, wait=wait)

        return bind


@functools.lru_cache(maxsize=128)
def _operands(ast: UOp, renderer: Any) -> Operands:
    """Kept for longer than the kernel's buffers, since finding them can take a tenth of a second."""
    return Operands(ast, renderer)


@contextlib.contextmanager
def _noticing_refusals() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _REFUSALS.search(str(error)):
            raise Refused(f"the driver refuses it: {error}") from None
        raise


def _in_huge_pages(device: str, size: int, dtype: DType) -> Buffer:
    """The first write to each of tinygrad's own small, shared pages costs several times as much as filling it."""
    wanted = size * dtype.itemsize
    pages = -(-wanted // _HUGE_PAGE) + 1  # one more, so that it can start at the start of one
    memory = mmap.mmap(-1, pages * _HUGE_PAGE, mmap.MAP_ANON | mmap.MAP_PRIVATE)
    if wanted > _HUGE_PAGE // 8 and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    address = -(-mv_address(memory) // _HUGE_PAGE) * _HUGE_PAGE
    buffer = Buffer(device, size, dtype).allocate(external_ptr=address)
    buffer._buf.meta = memory  # which keeps it mapped
    return buffer


def _in_place(buffer: Any) -> memoryview:
    return buffer.allocator._as_buffer(buffer._buf)


def repairs(program: Program) -> list[bool]:
    """For each of its parts, whether it is a repair."""
    return [parts.is_repair(part) for part in parts.each(pickle.loads(program.payload))]


def write(buffer: Buffer, data: memoryview) -> None:
    buffer.allocator._copyin(buffer._buf, data)
    Device[buffer.device].synchronize()


def float_types(ast: UOp) -> set[str]:
    return {dtype_name(node.dtype) for node in ast.toposort() if node.dtype in dtypes.floats}


def middle_value(variable: UOp) -> int:
    allowed = variables.values(variable)
    return allowed[(len(allowed) - 1) // 2]


def dtype_name(dtype: DType) -> str:
    if dtype in dtypes.fp8s or dtype == dtypes.bool:
        return dtype.name
    if dtype == dtypes.bfloat16:
        return "bfloat16"
    return f"{'float' if dtypes.is_float(dtype) else 'uint' if dtypes.is_unsigned(dtype) else 'int'}{dtype.bitsize}"


def float8_values(name: str) -> list[float]:
    """What each of the 256 bit patterns of an 8-bit float type stands for."""
    from tinygrad.dtype import fp8_to_float

    dtype = next(dtype for dtype in dtypes.fp8s if dtype.name == name)
    return [fp8_to_float(bits, dtype) for bits in range(256)]


def release_memory(device: str) -> None:
    """Free the memory of dropped buffers. tinygrad would keep it for reuse, but every kernel's sizes differ."""
    allocator = Device[device].allocator
    if hasattr(allocator, "free_cache"):
        Device[device].synchronize()  # the first time allocates, which must not happen while the cache is emptied
        allocator.free_cache()
