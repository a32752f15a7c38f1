"""Several calls of `enable`, and the children of a program that made them."""

import json
import subprocess

from tests.support import matmul, program
from tests.travelling import PLAIN, WITH_TASKS, export, tuned


def test_files_add_up_past_a_bad_one_and_reach_a_spawned_child_with_the_threads(measurer, tmp_path):
    first = export(tmp_path / "first", tuned(measurer, matmul(32), WITH_TASKS, PLAIN))
    second = export(tmp_path / "second", tuned(measurer, matmul(34), PLAIN))
    command = program("two_libraries.py", first, tmp_path / "absent", second)
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stderr == f"autotune: cannot read {tmp_path / 'absent'}: No such file or directory\n"
    seen = json.loads(done.stdout)
    assert (seen["threads"], seen["stats"]["tuned"]) == (3, 2)
