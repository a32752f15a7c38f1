"""What a kernel asks of its device, what the device can do, and when that ends a search."""

import pytest
from tinygrad import Device, Tensor, dtypes

from autotune.compiler.device import cold, limits
from autotune.compiler.kernel import capture
from autotune.model.kernel import Kernel, WeightBuffers, Work
from autotune.model.program import KernelInstance
from autotune.model.target import Peaks
from autotune.system.cores import usable_cores
from autotune.tune.measure import roofline
from tests.support import convolution, instance_of, matmul

MB = 1 << 20
PEAKS = Peaks(flops=100e9, memory=10e9, caches=((2 * MB, 200e9), (32 * MB, 50e9)), cores=2)


def work_of(tensor, weights=None):
    instance = instance_of(tensor)
    return limits.work_of("CPU", KernelInstance(instance.kernel, (), instance.bindings, weights or WeightBuffers()))


def test_a_float32_product_is_counted_exactly():
    work = work_of(matmul(32, 64, 48).relu())
    assert (work.flops, work.bytes, work.exact_flops) == (2 * 32 * 64 * 48, 4 * (32 * 64 + 48 * 64 + 32 * 48), True)


@pytest.mark.parametrize(
    "tensor",
    [
        lambda: matmul(dtype=dtypes.int8),
        lambda: matmul(dtype=dtypes.half),
        lambda: Tensor.empty(4, 64) @ ((Tensor.empty(48, 64, dtype=dtypes.uint8) >> 4).float() * Tensor.empty(48, 1)).T,
        convolution,
        lambda: (Tensor.empty(8, 1) * Tensor.empty(8, 64)).exp().sum(1),
    ],
    ids=["int8", "half", "packed", "padded", "no product"],
)
def test_arithmetic_that_a_candidate_could_do_faster_never_ends_a_search(tensor):
    work = work_of(tensor())
    seconds = work.flops / PEAKS.flops
    assert roofline.binding(work, seconds, PEAKS) == (pytest.approx(1), "arithmetic")
    assert not roofline.is_at_limit(work, seconds, PEAKS, was_searched=True)


def test_only_the_bytes_that_are_read_count():
    assert work_of(Tensor.empty(1000, 64)[:10].sum(1)).bytes == 4 * (10 * 64 + 10)
    assert work_of(Tensor.empty(64, 256).sum(1)).exact_bytes
    assert not work_of(Tensor.empty(4096) + 1).exact_bytes  # half of them are written
    assert not work_of(Tensor.empty(64, 256).tril().sum(1)).exact_bytes


def last_kernel_s_work(tensor):
    return limits.work_of("CPU", KernelInstance(Kernel(capture.of_tensors([tensor])[-1].data)))


def test_terms_that_the_result_does_not_need_are_not_work():
    empty, indices = Tensor.empty, Tensor.empty(500, 8, dtype=dtypes.int)
    for tensor, elements in (
        (empty(900, 8).scatter_reduce(0, indices, empty(500, 8), "sum"), 1400 * 8),
        (empty(8, 500).cumsum(1), 8 * 500),
        (empty(8, 500).argsort(1), 2 * 8 * 500),
        (empty(70, 8, 90)[indices[:, 0], :, indices[:, 1]], 500 * 8),
    ):
        assert elements / 2 <= last_kernel_s_work(tensor).flops <= 20 * elements


def test_inserted_zeros_and_a_causal_mask_are_not_work():
    upsampled = Tensor.empty(1, 6, 100, 100).conv_transpose2d(Tensor.empty(6, 5, 4, 4), stride=2)
    assert last_kernel_s_work(upsampled).flops == pytest.approx(2 * 6 * 100 * 100 * 5 * 16, rel=0.05)
    scores, allowed = matmul(200, 64, 200), Tensor.ones(200, 200, dtype=dtypes.bool, buffer=False).tril()
    for masked in (scores.tril(), scores / 8 + allowed.where(0, -float("inf"))):
        assert last_kernel_s_work(masked).flops == pytest.approx(200 * 200 * 64, rel=0.05)


def test_weights_are_cold_only_where_a_timing_takes_them_out_of_the_cache():
    large = WeightBuffers((1,), cold.cache_bytes())
    rows = Tensor.empty(64, 256).sum(1)
    assert (work_of(rows, large).cold_bytes, work_of(rows, WeightBuffers((1,), MB)).cold_bytes) == (4 * 64 * 256, 0)
    of_a_table_too_large_to_flush = Tensor.empty(cold.cache_bytes() // 256, 256)[:64].sum(1)
    assert work_of(of_a_table_too_large_to_flush, large).cold_bytes == 0


def test_memory_s_limit_holds_for_cold_bytes_and_not_for_warm_ones():
    cold_sum, warm_sum = (Work(MB, 4 * MB, cold_bytes, exact_bytes=True) for cold_bytes in (4 * MB, 0))
    seconds = 4 * MB / PEAKS.memory
    assert roofline.is_at_limit(cold_sum, seconds, PEAKS, was_searched=True)
    assert not roofline.is_at_limit(cold_sum, 1.1 * seconds, PEAKS, was_searched=True)
    assert not roofline.is_at_limit(cold_sum, seconds, PEAKS, was_searched=False)
    assert not roofline.is_at_limit(cold_sum, seconds / 1.08, PEAKS, was_searched=True)  # the peak must be too low
    assert roofline.binding(warm_sum, seconds, PEAKS) == (pytest.approx(0.2), "cache")
    assert not roofline.is_at_limit(warm_sum, seconds / 5, PEAKS, was_searched=True)


def test_float32_s_limit_is_not_that_of_a_kernel_that_beats_it():
    int8_sum = Work(flops=400e6, bytes=4 * MB, cold_bytes=4 * MB, exact_bytes=True)
    assert roofline.binding(int8_sum, 1e-3, PEAKS) == (pytest.approx(0.42, abs=0.01), "memory")
    assert not roofline.is_at_limit(Work(400e6, MB, exact_flops=True), 1e-3, PEAKS, was_searched=True)


@pytest.mark.slow
@pytest.mark.parametrize("cores", sorted({1, usable_cores()}))
def test_a_cpu_s_peaks_are_measured_on_the_cores_that_are_asked_for(cores):
    measured = None
    for _ in range(3):
        measured = limits.peaks("CPU", cores).raised_to(measured)
    assert measured.cores == cores
    assert 0 < measured.flops < cores * 1e12 and 0 < measured.memory < cores * 1e12  # no loop was optimised away
    assert measured.caches and all(rate >= measured.memory for _, rate in measured.caches)


@pytest.mark.slow
def test_the_kernels_that_measure_a_card_run_on_opencl():
    from autotune.compiler.device import card_peaks

    measured = card_peaks.measure(Device.canonicalize("CL"), size=MB // 4)
    assert measured.flops > 0 and measured.memory > 0 and not measured.caches
