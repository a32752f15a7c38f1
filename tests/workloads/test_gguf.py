"""`--gguf`: the kernels of tinygrad's language-model app, from a file's header."""

import os
import subprocess
import sys
from collections import Counter

import pytest
from tinygrad import Context

from autotune.compiler import llm_app
from autotune.compiler.kernel import capture, llm_steps
from autotune.errors import AutotuneError
from autotune.workloads import recorder
from bench.llm import gguf_files
from tests.support import ROOT

pytestmark = pytest.mark.slow
TINY, CONTEXT = gguf_files.Shape(256, 256, 3, 320), 64


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    gguf_files.write(path := tmp_path_factory.mktemp("gguf") / "my model.gguf", TINY, "Q4_K_M")
    return path


def counted(seen):
    calls = Counter()
    for each in seen:
        calls[each.data] += each.calls
    return calls


def test_it_gives_the_calls_that_the_app_makes_and_runs_nothing(model):
    llm_app.make_importable()
    from tinygrad import GlobalCounters
    from tinygrad.llm.model import Transformer, precompute_freqs_cis

    before = GlobalCounters.kernel_count
    steps = llm_steps.steps(model, CONTEXT, 16)
    assert GlobalCounters.kernel_count == before
    precompute_freqs_cis.cache_clear()
    app, seen, made = Transformer.from_gguf(model, CONTEXT)[0], [], []
    stop = capture.watch(seen.extend)
    try:
        with Context(NOOPT=1):
            for first in (1, 2, 3):  # by the last, both JITs replay
                reply = app.generate([first, 5, 6])
                for _ in range(2):
                    next(reply)
                    made.append(counted(seen))
                    seen.clear()
    finally:
        stop()
    assert (counted(steps.prompt), counted(steps.decoding)) == (made[-2], made[-1])
    heavy = {each.data for each in steps.once if "mat" in each.label}
    assert heavy and heavy <= set(made[0]) - set(made[-2])


def test_the_app_says_the_same_words_on_tuned_kernels(warm_cli, tmp_path, monkeypatch, candidates_win):
    monkeypatch.setenv("NOOPT", "1")  # tinygrad takes a minute to compile the defaults of these kernels
    gguf_files.write(tmp_path / "model.gguf", gguf_files.Shape(256, 256, 1, 320), "Q8_0")
    report = warm_cli.json("tune", "--gguf", "model.gguf", "--max-context", CONTEXT, "--budget", "1s")
    assert any(kernel["recipe"] for kernel in report["targets"][0]["kernels"])
    arguments = "--model", tmp_path / "model.gguf", "--max_context", str(CONTEXT), "--benchmark", "4"
    tuned = warm_cli.run(sys.executable, "-m", "tinygrad.llm", *arguments)
    stock = subprocess.check_output([sys.executable, ROOT / "examples" / "llm.py", *arguments], text=True)
    assert tuned.stdout.split(" --  ")[-1] == stock.split(" --  ")[-1] != ""
    assert tuned.stats["hits"] > 20 and tuned.stats["errors"] == 0 and tuned.stats["covered"] > 0


def replacing(old, new):
    return lambda data: data.replace(old, new, 1)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"<html>404</html>", "is not a GGUF file"),
        (lambda data: data[:900], "header of .* is cut short"),
        (lambda data: data[:-5000], "ends before its weights do"),
        (lambda data: data[:4] + b"\x09" + data[5:], "of another version"),
        (
            replacing(b"llama.rope.freq_base", b"llama.rope.freq_bass"),
            "architecture is 'llama': it has no llama.rope.freq_base",
        ),
        (replacing(b"blk.0.ffn_up", b"blk.0.ffn_xx"), "architecture is 'llama': .*ffn_up"),
        (replacing(b"\x40\x01\0\0\0\0\0\0\x0e", b"\x40\x01\0\0\0\0\0\0\x0b"), "GGML type 11"),
    ],
)
def test_a_file_that_the_app_cannot_run_gets_its_cause(model, tmp_path, damage, cause):
    (tmp_path / "bad.gguf").write_bytes(damage(model.read_bytes()))
    with pytest.raises(AutotuneError, match=cause):
        llm_steps.steps(tmp_path / "bad.gguf", CONTEXT, 16)


def test_the_command_says_so_in_one_line(warm_cli, tmp_path):
    (tmp_path / "page.gguf").write_text("<html>")
    assert warm_cli("tune", "--gguf", "page.gguf", code=1).messages == ["autotune: page.gguf is not a GGUF file"]
    assert "there is no file" in warm_cli("tune", "--gguf", "none.gguf", code=2).stderr
    assert "goes with --gguf" in warm_cli("tune", "--model", "dummy", "--max-context", 8, code=2).stderr


def test_it_needs_no_gpu_though_a_git_checkout_s_app_asks_the_gpu_what_it_is(model):
    code = """
import sys
from tinygrad import Context, Device
from autotune.compiler import llm_app
from autotune.workloads import gguf, recorder

def is_supported(device):
    with Context(ALLOW_DEVICE_USAGE=1):
        return getattr(Device[device], "target", (0,))[0] == 11

llm_app.make_importable()
import tinygrad.llm.kernels.amd
tinygrad.llm.kernels.amd.amd_custom_kernels_supported = is_supported
recorder.report = lambda address, seen: print(len(seen), flush=True)
recorder.refuse = lambda address, refusal: sys.exit(str(refusal))
gguf.main(gguf.GgufFile(sys.argv[1], 64))
"""
    env = os.environ | {"DEV": "AMD", recorder.RELAY_VARIABLE: ""}
    done = subprocess.run([sys.executable, "-c", code, model], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and int(done.stdout.split()[-1]) > 0, done.stderr
