"""The system calls that reporting needs, kept where neither a test's patch nor a tool that scans modules finds them."""

import os
import time
from types import SimpleNamespace

_FROM_OS = ("open", "close", "read", "write", "lseek", "getpid", "pread", "pwrite", "lockf")

real = SimpleNamespace(
    clock=time.perf_counter, sleep=time.sleep, **{name: getattr(os, name, None) for name in _FROM_OS}
)
