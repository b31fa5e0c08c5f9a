"""Runs a command, and then prints its seconds and its peak memory in MiB on a line of their own.

A process's peak starts at its parent's size, so the parent must be as small as this one.
"""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    began = time.perf_counter()
    status = subprocess.call(sys.argv[1:])
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"\n{time.perf_counter() - began} {peak >> (20 if sys.platform == 'darwin' else 10)}")
    sys.exit(status)
