"""Made-up kernels with a known optimum, on which a search is quick and exact."""

import math

from autotune.model.structure import Access, Axis, KernelStructure
from autotune.model.submission import Search
from autotune.model.trial import Outcome, Trial
from autotune.tune.cost.history import History
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.search import strategies
from autotune.tune.search.problem import Problem


def matmul_structure(rows=64, columns=96, inner=256, gpu=False):
    kinds = ("GLOBAL", "GLOBAL", "REDUCE") if gpu else ("WEAK", "WEAK", "REDUCE")
    axes = tuple(Axis(size, kind, at, size) for at, (size, kind) in enumerate(zip((rows, columns, inner), kinds)))
    strides = [(columns, 1, 0), (inner, 0, 1), (0, inner, 1)]
    accesses = tuple(Access(each, 4, not at, bool(at), (False,) * 3) for at, each in enumerate(strides))
    return KernelStructure(axes, accesses, 2, 0, 2.0 * rows * columns * inner, has_local=gpu)


def bowl(nest):
    """Fastest with an 8 by 3 tile and an unroll of 2, which no prior favours."""
    wanted = {("UPCAST", 0): 8, ("UPCAST", 1): 3, ("UNROLL", 2): 2}
    sizes = {key: math.prod(lo.size for lo in nest.loops if (lo.kind, lo.origin) == key) for key in wanted}
    return 1 + 0.4 * sum(abs(math.log(sizes[key] / wanted[key])) for key in wanted)


def run(name, steps, structure=None, trials=None, relatives=(), cost=bowl, **how):
    scored, how = ScoredSpace(structure or matmul_structure()), Search(name, **how)
    space, trials = scored.space, list(trials or [Trial((), Outcome.TIMED, 1.0)])
    for _ in range(steps):
        proposal = next(strategies.load(name)(Problem(History(scored, tuple(trials), 1e-3), how, relatives)), None)
        if proposal is None:
            break
        ratio = cost(space.nest(proposal.variant)) / bowl(space.nest(()))
        outcome = Outcome.TIMED if math.isfinite(ratio) else Outcome.CRASHED
        trials.append(Trial(space.opts(proposal.variant), outcome, ratio, search=how.key))
    return History(scored, trials, 1e-3)
