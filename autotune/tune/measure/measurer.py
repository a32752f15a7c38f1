"""One device's sandbox and compile pool, and the experiments that a search runs with them."""

from __future__ import annotations

import functools
import math
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Self, TypeVar

from autotune.compiler.device.devices import DeviceName
from autotune.compiler.version import Installation
from autotune.errors import AutotuneError
from autotune.model.candidate import DEFAULT, Candidate
from autotune.model.kernel import Work
from autotune.model.program import DeviceInfo, KernelInstance, Program, Seed
from autotune.model.structure import KernelStructure
from autotune.model.target import Peaks
from autotune.model.trial import ESTIMATED, UNCHECKED, Outcome, Trial
from autotune.system.child import ChildError, Raised, TimedOut
from autotune.system.cores import usable_cores
from autotune.tune.measure.cases import Case
from autotune.tune.measure.check import Check, Uncheckable
from autotune.tune.measure.pool import MOST_PROCESSES, Pool, Task
from autotune.tune.measure.race import RaceResult, race
from autotune.tune.measure.sandbox import DEFAULT_RUN_LIMIT_S, DeviceSick, Sandbox, is_refusal, run_limit
from autotune.tune.measure.slow_runs import SLOW_S, SlowRuns
from autotune.tune.measure.trial_timer import TrialTimer

T = TypeVar("T")
_LAUNCH_IN_A_MODEL_S = 1e-6  # what the smallest kernel adds to a graph of kernels
_FLOOR_MARGIN = 1.25  # a kernel within this of the smallest one's time waits on memory, whatever its opts
_HEALTH_TRIES, _RECOVERY_S = 3, 1.0
_SIDE_BY_SIDE_ROUNDS = 5
_TRIFLE = 0.005  # of its gain at the usual size: what a finalist's set-up may cost it where there is nothing to do
_CLEAR_LEAD = 2.0
_MOST_SEEDED = 256
_FEW_ITERATIONS = 1 << 20  # no default is slow with so few
_KNOWN_KERNEL = Task("known_kernel")


class Untunable(AutotuneError):
    """Even the default kernel cannot be compiled or run here."""


