"""What an open device is: its hardware model, renderer and compiler."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from tinygrad import Device
from tinygrad.helpers import DEV

from autotune.compiler import version
from autotune.compiler.device import notes, process_settings
from autotune.model.target import Target
from autotune.model.text import digest

_PCI_DEVICE_ID_OFFSET = 2  # in a GPU's configuration space
_MOST_CARDS = 1024
_EMPTY_HIP_KERNEL = 'extern "C" __attribute__((global)) void empty() {}'
# The extensions that a compiler may use in a kernel, as /proc/cpuinfo names them on x86 and on Arm.
_INSTRUCTIONS = re.compile(r"avx.*|sse4.*|ssse3|fma4?|f16c|xop|gfni|bmi\d|abm|movbe|apx|asimd.*|sve.*|fphp|i8mm|bf16")


def of_device(name: str) -> Target:
    """The target of a device, without flags. Opens the device."""
    device = Device[name]
    return _describe(device, device.renderer)


def of_program() -> Target | None:
    """The target of the default device, if the program has opened it and no CPU stands in for it."""
    name = Device.canonicalize(DEV.device or os.environ.get("DEV", "").partition(";")[0] or "NULL")
    return of_device(name) if name in Device._opened_devices and _kind(Device[name]) == name else None


def card(name: str) -> str:
    """Which of this machine's GPUs a device is, however it was chosen: `KFD:2+AMD` and `AMD:2` are both `AMD:2`."""
    device: Any = Device[name]
    kind, index = _kind(device), str(device.device_id)
    if kind in ("AMD", "NV"):
        from tinygrad.runtime.support.hcq import hcq_filter_visible_devices

        index = str(hcq_filter_visible_devices(range(_MOST_CARDS), kind)[device.device_id])
    elif kind == "CUDA" and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        index = visible.split(",")[device.device_id].strip()  # a number or a UUID
    return kind if index == "0" else f"{kind}:{index}"


def driver(name: str) -> str:
    device: Any = Device[name]
    if _kind(device) == "CUDA":
        from tinygrad.runtime.autogen import cuda

        number = _ask_version(cuda.cuDriverGetVersion, ctypes.c_int, 1)  # 12080 stands for 12.8
        module = Path("/sys/module/nvidia/version")  # many drivers have one such number, each with its own compiler
        release = f" ({module.read_text().strip()})" if module.is_file() else ""
        return f"CUDA driver {number // 1000}.{number % 1000 // 10}{release}"
    interface = type(device.iface).__name__ if hasattr(device, "iface") else platform.system()
    return getattr(device, "driver_version", None) or f"{interface} {platform.release()}"


def is_exclusive(name: str) -> bool:
    """Whether only one process may have it open, as under tinygrad's own PCI and USB drivers."""
    return hasattr(getattr(Device[name], "iface", None), "pci_dev")


def runs_on_host_cores(name: str) -> bool:
    """Whether other processes on this machine would slow the device's kernels."""
    device: Any = Device[name]
    if _kind(device) != "CL":
        return _kind(device) in ("CPU", "PYTHON") or _is_mock(device)
    from tinygrad.runtime.autogen import opencl

    return bool(_cl_info(device, opencl.CL_DEVICE_TYPE) & opencl.CL_DEVICE_TYPE_CPU)


def memory_bytes(name: str) -> int | None:
    """The most that one kernel's buffers may take of the host's RAM, where too much gets the process killed."""
    if not runs_on_host_cores(name):
        return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    group = Path("/sys/fs/cgroup/memory.max")
    if group.is_file() and (text := group.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limits) // 3  # checking an output takes two more copies of it


@functools.cache
def _describe(device: Any, renderer: Any) -> Target:
    kind, arch, model = _kind(device), renderer.target.arch, _model(device)
    prefix = "emulated " if _is_mock(device) or kind in ("PYTHON", "NULL") else ""
    compiler, defaults = _compiler(device, renderer.compiler), process_settings.defaults(kind, device)
    return Target(
        device=kind,
        model=prefix + model,
        renderer=type(renderer).__name__.removesuffix("Renderer"),
        arch=arch if len(arch) <= 40 else digest(arch),  # CL's is its whole list of extensions
        compiler=compiler + process_settings.changed(defaults),
        tinygrad=version.build(),
        instructions=_cpu_instructions() if kind == "CPU" else "",
    )


def _kind(device: Any) -> str:
    # From the class, not the name: a CPU that stands in for a GPU during capture is still a CPU.
    return type(device).__name__.removesuffix("Device").upper()


def _is_mock(device: Any) -> bool:
    interface = type(getattr(device, "iface", None)).__name__
    return interface.startswith("MOCK") or device.renderer.target.interface.startswith("MOCK")


def _model(device: Any) -> str:
    match _kind(device):
        case "CPU":
            return _cpu_model()
        case "CL":
            return device.device_name
        case "AMD":
            return _amd_model(device)
        case "CUDA":
            from tinygrad.runtime.autogen import cuda

            cuda.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), device.cu_device)
            return name.value.decode()
        case "NV":
            return _nv_model(device)
        case "METAL":
            from tinygrad.runtime.ops_metal import from_ns_str

            return from_ns_str(device.sysdevice.name())
    return device.arch or device.renderer.target.arch or _kind(device)


def _amd_model(device: Any) -> str:
    # An Instinct GPU is named by its id and its number of dies, which tells a partition from the whole GPU.
    # Its compute units would not do: the kernel's driver counts only the enabled ones, and tinygrad's counts them all.
    # A Radeon is named by its id and its compute units, because several models share an id.
    is_instinct = device.arch.startswith("gfx9")
    size = f"{device.xccs}-die" if is_instinct else f"{device.cu_cnt} CUs"
    return f"{device.arch} {size}, device {_amd_device_id(device):#x}"


