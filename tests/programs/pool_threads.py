"""Tell the thread pool's threads from a process's others: they alone block every signal."""

import re
from pathlib import Path


def pool_threads(process="self"):
    """Each one's status."""
    statuses = (path.read_text() for path in Path(f"/proc/{process}/task").glob("*/status"))
    return [status for status in statuses if re.search(r"SigBlk:\s*fffffff", status)]
