"""A clang whose kernels fault if FLAG exists and their signature holds its text. Usage: breaking_cc.py FLAG ARGS..."""

import re
import subprocess
import sys
from pathlib import Path

flag, arguments = Path(sys.argv[1]), sys.argv[2:]
source = "" if "--version" in arguments else sys.stdin.read()
if flag.exists() and (found := re.search(r"void [rE]_\w*\(.*\{", source)) and flag.read_text() in found[0]:
    source = source.replace(found[0], found[0] + "*(volatile int *)8 = 0;")
sys.exit(subprocess.run(["clang", *arguments], input=source.encode()).returncode)
