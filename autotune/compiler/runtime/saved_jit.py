"""A pickled TinyJit, opened up: its calls can be recompiled, run one by one, moved to another device and saved."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, BinaryIO

from tinygrad import Device
from tinygrad.device import Buffer, MultiBuffer
from tinygrad.dtype import AddrSpace
from tinygrad.engine import jit, realize
from tinygrad.helpers import JIT_BATCH_SIZE, ansistrip, to_tuple
from tinygrad.uop import Ops
from tinygrad.uop.ops import ParamArg, UOp, graph_rewrite

from autotune.compiler.codegen import alignment, parts, scratch, unguarded
from autotune.compiler.codegen.buffer_numbers import far_number
from autotune.compiler.codegen.build import build_and_compile
from autotune.compiler.device import launch
from autotune.compiler.device.launch import Slot
from autotune.compiler.kernel import codec, flags
from autotune.compiler.opts import from_native
from autotune.errors import AutotuneError, one_line
from autotune.model.candidate import Candidate, Opts
from autotune.model.kernel import Kernel
from autotune.model.workload import Sighting

_HOLD_DATA = ("NPY", "DISK", "PYTHON")
_HAVE_NO_VIEWS = ("CL", "WEBGPU")


class _Loader(pickle.Unpickler):
    """Moves buffers as they load, so that the device they were saved on need not exist here."""

    def __init__(self, file: BinaryIO, device: str | None) -> None:
        super().__init__(file)
        self._device = device
        self.moved = False

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is Buffer:
            return lambda device, *rest: Buffer(self.move(device), *rest)
        return self._uop if found is UOp else found

    def move(self, device: Any) -> Any:
        if self._device is None or device is None or str(device).startswith(_HOLD_DATA) or device == self._device:
            return device
        if isinstance(device, tuple):
            raise AutotuneError("a sharded JIT cannot be moved; replay it without --device")
        self.moved = True
        return self._device

    def _uop(self, op: Ops, dtype: Any, src: Any, arg: Any, *rest: Any) -> UOp:
        if isinstance(arg, ParamArg):
            renumber = op is Ops.BUFFER and arg.addrspace is AddrSpace.GLOBAL
            arg = replace(arg, device=self.move(arg.device), slot=far_number() if renumber else arg.slot)
        return UOp(op, dtype, src, self.move(arg) if op is Ops.COPY else arg, *rest)


class SavedJit:
    def __init__(self, path: str, device: str | None) -> None:
        with open(path, "rb") as file:
            loader = _Loader(file, device)
            try:
                loaded = loader.load()
            except AutotuneError:
                raise
            except Exception as error:
                raise AutotuneError(f"{path} does not load as a pickle: {one_line(error)}") from None
        captured = getattr(loaded, "captured", None)
        if not isinstance(captured, jit.CapturedJit):
            raise AutotuneError(f"{path} holds a {type(loaded).__name__}, not a TinyJit")
        info = [(*rest, loader.move(where)) for *rest, where in captured.expected_input_info]
        self._captured, self.moved = replace(captured, expected_input_info=info), loader.moved  # type: ignore[arg-type]
        self.calls = list(_flatten(captured._linear))
        if not self.programs:
            raise AutotuneError(f"{path} holds no kernel that can be replayed; was it saved with HCQ2=1?")
        self.device: str = to_tuple(next(c for c in self.calls if c.src[0].op is Ops.PROGRAM).device)[0]
        if self.moved and self.device.startswith(_HAVE_NO_VIEWS):
            self.calls = _without_views(self.calls)
        variables = {v for program in self.programs for v in program.arg.vars if v.expr not in program.arg.runtimevars}
        self.values = {variable.expr: launch.middle_value(variable) for variable in variables}
        self._inputs: tuple[UOp, ...] = ()

    @property
    def programs(self) -> list[UOp]:
        """Each distinct program, in the order of its first call."""
        return list(dict.fromkeys(call.src[0] for call in self.calls if call.src[0].op is Ops.PROGRAM))

    def compile(self, origin: Sighting, candidate: Candidate) -> UOp:
        ast = codec.decode(Kernel(origin.data), self.device)
        with flags.applied(origin.flags):
            return build_and_compile(ast, candidate, Device[self.device].renderer)

    def is_misaligned(self, program: UOp) -> bool:
        """Whether one of its calls takes a view on which only the default is safe."""
        its_calls = (call for call in self.calls if call.src[0] is program)
        return alignment.matters_on(self.device) and any(alignment.has_misaligned_view(call, {}) for call in its_calls)

    def make_inputs(self, fill: Callable[[Slot], memoryview]) -> None:
        """Make up the JIT's inputs, since a pickle holds only its weights."""
        nodes = (node for call in self.calls for arg in call.src[1:] for node in arg.toposort())
        params = {node.arg.slot: node for node in nodes if node.op is Ops.PARAM and node.arg.device is not None}
        made = {
            slot: UOp.new_buffer(param.arg.device, param.max_numel(), param.dtype) for slot, param in params.items()
        }
        for slot, uop in made.items():
            for buffer in _buffers(uop):
                launch.write(buffer, fill(Slot(slot, buffer.size, launch.dtype_name(buffer.dtype), False)))
        self._inputs = tuple(made.get(slot, UOp(Ops.NOOP)) for slot in range(len(self._captured.expected_input_info)))

    def outputs(self, call: UOp) -> list[Buffer]:
        arguments = realize.resolve_params(call, self._inputs)
        return [buffer for index in _outputs(call.src[0]) for buffer in _buffers(arguments[index])]

    def run_call(self, call: UOp, program: UOp) -> float:
        linear = _launchable([call], {call.src[0]: program})
        context = realize.ExecContext(self.values, self._inputs, update_stats=False, wait=True)
        times = (realize.pm_exec.rewrite(part, context) for part in linear.src)
        return sum(max((seconds or 0.0 for seconds in on_each_card), default=0.0) for on_each_card in times)

    def runner(self, programs: Mapping[UOp, UOp]) -> Callable[[], float]:
        """Times one run of the whole JIT with these programs swapped in."""
        captured = self._with(programs)

        def run() -> float:
            start = time.perf_counter()
            captured(list(self._inputs), self.values)
            Device[self.device].synchronize()
            return time.perf_counter() - start

        return run

    def needing_aligned_inputs(self, programs: Mapping[UOp, UOp], safe: Mapping[UOp, UOp]) -> list[UOp]:
        """The programs whose replacement would need an input of the JIT to be aligned, where its safe one does not."""

        def needs(call: UOp) -> bool:
            versions = (parts.calls(each[call.src[0]], call) for each in (programs, safe))
            return bool(unguarded.inputs_needing_alignment(*versions))

        calls = (call for call in self.calls if call.src[0] in programs and alignment.matters_on(self.device))
        return list(dict.fromkeys(call.src[0] for call in calls if needs(call)))

    def dumps(self, programs: Mapping[UOp, UOp]) -> bytes:
        return pickle.dumps(jit._TinyJit(None, self._with(programs)))

    def _with(self, programs: Mapping[UOp, UOp]) -> Any:
        linear = jit.graph_split_rewrite(_launchable(self.calls, programs), JIT_BATCH_SIZE.value)
        return replace(self._captured, _linear=linear)


