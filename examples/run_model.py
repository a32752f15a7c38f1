"""Run a built-in model end to end on seeded weights, and print its time as one JSON line.

python examples/run_model.py bert                    # untuned
autotune run -- python examples/run_model.py bert    # tuned
"""

import argparse
import json
import time

import numpy as np
from tinygrad import Context, TinyJit

from autotune.workloads.models import DTYPES, MODELS, ModelSpec
from autotune.workloads.models.layers import SeededValues


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--seq-len", type=int)
    parser.add_argument("--dtype", choices=DTYPES, default=DTYPES[0])
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--optimizer")
    parser.add_argument("--steps", type=int, default=5, help="runs; the first two compile and are not timed")
    parser.add_argument("--save", metavar="FILE", help="write the model's output here, as .npy")
    args = parser.parse_args()

    times = []
    with Context(DEFAULT_FLOAT=args.dtype):
        spec = ModelSpec(args.model, args.batch_size, args.seq_len, args.dtype, args.train, args.optimizer)
        model = spec.build(SeededValues())
        step = TinyJit(model.forward)
        for _ in range(max(args.steps, 1)):
            start = time.perf_counter()
            output = step(*model.inputs).float().numpy()
            if model.follow_up:
                output = model.follow_up().float().numpy()
            times.append(time.perf_counter() - start)
    if args.save:
        np.save(args.save, output)
    print(json.dumps({"seconds": times[2:]}))


if __name__ == "__main__":
    main()
