"""What makes two devices one target or one GPU. The GPUs are stand-ins with the attributes of tinygrad's classes."""

import io
from dataclasses import replace
from types import SimpleNamespace

import pytest
from tinygrad import Device
from tinygrad.helpers import Context, Target
from tinygrad.runtime.autogen import comgr, cuda, nvrtc
from tinygrad.runtime.support import hcq

from autotune.compiler.device import launch, target
from autotune.db.migrations.targets import stands_for
from autotune.model import similarity
from autotune.model.program import DeviceInfo
from autotune.tune.measure.device_lock import DeviceLock
from tests.support import HARDWARE


def stand_in(class_name, **attributes):
    return type(class_name, (), attributes)()


@pytest.fixture
def plug_in(monkeypatch):
    def plug(kind, index=0, arch="", compiler=None, **attributes):
        compiler = compiler or stand_in("Compiler")
        renderer = stand_in("Renderer", target=Target(arch=arch), compiler=compiler, has_local=True)
        device = stand_in(f"{kind}Device", device_id=index, arch=arch, renderer=renderer, **attributes)
        monkeypatch.setattr(target, "Device", {kind: device, "CPU": Device["CPU"]})

    return plug


@pytest.fixture
def amd(plug_in, monkeypatch):
    def targets(driver, arch="gfx1100", device_id=0x744C, units=96, dies=1, compiler=None):
        iface = SimpleNamespace(props={"device_id": device_id} if driver == "KFD" else {}, is_local=lambda: True)
        if driver == "PCI":
            iface.pci_dev = SimpleNamespace(pcibus="0000:03:00.0")
            files = {"/sys/bus/pci/devices/0000:03:00.0/device": io.StringIO(f"{device_id:#x}\n")}
            monkeypatch.setattr(hcq, "FileIOInterface", files.get)
        elif driver == "USB":
            iface.pci_dev = SimpleNamespace(read_config=lambda offset, size: {(2, 2): device_id}[offset, size])
        drivers = {"is_am": lambda _: driver != "KFD", "is_usb": lambda _: driver == "USB"}
        plug_in("AMD", arch=arch, iface=iface, cu_cnt=units, xccs=dies, compiler=compiler, **drivers)
        return target.of_device("AMD")

    return targets


@pytest.fixture
def cpu(monkeypatch):
    def targets(**settings):
        with monkeypatch.context() as patch:
            for name, value in settings.items():
                patch.setenv(name, value)
            target._describe.cache_clear()
            return target.of_device("CPU")

    yield targets
    target._describe.cache_clear()


def test_a_radeon_is_one_target_under_every_driver_and_keeps_its_released_names(amd):
    radeon = amd("KFD")
    assert radeon == amd("PCI") == amd("USB") and radeon.model == "gfx1100 96 CUs, device 0x744c"
    assert stands_for(replace(radeon, model="gfx1100 96 CUs, device 0x0"), radeon)
    assert not stands_for(replace(radeon, model="gfx1100 84 CUs, device 0x0"), radeon)


def test_an_mi300x_is_one_target_under_both_drivers_and_a_partition_of_it_is_another(amd):
    whole, partition = (amd("KFD", "gfx942", 0x74A1, units=38, dies=dies) for dies in (8, 1))
    assert whole == amd("PCI", "gfx942", 0x74A1, units=40, dies=8) and not stands_for(partition, whole)
    assert stands_for(replace(whole, model="gfx942 38 CUs, device 0x74a1"), whole)
    assert not stands_for(replace(whole, model="gfx942 38 CUs, device 0x74a5"), whole)


@pytest.mark.parametrize(
    ("name", "default", "other"),
    [("MV", "1", "0"), ("WAVES_PER_SH", "0", "8"), ("AMD_AQL", "1", "0"), ("AM_POWER_LIMIT", "0", "250.5")],
)
def test_a_gpu_s_setting_makes_a_target_only_there_and_off_its_default(amd, cpu, monkeypatch, name, default, other):
    plain, plain_cpu = amd("PCI", dies=8), cpu()
    monkeypatch.setenv(name, default)
    assert amd("PCI", dies=8) == plain
    monkeypatch.setenv(name, other)
    assert amd("PCI", dies=8).compiler == f"built-in {name}={other}"
    assert cpu() == plain_cpu


def test_a_setting_at_its_default_makes_no_new_target(cpu):
    assert "=" not in (plain := cpu()).compiler
    assert cpu(TUPLE_ORDER="1") == cpu(ALIGNED="1") == plain
    assert stands_for(replace(plain, compiler=f"{plain.compiler} ALIGNED=1"), plain)


@pytest.mark.parametrize(("name", "value"), [("ALIGNED", "0"), ("TUPLE_ORDER", "0"), ("OCCUPANCY_FLOOR", "lots")])
def test_any_other_value_does(cpu, name, value):
    plain, other = cpu(), cpu(**{name: value})
    assert other == replace(plain, compiler=f"{plain.compiler} {name}={value}")
    assert not (stands_for(other, plain) or stands_for(plain, other))


