"""A process that stands beside the program under `autotune run`, and notes which signals reach it.

Nobody aims a signal at this process. One that arrives here went to the whole process group or the whole job, so the
program has it already. It is run as a script with no site packages: it may import only the standard library.
"""

import os
import signal
import time

# A signal may reach this process but not `run`. Forget it soon, or it would hide a later one that only `run` gets.
_REMEMBER_S = 2.0


def main() -> None:
    """Read a signal's number as one byte, and answer 1 if it has just arrived here, or else 0."""
    arrivals: dict[int, list[float]] = {}
    # Its parent starts it with the signals to watch blocked, so that none is lost while Python starts.
    for number in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        arrivals[number] = []
        signal.signal(number, lambda number, _: arrivals[number].append(time.monotonic()))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    while question := os.read(0, 1):
        times, recent = arrivals[question[0]], False
        while times and not recent:
            recent = time.monotonic() - times.pop(0) < _REMEMBER_S
        os.write(1, bytes([recent]))


if __name__ == "__main__":
    main()