class Measurer:
    """Compiles, checks and times kernels on one device."""

    def __init__(
        self, device: DeviceName | None, pool_size: int = 0, environment: Mapping[str, str] | None = None
    ) -> None:
        """Returns at once, with the processes starting in the background. `open` waits for them."""
        self._name = device
        self._start(pool_size or min(usable_cores(), MOST_PROCESSES), environment or {})

    def use_tinygrad(self, installation: Installation) -> None:
        """Start afresh with another copy of tinygrad. It must be opened again."""
        self.__exit__()
        self._start(self.pool.size, installation.environment)

    def _start(self, pool_size: int, environment: Mapping[str, str]) -> None:
        self.sandbox, self.pool = Sandbox(self._name, environment), Pool(pool_size, environment)
        self.deadline = self.pool.deadline = self.sandbox.deadline
        self.was_opened = False
        self._floor_s: float | None = None
        self._seeds: dict[KernelInstance, Sequence[Seed]] = {}
        self._timer = TrialTimer(self.sandbox)

    def open(self) -> DeviceInfo:
        info = self.sandbox.open()
        if not self.was_opened:
            self.pool.use(info)
            self.pool.request(_KNOWN_KERNEL)
            self.pool.request(Task("smallest_kernel"))
        self.device, self.was_opened = info, True
        return self.device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.sandbox.close()
        self.pool.close()

    def device_seconds(self) -> float:
        return self.sandbox.busy_s

    def floor_s(self) -> float:
        """The time below which no opts can bring a kernel.

        The first call also finds the clock's own overhead, so make it before any other timing.
        """
        if self._floor_s is None:
            self._floor_s = self._while_healthy(self._measure_floor, _HEALTH_TRIES)
        return self._floor_s

    @property
    def cores(self) -> int:
        """How many a kernel can run on here. A GPU counts as one."""
        if self.device.target.device == "CPU":
            return min(self.device.threads, usable_cores())
        return usable_cores() if self.device.on_host_cores else 1

    def peaks(self) -> Peaks | None:
        """The device's limits, measured now. None if that cannot be done, which stops no tuning."""
        try:
            with self.pool.paused():
                return self.sandbox.peaks(self.cores)
        except ChildError:
            return None

    def work(self, instance: KernelInstance) -> Work | None:
        try:
            return self.sandbox.work(instance)
        except ChildError:
            return None

    def check_device(self, tries: int = _HEALTH_TRIES) -> None:
        """Compile a known kernel in the pool, and run it in the sandbox. Raises DeviceSick if that keeps failing."""

        def self_test() -> None:
            compiled = self.pool.result(_KNOWN_KERNEL)
            self.pool.forget(_KNOWN_KERNEL)  # the compiler may be what fails next
            self.sandbox.self_test(*compiled)

        self._while_healthy(self_test, tries)

    def _while_healthy(self, step: Callable[[], T], tries: int) -> T:
        """A step on a kernel of our own. Its failure is this worker's, and never that of a user's kernel."""
        while True:
            try:
                return step()
            except (ChildError, DeviceSick) as error:
                if not (tries := tries - 1):
                    raise DeviceSick(f"device {self.device.name} is sick: a known kernel fails ({error})") from None
            time.sleep(_RECOVERY_S)

    def prepare(self, instance: KernelInstance) -> None:
        """Have the pool start on what `baseline` will need."""
        self.pool.request(Task("structure", instance))
        self.compile_default(instance)

    def compile_default(self, instance: KernelInstance) -> None:
        self.pool.request(Task("lower", instance))

    def program(self, instance: KernelInstance, candidate: Candidate) -> Program:
        return self.pool.result(Task("lower", instance, candidate))

    def served(self, instance: KernelInstance, candidate: Candidate) -> Program:
        """The program in the form that users get. Finalists are checked and raced in that form."""
        program = self.program(instance, candidate)
        return program if program.is_as_served else self.pool.result(Task("lower_as_served", instance, candidate))

    def prepare_seeds(self, instance: KernelInstance) -> None:
        if instance not in self._seeds:
            self.pool.request(Task("seeds", instance))

    def seeds(self, instance: KernelInstance) -> Sequence[Seed]:
        """The recipes to start from. A kernel that the generators fail on gets none."""
        if instance not in self._seeds:  # the pool would soon forget them among its programs
            if len(self._seeds) >= _MOST_SEEDED:
                del self._seeds[next(iter(self._seeds))]
            try:
                self._seeds[instance] = self.pool.result(Task("seeds", instance))
            except ChildError:
                self._seeds[instance] = ()
        return self._seeds[instance]

    def prepare_guess(self, instance: KernelInstance) -> None:
        if self.device.target.device == "CPU":
            self.pool.request(Task("guess", instance))

    def guess(self, instance: KernelInstance) -> Candidate | None:
        """What a program runs this kernel on while it has no record. None if that is the default."""
        try:
            return self.pool.result(Task("guess", instance)) if self.device.target.device == "CPU" else None
        except ChildError:
            return None

    def can_build(self, instance: KernelInstance, candidate: Candidate) -> bool:
        return bool(self._if_it_compiles(instance, candidate))

    def text(self, instance: KernelInstance) -> str:
        """The kernel's AST, as Python."""
        return self.pool.result(Task("text", instance))

    def baseline(self, instance: KernelInstance) -> tuple[KernelStructure, Trial, float]:
        """The kernel's structure, and its default's trial and time."""
        self.prepare(instance)
        self.floor_s()
        try:
            structure, default = self.pool.result(Task("structure", instance)), self.program(instance, DEFAULT)
            self.sandbox.load(instance, default)
            with self.pool.paused():
                may_be_slow = math.prod(axis.size for axis in structure.axes) > _FEW_ITERATIONS
                seconds, is_estimate = self._timer.default_timing(instance, default, may_be_slow)
        except ChildError as error:
            raise self._blame(Untunable(_why_untunable(error))) from None
        clang = re.match(r"clang (\d+)", self.device.target.compiler)
        structure = replace(structure, clang=int(clang[1]) if clang else 0)
        trial = Trial.of(default.candidate, Outcome.TIMED, 1.0, default.code, default.compile_s)
        return structure, replace(trial, detail=ESTIMATED if is_estimate else ""), seconds

    def trial(
        self, instance: KernelInstance, candidate: Candidate, trials: Sequence[Trial], leader: Trial, default_s: float
    ) -> Trial:
        """Compile, check and time one candidate beside the leader. Its failure is an outcome, never an exception."""
        try:
            program = self.program(instance, candidate)
        except ChildError as error:
            outcome = Outcome.ILLEGAL if isinstance(error, Raised) else _outcome(error)
            return Trial.of(candidate, outcome, detail=f"while compiling: {error}")
        made = functools.partial(Trial.of, candidate, code=program.code, compile_s=program.compile_s)
        if program.miscompile:
            return made(Outcome.WRONG, detail=program.miscompile)
        if twin := next((trial for trial in reversed(trials) if trial.code == program.code), None):
            return made(twin.outcome, twin.ratio, detail=twin.detail, shares=twin.shares)

        self.floor_s()
        try:
            default = self.program(instance, DEFAULT)
            reference = default if leader.code == default.code else self.program(instance, leader.candidate)
            self.sandbox.load(instance, reference)
        except ChildError as error:
            raise self._blame(Untunable(_why_untunable(error))) from None
        try:
            start = time.monotonic()
            self.sandbox.load(instance, program)
            made = functools.partial(
                made, compile_s=program.compile_s + time.monotonic() - start
            )  # OpenCL compiles now
            leader_s = leader.ratio * default_s
            beside = instance, program, reference, leader_s, run_limit(min(default_s, SLOW_S + leader_s))
            with self.pool.paused():
                alone = self._timer.alone(*beside) if default_s > SLOW_S else None
                ratio = alone.seconds / leader_s if alone else self._timer.ratio(*beside)
                if alone and alone.is_estimate:
                    made = functools.partial(made, detail=ESTIMATED)
                elif candidate.recipe and candidate.recipe.parts:
                    made = functools.partial(made, shares=self.sandbox.shares(instance, program, run_limit(default_s)))
            # Only a new leader's output matters. Promotion makes the strict check, of whichever trial gets that far.
            if ratio < 1 and (wrong := self.check(instance, default_s).why_plainly_wrong(program)):
                return self._blame(made(Outcome.WRONG, detail=wrong))
        except ChildError as error:
            failure = made(_outcome(error), detail=str(error))
            return failure if is_refusal(error) else self._blame(failure)
        return made(Outcome.TIMED, ratio * leader.ratio)

    def verify(self, instance: KernelInstance, candidate: Candidate, default_s: float) -> Trial | None:
        """Check the output on every case. If it fails, returns a trial that overrules its earlier one."""
        try:
            finalist = self.served(instance, candidate)
            if wrong := self.check(instance, default_s).why_wrong(finalist):
                return self._blame(Trial.of(candidate, Outcome.WRONG, code=finalist.code, detail=wrong))
        except Uncheckable as error:
            return Trial.of(candidate, Outcome.ILLEGAL, detail=f"{UNCHECKED}{error}")
        except ChildError as error:
            return self._blame(Trial.of(candidate, _outcome(error), detail=str(error)))
        return None

    def judge(
        self, instance: KernelInstance, candidate: Candidate, holder: Candidate | None, default_s: float
    ) -> RaceResult | Trial:
        """Verify a finalist, then race it against the default and the opts that hold the record."""
        if failure := self.verify(instance, candidate, default_s):
            return failure
        try:
            return self.race(instance, candidate, holder, default_s)
        except ChildError as error:
            return self._blame(Trial.of(candidate, _outcome(error), detail=str(error)))

    def race(
        self,
        instance: KernelInstance,
        candidate: Candidate,
        holder: Candidate | None,
        default_s: float,
        defends: bool = False,
    ) -> RaceResult:
        """Race a verified candidate against the default and the holder. Raises ChildError.

        One that `defends` its place in a record need only be ahead, so that noise cannot take that from it.
        """
        self.floor_s()
        programs = [
            self.served(instance, candidate),
            self.served(instance, DEFAULT),
            *self._if_it_compiles(instance, holder),
        ]
        ours, _, *held = (functools.partial(self.sandbox.time, instance, p, run_limit(default_s)) for p in programs)
        with self.pool.paused():
            default, stood_in = SlowRuns(self.sandbox, instance).rival(programs[1], default_s, ours)
            result = race(ours, [default, *held])
            trifle_s = _TRIFLE * result.seconds[0] * (1 - result.ratios[0])
            won = result.won or (defends and max(result.ratios) < 1)
            won = won and not self._loses_at_bounds(instance, programs[0], programs[1], trifle_s)
            won = won and not self._loses_alone(instance, programs[0], programs[1], result)
            return replace(result, won=won, default_stood_in=stood_in)

    def rematch(
        self, instance: KernelInstance, candidate: Candidate, rival: Candidate, default_s: float
    ) -> RaceResult | None:
        """Race a candidate that has been verified before. None if it cannot be built or run here."""
        try:
            ours, theirs = (
                functools.partial(self.sandbox.time, instance, self.served(instance, each), run_limit(default_s))
                for each in (candidate, rival)
            )
            with self.pool.paused():
                return race(ours, [theirs])
        except ChildError:
            return self._blame(None)

    def time_together(self, instance: KernelInstance, programs: Sequence[Program]) -> dict[str, float]:
        """By its code, each program's median over interleaved rounds. One that fails is left out."""
        running = {program.code: program for program in programs}
        times: dict[str, list[float]] = {code: [] for code in running}
        with self.pool.paused():
            for _ in range(_SIDE_BY_SIDE_ROUNDS):
                for code, program in list(running.items()):
                    try:
                        times[code].append(self.sandbox.time(instance, program, DEFAULT_RUN_LIMIT_S))
                    except ChildError:
                        del running[code], times[code]
        return {code: statistics.median(samples) for code, samples in times.items()}

    def check(self, instance: KernelInstance, default_s: float) -> Check:
        return Check(self.sandbox, instance, functools.partial(self.served, instance), default_s)

    def _blame(self, failure: T) -> T:
        """Return this failure, after making sure that the device is healthy. Raises DeviceSick if it is not."""
        self.check_device()
        return failure

    def _measure_floor(self) -> float:
        """Time the smallest kernel. On a GPU most of that time is the clock's own, and is taken off later timings."""
        instance, program = self.pool.result(Task("smallest_kernel"))
        self.sandbox.overhead_s = 0.0
        with self.pool.paused():
            times = [self.sandbox.time(instance, program, DEFAULT_RUN_LIMIT_S) for _ in range(5)]
        if self.device.on_host_cores:
            return min(times)  # a busy moment must not raise it, since kernels below it are not searched
        smallest_s = statistics.median(times)
        self.sandbox.overhead_s = max(0.0, smallest_s - _LAUNCH_IN_A_MODEL_S)
        return _FLOOR_MARGIN * smallest_s - self.sandbox.overhead_s

    def _loses_at_bounds(self, instance: KernelInstance, finalist: Program, default: Program, trifle_s: float) -> bool:
        """A symbolic kernel's record serves every size, so it may not be slower at the least or the greatest."""
        for case in (Case(size=size) for size in self.sandbox.other_sizes(instance)):
            ours, theirs = (
                functools.partial(self.sandbox.time, instance, program, DEFAULT_RUN_LIMIT_S, case)
                for program in (finalist, default)
            )
            enough_s = _CLEAR_LEAD * ours()
            if SlowRuns(self.sandbox, instance).at_least(default, enough_s, case).seconds >= enough_s:
                continue
            if (result := race(theirs, [ours])).won and result.seconds[0] * (1 - result.ratios[0]) > trifle_s:
                return True
        return False

    def _loses_alone(self, instance: KernelInstance, finalist: Program, default: Program, result: RaceResult) -> bool:
        """A record serves any number of threads, so it may not be slower than the default on one."""
        if not finalist.has_tasks or result.ratios[0] * self.device.threads < 1 / _CLEAR_LEAD:
            return False
        alone = functools.partial(self.sandbox.time_on_one_thread, instance, finalist, DEFAULT_RUN_LIMIT_S)
        return race(SlowRuns(self.sandbox, instance).rival(default, result.seconds[0], alone)[0], [alone]).won

    def _if_it_compiles(self, instance: KernelInstance, candidate: Candidate | None) -> list[Program]:
        try:
            return [] if candidate is None else [self.served(instance, candidate)]
        except Raised:
            return []  # nobody can use such a record, so it need not be beaten


def _outcome(error: ChildError) -> Outcome:
    if is_refusal(error):
        return Outcome.ILLEGAL
    return Outcome.TIMED_OUT if isinstance(error, TimedOut) else Outcome.CRASHED


def _why_untunable(error: ChildError) -> str:
    kind = error.kind if isinstance(error, Raised) else ""
    if kind == "MemoryError":
        return f"too large for the device's memory: {error}"
    if kind == "FormatError":
        return f"refused by the decoder: {error}"
    return f"its default {'timed out' if isinstance(error, TimedOut) else 'failed'}: {error}"
