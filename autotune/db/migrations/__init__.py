"""Turn what earlier releases stored into today's form. Nothing outside this package knows how they stored it.

`wire` calls `upgraded` on every document of an earlier format, before it reads the fields.
"""

from __future__ import annotations

from typing import Any

from autotune.db.migrations import format_1

_STEPS = {1: format_1.STEPS}  # by format, and then by the name of a type: what gives its fields in the next format


def upgraded(kind: str, fields: Any, stored_format: int, todays_format: int) -> Any:
    """The fields of a stored value, as today's format has them. `kind` is the name of its type."""
    for each in range(stored_format, todays_format):
        if step := _STEPS[each].get(kind):
            fields = step(fields)
    return fields
