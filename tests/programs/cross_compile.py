"""Compile guided's first picks for the card that DEV names, for a half and an integer matmul. Nothing is run."""

import itertools
import json
import pickle

from tinygrad import Device, Tensor, dtypes

from autotune.compiler.codegen.lowering import Lowerer
from autotune.compiler.kernel import capture
from autotune.cost.history import History
from autotune.cost.scored_space import ScoredSpace
from autotune.program import KernelInstance
from autotune.search import guided
from autotune.search.problem import Problem
from autotune.types import Kernel, Outcome, Search, Trial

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
