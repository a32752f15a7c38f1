"""A sandbox on a host that takes longer to fill a kernel's buffers than a run may take."""

import time

from autotune.tune.measure.sandbox import Sandbox, run_limit


class SlowToFill(Sandbox):
    @staticmethod
    def new_runner():
        from autotune.tune.measure.loaded import LoadedKernel

        write, pauses = LoadedKernel.write, [run_limit(0) + 0.5]

        def slow_write(*arguments):
            time.sleep(pauses.pop() if pauses else 0)
            write(*arguments)

        LoadedKernel.write = slow_write
        return Sandbox.new_runner()
