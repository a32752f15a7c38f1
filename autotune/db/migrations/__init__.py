"""Turn what earlier releases stored into today's form. Nothing outside this package knows how they stored it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autotune.db.migrations import names

# By the name of a stored type: what `wire` does to a document's fields before it reads them.
DOCUMENTS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "Submission": names.in_submission,
    "Export": names.in_export,
}
