"""bench/watched.py on the simulated GPU, with recipes. Its records serve programs on tinygrad's NULL device."""

from __future__ import annotations

import math
import random
from dataclasses import replace

from autotune.compiler.device import devices, target
from autotune.model.candidate import BARE
from autotune.model.program import DeviceInfo, KernelInstance, Program
from autotune.tune.measure.sandbox import Sandbox
from bench import watched
from bench.simulated import card as simulated_card

_RECIPE_SHARE = 1e-3  # of the time with no opts


class Runner(simulated_card.Runner):
    """The clock knows only opts. A recipe is made to win, so that it is promoted, stored and served."""

    def open(self, device: str | None) -> DeviceInfo:
        info = super().open(device)
        return replace(info, target=target.of_device(info.name))

    def _seconds(self, instance: KernelInstance, program: Program) -> float:
        if program.recipe is None:
            return super()._seconds(instance, program)
        bare_s = super()._seconds(instance, replace(program, opts=BARE.opts or (), recipe=None))
        return bare_s * _RECIPE_SHARE * math.exp(random.Random(program.code).gauss(0, 0.15))


if __name__ == "__main__":
    from bench.card import simulation  # by a name that the sandbox can import

    Sandbox.new_runner = simulation.Runner  # type: ignore[method-assign]
    devices._NOT_FOR_TUNING.discard("NULL")
    watched.main()
