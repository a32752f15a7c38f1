"""Causal attention, checked against numpy. `save FILE` pickles its JIT, and `serve` runs it for each line on stdin.

`everywhere` also runs it in threads and in a fork, and decodes from a cache of symbolic length.
"""

import json
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tinygrad import Tensor, TinyJit, Variable

import autotune

rng = np.random.default_rng(0)
arrays = [rng.standard_normal((2, 72, 32), "float32") for _ in range(3)]
query, key, value = (Tensor(each).realize() for each in arrays)


def expected(queries, keys, values, mask=0):
    weights = np.exp(queries @ keys.transpose(0, 2, 1) / np.sqrt(32) + mask)
    return weights / weights.sum(-1, keepdims=True) @ values


def attend(query):
    return query.scaled_dot_product_attention(key, value, is_causal=True).realize()


def run(step):
    for _ in range(3):
        right = expected(*arrays, np.triu(np.full((72, 72), -np.inf), 1))
        np.testing.assert_allclose(step(query).numpy(), right, atol=1e-5)


def decode():
    cache = Tensor(held := rng.standard_normal((2, 2, 2048, 32), "float32")).realize()

    @TinyJit
    def step(new, at):
        cache[:, :, at : at + 1].assign(new).realize()
        return query[:, :1].scaled_dot_product_attention(cache[0, :, : at + 1], cache[1, :, : at + 1]).realize()

    for at in (5, 700, 0, 255, 256, 2047):
        held[:, :, at : at + 1] = new = rng.standard_normal((2, 2, 1, 32), "float32")
        found = step(Tensor(new).realize(), Variable("at", 0, 2047).bind(at)).numpy()
        np.testing.assert_allclose(found, expected(arrays[0][:, :1], *held[:, :, : at + 1]), atol=1e-5)


run(jitted := TinyJit(attend))
if "save" in sys.argv:
    with open(sys.argv[-1], "wb") as file:
        pickle.dump(jitted, file)
if "everywhere" in sys.argv:
    decode()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run, attend).result()
    if (child := os.fork()) == 0:
        run(jitted)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
for _ in sys.stdin if "serve" in sys.argv else ():
    run(jitted)
    print(json.dumps(autotune.stats()), flush=True)