def _amd_device_id(device: Any) -> int:
    return _pci_device_id(device) if device.is_am() else device.iface.props.get("device_id", 0)


def _nv_model(device: Any) -> str:
    """Under tinygrad's own driver the GPU's firmware is asked for the name, and may refuse. Then its id names it."""
    from tinygrad.runtime.ops_nv import nv_gpu

    request, name = nv_gpu.NV2080_CTRL_GPU_GET_NAME_STRING_PARAMS(), ""
    try:
        reply = device.iface.rm_control(device.subdevice, nv_gpu.NV2080_CTRL_CMD_GPU_GET_NAME_STRING, request)
        name = bytes(reply.gpuNameString.ascii).partition(b"\0")[0].decode()
    except (RuntimeError, ValueError):  # an error, no answer, or one that is cut short
        if not device.is_nvd():
            raise
    return name or (f"{device.arch}, device {_pci_device_id(device):#x}" if device.is_nvd() else device.arch)


def _pci_device_id(device: Any) -> int:
    """Of a GPU under tinygrad's own driver."""
    from tinygrad.runtime.support.hcq import FileIOInterface

    bus = device.iface.pci_dev
    if (_kind(device) == "AMD" and device.is_usb()) or not device.iface.is_local():
        return bus.read_config(_PCI_DEVICE_ID_OFFSET, 2)
    return int(FileIOInterface(f"/sys/bus/pci/devices/{bus.pcibus}/device").read(), 16)


def _cpu_model() -> str:
    if platform.system() == "Darwin":
        return _output("sysctl", "-n", "machdep.cpu.brand_string").strip()
    info = _cpu_info()
    # Virtual machines give one name to several generations, so the family and model numbers go in too.
    numbers = (info[key] for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in info)
    return f"{info.get('model name', platform.machine())} {'/'.join(numbers)}"


def _cpu_instructions() -> str:
    info = {} if platform.system() == "Darwin" else _cpu_info()
    return " ".join(sorted(filter(_INSTRUCTIONS.fullmatch, info.get("flags", info.get("Features", "")).split())))


def _cpu_info() -> dict[str, str]:
    with open("/proc/cpuinfo") as file:
        first_core = file.read(8192).partition("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_core.splitlines())}


def _compiler(device: Any, compiler: Any) -> str:
    if _kind(device) == "CL":
        return f"OpenCL driver {_major(device.driver_version)}"
    name = type(compiler).__name__.removesuffix("Compiler")
    if name == "Clang":
        return _clang()
    if name.endswith("LLVM"):
        from tinygrad.runtime.autogen import llvm

        return f"LLVM {_ask_version(llvm.LLVMGetVersion, ctypes.c_uint, 3)}"
    if name == "NVRTC" and hasattr(compiler, "compiler_process"):  # macOS, where it runs in a Docker image
        from tinygrad.runtime.support import compiler_cuda

        return f"NVRTC in {compiler_cuda.osx_docker_cmd.rpartition('/')[2]}"
    if name == "NVRTC":
        from tinygrad.runtime.autogen import nvrtc

        return f"NVRTC {_ask_version(nvrtc.nvrtcVersion, ctypes.c_int, 2)}"
    if name == "HIP":
        return _comgr(compiler)
    if name == "NVCC":
        return f"nvcc {_major(_output('nvcc', '--version').partition('release')[2])}"
    if name == "Metal":
        return f"Metal on macOS {_major(platform.mac_ver()[0])}"
    return name or "built-in"


def _comgr(compiler: Any) -> str:
    """As in `comgr 3.0/rocm-7.2` or `comgr 2.8/clang-19`.

    Several releases of ROCm share a version of comgr, and only a binary says which compiler is behind it.
    """
    from tinygrad.runtime.autogen import comgr

    major, minor = ctypes.c_uint64(), ctypes.c_uint64()
    comgr.amd_comgr_get_version(ctypes.byref(major), ctypes.byref(minor))
    binary = compiler.compile(_EMPTY_HIP_KERNEL)
    banners = " ".join(re.findall(r"clang version ([ -~]*)", binary.decode("latin-1")))
    release = re.search(r"\broc-(\d+\.\d+)", banners)  # in AMD's own builds
    return f"comgr {major.value}.{minor.value}/{f'rocm-{release[1]}' if release else f'clang-{_major(banners)}'}"


def _clang() -> str:
    """clang's name and major version.

    A machine without clang can still run what is in tinygrad's compile cache. So the name is also noted in that cache,
    and is read back from there if clang is missing.
    """
    try:
        banner = _output(os.environ.get("CC", "clang"), "--version")
    except OSError:
        return notes.read("clang") or "no clang"
    found = f"{'Apple ' if 'Apple' in banner else ''}clang {_major(banner.partition('version')[2])}"
    notes.write("clang", found)
    return found


def _ask_version(function: Any, integer: Any, count: int) -> int:
    parts = [integer() for _ in range(count)]
    function(*map(ctypes.byref, parts))
    return parts[0].value


def _cl_info(device: Any, what: int) -> int:
    from tinygrad.runtime.autogen import opencl

    opencl.clGetDeviceInfo(device.cl_dev, what, 8, ctypes.byref(value := ctypes.c_uint64()), None)
    return value.value


def _major(text: str) -> str:
    match = re.search(r"\d+", text)
    return match[0] if match else "unknown"


def _output(*command: str) -> str:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30).stdout
