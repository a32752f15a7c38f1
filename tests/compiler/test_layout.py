"""What is said once stays said once."""

import re

from tests.support import ROOT


def files_with(pattern, folder):
    return {path.name for path in (ROOT / folder).rglob("*.py") if re.search(pattern, path.read_text())}


def test_one_module_translates_opts():
    assert files_with(r"\b(THREAD|NOLOCALS|OptOps\.\w+|OptOps\[|real_axis\()", "autotune/compiler") - {
        "process_settings.py",  # these name the setting THREADS, and what the probe looks for
        "version.py",
    } == {"opts.py"}
