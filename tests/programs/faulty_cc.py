"""A clang that sabotages some of the dummy model's candidates. Usage: faulty_cc.py FOLDER CLANG_ARGUMENTS...

The kernel's first source is its default and is left alone, as is its bare form. The next three hang, fault and
return at once. FOLDER remembers each one's fate, so a source that is compiled again meets the same.
"""

import fcntl
import json
import re
import subprocess
import sys
from pathlib import Path

FAULTS = ["", 'for (;;) __asm__ volatile("");', "*(volatile int *)8 = 0;", "return;"]
folder, arguments = Path(sys.argv[1]), sys.argv[2:]
source = "" if "--version" in arguments else sys.stdin.read()
if (found := re.search(r"void (r_\w+)\(.*\{", source)) and "_65536" in found[0] and found[1] != "r_64_256_256":
    with open(folder / "fates.json", "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        fates = json.loads(file.read() or "{}")
        fault = fates.setdefault(source, FAULTS[len(fates)] if len(fates) < len(FAULTS) else "")
        file.truncate(0)
        json.dump(fates, file)
    source = source.replace(found[0], found[0] + fault)
sys.exit(subprocess.run(["clang", *arguments], input=source.encode()).returncode)
