"""Replay a TinyJit's CPU kernels from a table, in C. Launching each from Python takes longer than many tuned ones run.

The JIT itself is left as it is, so that a saved one still runs on stock tinygrad.
"""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinygrad import Device
from tinygrad.engine import realize
from tinygrad.helpers import DEBUG, PROFILE, GlobalCounters
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp, sym_infer

from autotune.compiler.device import native

_MOST_ARGUMENTS = 15  # a kernel with more is left to tinygrad
_ROW = 1 + _MOST_ARGUMENTS
_MOST_AT_ONCE = 32  # calls. Python handles signals, such as Ctrl-C, between two batches
_ALL_BITS = (1 << 64) - 1
_SOURCE = f"""
typedef unsigned long long word;
void replay(const word* row, word rows) {{
  for (; rows--; row += {_ROW})
    ((void (*)({", ".join(["word"] * _MOST_ARGUMENTS)}))row[0])({", ".join(f"row[{at}]" for at in range(1, _ROW))});
}}
"""


@functools.cache
def _replayer(device: str) -> Any:
    return native.load(Device[device], _SOURCE)


class Replay:
    """One JIT's calls, in batches that C runs and batches that tinygrad does."""

    def __init__(self, linear: UOp, run_linear: Callable[..., None]) -> None:
        self._run_linear = run_linear
        self._batches: list[UOp | _Batch] = []
        for is_native, group in itertools.groupby(linear.src, _is_native):
            calls = tuple(group)
            if is_native:
                self._batches += [_Batch(calls[at : at + _MOST_AT_ONCE]) for at in range(0, len(calls), _MOST_AT_ONCE)]
            else:
                self._batches.append(linear.replace(src=calls))

    @property
    def is_native(self) -> bool:
        return any(isinstance(each, _Batch) for each in self._batches)

    def __call__(self, values: Mapping[str, int], inputs: tuple[UOp, ...]) -> None:
        for batch in self._batches:
            if isinstance(batch, _Batch):
                batch.run(values, inputs)
            else:
                self._run_linear(batch, values, input_uops=inputs, jit=True)


def is_unwatched() -> bool:
    """Whether nobody has asked tinygrad for each kernel's time, or wrapped its launches as a profiler would."""
    return DEBUG < 2 and not PROFILE and realize.get_runtime.__module__ == realize.__name__


class _Batch:
    def __init__(self, calls: Sequence[UOp]) -> None:
        self._calls, self._replayer = calls, _replayer(calls[0].src[1].device)
        self._table = array.array("Q")
        self._places: dict[UOp | str, list[int]] = {}  # where each buffer's address or variable's value goes
        self._runtimes = [realize.get_runtime(call.src[1].device, call.src[0]) for call in calls]
        for call, runtime in zip(calls, self._runtimes):
            self._add_rows(call, runtime.addr)
        buffers = [each for each in self._places if isinstance(each, UOp)]
        self._inputs = [each for each in buffers if any(node.op is Ops.PARAM for node in each.toposort())]
        self._own = [each for each in buffers if each not in self._inputs]
        self._buffers, self._addresses = [each.buffer for each in self._own], list[int]()
        self._variables = [each for each in self._places if isinstance(each, str)]
        self._work = Counter((each.ops, each.mem) for each in map(realize.estimate_uop, calls))

    def run(self, values: Mapping[str, int], inputs: tuple[UOp, ...]) -> None:
        # A buffer may have been freed since the last run, as by `free_intermediates`.
        if (addresses := list(map(_address, self._buffers))) != self._addresses:
            self._addresses = addresses
            for each, address in zip(self._own, addresses):
                self._put(each, address)
        for each in self._inputs:
            self._put(each, _address(realize._resolve(each, inputs).buffer))
        for name in self._variables:
            if name not in values:
                raise RuntimeError(f"unbound Variable {name!r}")
            self._put(name, values[name] & _ALL_BITS)
        start, words = self._table.buffer_info()
        self._replayer.fxn(ctypes.c_uint64(start), ctypes.c_uint64(words // _ROW))
        GlobalCounters.kernel_count += len(self._calls)
        for (operations, moved), count in self._work.items():
            GlobalCounters.global_ops += count * sym_infer(operations, values)  # type: ignore[arg-type]
            GlobalCounters.global_mem += count * sym_infer(moved, values)  # type: ignore[arg-type]

    def _add_rows(self, call: UOp, function: int) -> None:
        """A kernel with an outer loop is launched once for each of its iterations, as tinygrad does."""
        info, arguments = call.src[0].arg, realize.get_call_arg_uops(call)
        for iteration in range(info.global_size[0]):
            row = len(self._table)
            self._table.extend([function, *[0] * _MOST_ARGUMENTS])
            for at, each in enumerate(
                [*(arguments[slot] for slot in info.globals), *(v.expr for v in info.vars)], row + 1
            ):
                if isinstance(each, str) and each in info.runtimevars:
                    self._table[at] = iteration
                else:
                    self._places.setdefault(each, []).append(at)

    def _put(self, what: UOp | str, word: int) -> None:
        for at in self._places[what]:
            self._table[at] = word


def _address(buffer: Any) -> int:
    return buffer.ensure_allocated()._buf.va_addr


def _is_native(call: UOp) -> bool:
    if (program := call.src[0]).op is not Ops.PROGRAM or not isinstance(device := call.src[1].device, str):
        return False
    info = program.arg
    is_plain = isinstance(info.global_size[0], int) and len(info.globals) + len(info.vars) <= _MOST_ARGUMENTS
    is_local = all(each.device == device for each in realize.get_call_arg_uops(call))
    return is_plain and is_local and info.target.renderer != "LVP" and native.is_cpu(Device[device])