@pytest.mark.parametrize(
    ("dev", "index", "card"),
    [
        ("AMD", 0, "AMD"),
        ("AMD", 2, "AMD:2"),
        ("KFD:2+AMD", 0, "AMD:2"),
        ("KFD:3+AMD", 0, "AMD:3"),
        ("KFD:3,0+AMD", 1, "AMD"),
        ("PCI:4-7+AMD", 1, "AMD:5"),
        ("NVK:1+NV", 0, "NV:1"),
    ],
)
def test_a_card_has_one_name_however_it_is_chosen(plug_in, dev, index, card):
    plug_in(kind := Target.parse(dev).device, index)
    with Context(DEV=dev):
        assert target.card(kind) == card


def test_cuda_s_visible_devices_and_its_driver(plug_in, monkeypatch):
    plug_in("CUDA", 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, 5")
    monkeypatch.setattr(cuda, "cuDriverGetVersion", lambda pointer: setattr(pointer._obj, "value", 12080))
    assert (target.card("CUDA"), target.driver("CUDA")) == ("CUDA:5", "CUDA driver 12.8")


def test_the_lock_goes_by_the_card_and_not_by_the_device_s_name():
    def is_free(name, card):
        with DeviceLock(DeviceInfo(name, HARDWARE, "", False, b"", card=card)).held(give_up=lambda: True) as held:
            return held

    with DeviceLock(DeviceInfo("AMD", HARDWARE, "", False, b"", card="AMD:2")).held():
        assert is_free("AMD", "AMD:3") and is_free("CUDA", "CUDA:MIG-GPU-0a/1/0") and not is_free("AMD:2", "AMD:2")
    assert launch.open_device("CPU:1").card == "CPU:1"


def test_each_rocm_is_a_target_of_its_own_and_records_for_comgr_2_still_serve(amd, monkeypatch):
    def with_comgr(major, minor, banner):
        def get_version(*pointers):
            pointers[0]._obj.value, pointers[1]._obj.value = major, minor

        monkeypatch.setattr(comgr, "amd_comgr_get_version", get_version)
        return amd("KFD", compiler=stand_in("HIPCompiler", compile=lambda *_: b"\x7fELF\xff\0%s\0" % banner))

    rocms = [
        with_comgr(2, 6, b"clang version 17.0.6 (https://github.com/conda-forge/clangdev-feedstock 2d80)"),
        with_comgr(2, 8, b"clang version 19.1.7 (https://github.com/conda-forge/clangdev-feedstock 87e0)"),
        with_comgr(2, 8, b"AMD clang version 18.0.0git (https://github.com/ROCm/llvm-project roc-6.2.4 24392 1e2c)"),
        with_comgr(2, 8, b"AMD clang version 18.0.0git (https://github.com/ROCm/llvm-project roc-6.3.3 25012 e5bf)"),
        with_comgr(3, 0, b"AMD clang version 22.0.0git (https://github.com/ROCm/llvm-project roc-7.2.0 26014 7b80)"),
    ]
    assert len(set(rocms)) == len(rocms) and rocms[3].compiler == "comgr 2.8/rocm-6.3"
    assert [stands_for(replace(each, compiler="comgr 2"), each) for each in rocms] == [True] * 4 + [False]
    assert not stands_for(rocms[0], rocms[1]) and similarity.is_similar(rocms[0], rocms[4])


@pytest.fixture
def nvidia(plug_in):
    def targets(answer, is_userspace=True, compiler=None):
        def rm_control(subdevice, command, request):
            if isinstance(answer, Exception):
                raise answer
            request.gpuNameString.ascii[: len(answer)] = answer
            return request

        iface = SimpleNamespace(rm_control=rm_control, is_local=lambda: False)
        if is_userspace:
            iface.pci_dev = SimpleNamespace(read_config=lambda offset, size: {(2, 2): 0x2684}[offset, size])
        plug_in("NV", arch="sm_89", iface=iface, subdevice=1, is_nvd=lambda _: is_userspace, compiler=compiler)
        return target.of_device("NV")

    return targets


def test_an_nvidia_gpu_whose_firmware_gives_no_name_goes_by_its_id(nvidia):
    assert nvidia(b"NVIDIA GeForce RTX 4090").model == "NVIDIA GeForce RTX 4090"
    assert nvidia(RuntimeError("RPC call failed")).model == nvidia(b"").model == "sm_89, device 0x2684"


@pytest.mark.parametrize("is_userspace", [False, True])
def test_only_one_process_may_open_a_gpu_under_tinygrad_s_own_driver(nvidia, is_userspace):
    nvidia(b"A GPU", is_userspace)
    assert target.is_exclusive("NV") == is_userspace and not target.is_exclusive("CPU")


def test_on_macos_nvrtc_is_named_by_its_docker_image_and_is_not_loaded(nvidia, monkeypatch):
    monkeypatch.delattr(nvrtc, "nvrtcVersion")
    found = nvidia(b"A GPU", compiler=stand_in("NVRTCCompiler", compiler_process=object()))
    assert found.compiler.startswith("NVRTC in cuda-arm64:")
