"""From format 1, which releases up to 0.2.0 wrote, to format 2. Each step takes and gives msgpack's plain values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autotune.db.migrations import names

Fields = dict[str, Any]

# The first recipes stored their numbers by position.
_POSITIONS = {
    "tiles": ("side", "lanes", "vectors", "rows", "width", "height", "depth", "pack"),
    "rows": ("lanes", "rows"),
    "columns": ("axis", "lanes", "vectors", "block", "depth"),
    "transpose": ("side",),
}


def _record(old: Fields) -> Fields:
    """Its opts and its recipe each had fields of their own."""
    plain_binary, recipe_binary = old.get("binaries", ("", ""))
    candidates = [[{"opts": old["opts"]}, old.get("opts_s") or old["tuned_s"], old.get("code", ""), plain_binary]]
    if old.get("recipe") and old["verdict"] == "tuned":
        best = {"opts": [], "recipe": _recipe(old["recipe"])}
        candidates.insert(0, [best, old["tuned_s"], old.get("recipe_code", ""), recipe_binary])
    old["candidates"] = candidates
    return old


def _recipe(old: Fields) -> Fields:
    named = old.get("named")
    numbers = dict(zip(_POSITIONS.get(old["kind"], ()), old.get("numbers", ())) if named is None else named)
    # With `closely`, an axis that was cut in two counted as two.
    if numbers.pop("closely", 0) and old["kind"] == "columns" and numbers.get("axis"):
        numbers |= {"axis": 0, "outward": numbers["axis"]}
    parts = list(map(_part, old.get("parts", ())))
    return {"kind": old["kind"], "numbers": sorted(map(list, numbers.items())), "parts": parts}


def _part(old: Fields) -> Fields:
    if not old.get("recipe"):
        return {"opts": old.get("opts", [])}
    kind, _, numbers = old["recipe"]
    return {"opts": [], "recipe": _recipe({"kind": kind, "numbers": numbers, "named": old.get("named")})}


def _trial(old: Fields) -> Fields:
    return old | {"code": old.get("binary", ""), "recipe": old.get("recipe") and _recipe(old["recipe"])}


def _progress(old: Fields) -> Fields:
    standings = [[old.get(f"{sort}leader", 1.0), old.get(f"{sort}judged", 1.0)] for sort in ("", "recipe_")]
    default = old.get("default") and _record(old["default"])
    return old | {"default": default, "standings": standings, "guess_is_due": True}


def _withdrawal(old: Fields) -> Fields:
    return old | {"record": _record(old["record"])}


def _slice(old: Fields) -> Fields:
    """Its first kernel stood apart from the others."""
    return old | {"members": [{"entry": old["entry"], "payers": old.get("payers", [])}, *old.get("others", ())]}


def _submission(old: Fields) -> Fields:
    return old | {"name": names.renamed(old["name"], [entry["kernel"] for entry in old["entries"]])}


def _item(old: Fields) -> Fields:
    old["record"], old["structure"] = _record(old["record"]), old.get("anatomy")
    old["trials"] = list(map(_trial, old.get("trials", ())))
    old["progress"] = old.get("progress") and _progress(old["progress"])
    return old


def _export(old: Fields) -> Fields:
    workloads = {name: sorted(kernels) for name, kernels in names.all_renamed(old["workloads"]).items()}
    return old | {"items": list(map(_item, old["items"])), "workloads": workloads}


STEPS: dict[str, Callable[[Fields], Fields]] = {
    "Record": _record,
    "Trial": _trial,
    "Progress": _progress,
    "Withdrawal": _withdrawal,
    "Slice": _slice,
    "Submission": _submission,
    "Item": _item,
    "Export": _export,
}
