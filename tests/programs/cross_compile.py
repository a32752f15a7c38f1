"""Compile guided's first picks for the GPU that DEV names, for a half and an integer matmul. Nothing is run."""

import itertools
import json
import pickle

from tinygrad import Device, Tensor, dtypes

from autotune.compiler.codegen.lowering import Lowerer
from autotune.compiler.kernel import capture
from autotune.model.kernel import Kernel
from autotune.model.program import KernelInstance
from autotune.model.submission import Search
from autotune.model.trial import Outcome, Trial
from autotune.tune.cost.history import History
from autotune.tune.cost.scored_space import ScoredSpace
from autotune.tune.search import guided
from autotune.tune.search.problem import Problem

lowerer, found = Lowerer(), []
lowerer.use("NULL", pickle.dumps(Device["NULL"].renderer))
for dtype, terms in ((dtypes.half, 32), (dtypes.int, 62)):  # lowering takes time in proportion to what is unrolled
    x = Tensor.empty(512, terms, dtype=dtype) @ Tensor.empty(768, terms, dtype=dtype).T
    instance = KernelInstance(Kernel(capture.of_tensors([x])[0].data))
    problem = Problem(
        History(ScoredSpace(lowerer.structure(instance)), [Trial((), Outcome.TIMED, 1.0)], 1e-2), Search()
    )
    programs = [
        lowerer.lower(instance, problem.space.candidate(p.variant))
        for p in itertools.islice(guided.propose(problem), 2)
    ]
    found.append(
        [
            {
                "ops": [opt.op for opt in p.opts],
                "source": p.source,
                "binary_bytes": len(pickle.loads(p.payload).src[3].arg),
            }
            for p in programs
        ]
    )
print(json.dumps(found))
