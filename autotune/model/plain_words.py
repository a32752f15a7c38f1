"""What a candidate does, in a few words for a report. `store show` has its numbers."""

from __future__ import annotations

from collections.abc import Iterable

from autotune.model.candidate import Candidate

_OPTS = {
    "TC": "tensor cores",
    "UPCAST": "register tile",
    "UNROLL": "unrolled",
    "GROUP": "parallel reduction",
    "GROUPTOP": "parallel reduction",
    "LOCAL": "workgroups",
    "NOLOCALS": "no workgroups",
    "THREAD": "threads",
    "SWAP": "loops reordered",
    "PADTO": "padded",
}
_KINDS = {
    "tiles": "tiled product",
    "rows": "vectorised reduction",
    "columns": "vectorised outputs",
    "stencil": "sliding window in registers",
    "turned": "transposed in registers",
    "packed": "vectorised dot products",
    "experts": "tokens grouped by expert",
    "threaded": "tinygrad's loops in parallel",
    "attention": "attention in one pass",
    "workgroups": "threads share each row",
    "split": "reductions split apart",
    "hoist": "repeated work done once",
    "transpose": "operand transposed",
    "unpack": "weights unpacked first",
    "gather": "loads only what is indexed",
    "overwrite": "writes only where indexed",
    "scatter": "adds only where indexed",
    "scan": "running result in one pass",
    "copies": "copied in plain pieces",
    "join": "matches found by hashing",
    "windows": "masked terms skipped",
}


def in_words(candidate: Candidate, threads: int = 1) -> str:
    """A kind or an opt that has no words here goes by its name."""
    if (recipe := candidate.recipe) is None:
        used = [opt.op for opt in candidate.opts or ()]
        return _listed(_OPTS.get(op, op) for op in (*_OPTS, *used) if op in used) or "plain loops"
    kinds = recipe.kind, *(part.recipe.kind for part in recipe.parts if part.recipe)
    return _listed(_KINDS.get(kind, kind) for kind in kinds) + (f", on {threads} threads" if threads > 1 else "")


def _listed(phrases: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(phrases))
