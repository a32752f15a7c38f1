"""Run a kernel's Arm code under qemu. The program is one segment that holds the kernel and its buffers."""

import platform
import struct
import subprocess

import numpy as np
from tinygrad.helpers import Target
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.runtime.support.elf import jit_loader

from autotune.tune.measure import inputs

_BASE, _PAGE = 0x400000, 0x1000
_START = """
void start() {{
  ((void (*)())({kernel}))({arguments});
  register long file __asm__("x0") = 1, from __asm__("x1") = {first}, count __asm__("x2") = {count};
  __asm__ volatile("mov x8, 64; svc 0; mov x0, 0; mov x8, 93; svc 0" : : "r"(file), "r"(from), "r"(count) : "memory");
}}
"""


def renderer(cpu):
    return ClangRenderer(Target("CPU", "CLANG", f"arm64,{cpu}"))


def outputs(program, kernel, case, folder):
    """What `LoadedKernel.run` would give, for a program that was compiled for Arm."""
    image = bytearray(2 * _PAGE)  # the headers, then the start

    def add(data):
        image.extend(bytes(-len(image) % _PAGE))
        address = _BASE + len(image)
        image.extend(data)
        return address

    code = add(jit_loader(program.src[3].arg, base=_BASE + 2 * _PAGE))
    places = {slot.index: add(kernel.contents(slot, case).tobytes()) for slot in kernel.buffers.slots}
    buffers = [each for each in program.src[1].src if each not in program.arg.vars]
    addresses = [places.get(each.arg.slot) or add(bytes(4 * each.max_numel())) for each in buffers]
    arguments = ", ".join(f"{each}l" for each in (*addresses, *program.arg.vals(kernel.values(case.size))))
    [written] = (slot for slot in kernel.buffers.slots if slot.written)
    source = _START.format(
        kernel=code, arguments=arguments, first=places[written.index], count=inputs.empty(written).nbytes
    )
    start = jit_loader(renderer("generic").compiler.compile(source), base=_BASE + _PAGE)
    image[_PAGE : _PAGE + len(start)] = start
    header = struct.pack("<HHIQQQIHHHHHH", 2, 183, 1, _BASE + _PAGE, 64, 0, 0, 64, 56, 1, 0, 0, 0)
    segment = struct.pack("<IIQQQQQQ", 1, 7, 0, _BASE, _BASE, len(image), len(image), _PAGE)
    image[:120] = b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + header + segment
    (path := folder / "kernel").write_bytes(image)
    path.chmod(0o700)
    emulator = [] if platform.machine() == "aarch64" else ["qemu-aarch64-static", "-cpu", "max"]
    with (folder / "output").open("wb") as file:
        subprocess.run([*emulator, path], stdout=file, check=True)
    return [inputs.as_numbers(np.fromfile(folder / "output", inputs.empty(written).dtype), written.dtype)]
