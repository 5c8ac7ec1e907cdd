"""How much memory a statement adds, measured in a fresh process."""

import subprocess
import sys

import pytest

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")

PROGRAM = """
import re, sys, threading, time
from pathlib import Path
import moefp8.hf

def now():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(sys.argv[1] + r":\\s*(\\d+)", status)[1])

def sample():
    while True:
        seen.append(now())
        time.sleep(0.005)

seen = [now()]
threading.Thread(target=sample, daemon=True).start()
exec(sys.argv[2])
print(max(*seen, now()) - seen[0])
"""


def added_memory(field, statement):
    """The most, in bytes, that a field of /proc/self/status rose above its value after imports."""
    command = [sys.executable, "-c", PROGRAM, field, statement]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return int(result.stdout.split()[-1])
