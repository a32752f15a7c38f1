"""Makes the processes that the tests start quicker: short slices and pauses, one compile process, and less work.

conftest.py puts this folder on PYTHONPATH. The `measurer` fixture keeps a compile process for each core.
"""

import os

import made_up_clock
import quick_start


def _set(module, **values):
    def change(loaded):
        assert values.keys() <= vars(loaded).keys(), f"{module} lacks one of {list(values)}"
        vars(loaded).update(values)

    quick_start.after_import(module, change)


def _use_the_made_up_clock(sandbox):
    sandbox.Sandbox._call = made_up_clock.timing(sandbox.Sandbox._call, float(os.environ[made_up_clock.VARIABLE]))


def _compile_each_candidate_once(lowering):
    """Many tests tune the same few kernels. A test that names its own compiler has it called every time."""
    import tinygrad

    lower = lowering.Lowerer.lower_as_served

    def lower_once(self, instance, candidate):
        target = tinygrad.__file__, lowering.__file__, self._device, type(self._renderer), self._renderer.target
        to_ptx = getattr(self._renderer.compiler, "ptx", None)
        key = instance.kernel.data, instance.flags, candidate, target, to_ptx, quick_start.settings()
        return quick_start.kept(key, lambda: lower(self, instance, candidate))

    if "CC" not in os.environ:
        lowering.Lowerer.lower_as_served = lower_once


quick_start.install()
quick_start.install_outside_pytest()
quick_start.after_import("autotune.compiler.codegen.lowering", _compile_each_candidate_once)
_set("autotune.fleet.health", _FIRST_PAUSE_S=0.5)
_set("autotune.tune.measure.measurer", MOST_PROCESSES=1, _RECOVERY_S=0.1)
if "FULL_SLICES" not in os.environ:
    _set("autotune.fleet.schedule", SLICE_S=1.0)
if made_up_clock.VARIABLE in os.environ:
    quick_start.after_import("autotune.tune.measure.sandbox", _use_the_made_up_clock)
for _change in os.environ.get("CONSTANTS", "").split():  # see `support.with_constants`
    _module, _name, _value = _change.split(":")
    _set(_module, **{_name: float(_value)})
