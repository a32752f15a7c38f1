"""Run the AMD path with no GPU: tinygrad's AMD driver on its emulator, with the real ROCm compiler.

It fuzzes the recipes for GPUs, then tunes a small product and runs it on the records. The emulator's timings mean
nothing, so this shows only that the code compiles, loads and is right.

CHECKOUT is a git checkout of tinygrad near the installed release, of which only the emulator is used.
comgr comes from ROCm, or from conda-forge's rocm-comgr with COMGR_PATH=PREFIX/lib/libamd_comgr.so.
"""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click

from bench.timing.launch import AUTOTUNE, ROOT, environment, wall_time

DEVICE = "MOCKKFD+AMD:HIP"
_ADDRESS = "addr = make_addr(lane)\n"
_MASKED_ADDRESS = _ADDRESS + "    if is_lds: addr = _lane_active(exec_mask, lane).where(addr, addr.const_like(0))\n"
_PRODUCT = """
import numpy as np
from tinygrad import Tensor
x, y = np.random.default_rng(0).integers(-3, 4, (2, 16, 16)).astype("float32")
assert np.array_equal((Tensor(x) @ Tensor(y)).numpy(), x @ y)
"""


def copy_emulator(checkout: Path, folder: Path) -> None:
    """With one fault mended: it reads local memory for inactive lanes too, at whatever address their register holds."""
    if not (checkout / "test" / "mockgpu" / "amd" / "emu.py").is_file():
        raise click.ClickException(f"{checkout} has no test/mockgpu/amd/emu.py; name a git checkout of tinygrad")
    for name in ("test/mockgpu", "test/amd", "extra/hip_gpu_driver"):
        shutil.copytree(checkout / name, folder / name)
    (folder / "test" / "__init__.py").touch()  # or Python's own `test` package would be found first
    source = (emulator := folder / "test" / "mockgpu" / "amd" / "emu.py").read_text()
    if source.count(_ADDRESS) != 1:
        raise click.ClickException(f"the emulator in {checkout} has changed; check out tinygrad's commit a9069c177")
    emulator.write_text(source.replace(_ADDRESS, _MASKED_ADDRESS))


def fuzz(env: dict[str, str], pairs: int, seed: int) -> None:
    options = "--cards", "--device", DEVICE, "--pairs", str(pairs), "--seed", str(seed), "--processes", "1", "--verbose"
    lines = wall_time([sys.executable, "-m", "tests.fuzz.recipes", *options], env)[1].splitlines()
    click.echo("\n".join(lines))
    if not any(line.startswith("right") and "workgroups" in line for line in lines):
        raise click.ClickException("no `workgroups` kernel ran; ask for more --pairs")


def tune_and_run(env: dict[str, str], folder: Path) -> None:
    model = sys.executable, "-c", _PRODUCT
    tune = *AUTOTUNE, "tune", "--budget", "20s", "--json", "--", *model
    [report] = json.loads(wall_time(tune, env)[1])["targets"]
    click.echo(f"tuned: {report['trials']} trials, {dict(Counter(each['state'] for each in report['kernels']))}")
    if report["trials"] <= len(report["kernels"]):
        raise click.ClickException("no candidate was tried")
    wall_time([*AUTOTUNE, "run", "--stats", str(folder / "stats.json"), "--", *model], env)
    hits = json.loads((folder / "stats.json").read_text())["hits"]
    click.echo(f"served: {hits} of {len(report['kernels'])} kernels hit")
    if hits < len(report["kernels"]):
        raise click.ClickException("a tuned kernel missed")


@click.command(help=__doc__)
@click.argument("checkout", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--pairs", type=click.IntRange(1), default=24, show_default=True, help="Of a kernel and a recipe.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
def main(checkout: Path, pairs: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        copy_emulator(checkout, folder := Path(name))
        env = environment(DEVICE, folder, PYTHONPATH=f"{folder}:{ROOT}")
        describe = "from autotune.compiler.device import launch; print(launch.open_device(None).target)"
        click.echo(wall_time([sys.executable, "-c", describe], env)[1].strip())
        fuzz(env, pairs, seed)
        tune_and_run(env, folder)


if __name__ == "__main__":
    main()
