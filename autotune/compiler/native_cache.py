"""Write records into tinygrad's own beam cache, so that stock BEAM hits with autotune not installed."""

from __future__ import annotations

from dataclasses import replace

from tinygrad import Device
from tinygrad.codegen.opt import KernelOptError
from tinygrad.helpers import CACHEDB, Context, diskcache_put, getenv

from autotune.compiler import anatomy, codec, flags
from autotune.compiler.opts import to_native
from autotune.types import Kernel, Record

PATH = CACHEDB


def put(device: str, kernel: Kernel, record: Record, beam: int) -> bool:
    """False if the opts are illegal on this host. Stock tinygrad would raise on such a row, so none is written."""
    renderer, ast = Device[device].renderer, codec.decode(kernel, device)
    with flags.applied(record.target.flags), Context(CACHELEVEL=1):
        # The cache is keyed by the AST as the search sees it, with the device's name and the beam width inside.
        bare = anatomy.scheduler(ast.replace(arg=replace(ast.arg, beam=beam)), renderer)
        state = bare.copy()
        for at, opt in enumerate(to_native(record.opts), start=1):
            try:
                state.apply_opt(opt)
            except KernelOptError:
                # A last THREAD for more cores than this host has is only an outer loop, and can be left off.
                if at < len(record.opts) or record.opts[-1].op != "THREAD":
                    return False
        estimate = bool(getenv("BEAM_ESTIMATE", 1))
        key = {"ast": bare.ast.key, "amt": beam, "allow_test_size": estimate, "device": renderer.target.device}
        diskcache_put("beam_search", key | {"suffix": renderer.suffix}, state.applied_opts)
    return True