def name_of(program: UOp) -> str:
    return ansistrip(program.arg.name)


def opts_of(program: UOp) -> Opts:
    return () if program.op is Ops.LINEAR else from_native(program.src[0].arg.applied_opts)


def float_types(program: UOp) -> set[str]:
    return {name for part in parts.each(program) for name in launch.float_types(part.src[0])}


def _flatten(linear: UOp) -> Iterator[UOp]:
    for call in linear.src:
        is_graph = call.src[0].op is Ops.CUSTOM_FUNCTION and call.src[0].arg == "graph"
        yield from _flatten(call.src[0].src[0]) if is_graph else (call,)


def _outputs(program: UOp) -> list[int]:
    own_scratch = [each.arg.slot for each in program.src[1].src if scratch.is_wanted_by(each)]
    return [slot for slot in program.arg.outs if slot not in own_scratch]


def _launchable(calls: list[UOp], programs: Mapping[UOp, UOp]) -> UOp:
    swapped = [
        each
        for call in calls
        for each in (parts.calls(programs[call.src[0]], call) if call.src[0] in programs else [call])
    ]
    return graph_rewrite(UOp(Ops.LINEAR, src=scratch.supplied(swapped)), realize.pm_optimize_local_size, walk=True)


def _buffers(uop: UOp) -> list[Buffer]:
    buffer = uop.buffer
    return [each.ensure_allocated() for each in (buffer.bufs if isinstance(buffer, MultiBuffer) else [buffer])]


def _without_views(calls: list[UOp]) -> list[UOp]:
    """tinygrad packs a JIT's intermediate results into one large buffer. Give each its own buffer again."""
    arguments = dict.fromkeys(arg for call in calls for arg in realize.get_call_arg_uops(call))
    own = {}
    for view in (arg for arg in arguments if arg.op in (Ops.SHRINK, Ops.BITCAST)):
        window = view.src[0] if view.op is Ops.BITCAST else view
        arena = window.src[0] if window.op is Ops.SHRINK else window
        if arena.op is not Ops.BUFFER or arena.dtype.itemsize != 1 or arena in arguments:
            raise AutotuneError("this JIT passes a slice of a buffer to a kernel, which the new device cannot do")
        own[view] = UOp.new_buffer(arena.arg.device, view.max_numel(), view.dtype, far_number())
    return [call.replace(src=tuple(own.get(part, part) for part in call.src)) for call in calls]
