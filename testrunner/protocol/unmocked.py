"""The real system calls that reporting needs, saved so that tests which mock `os` or `time` miss them."""

import os
import time
from types import SimpleNamespace

_FROM_OS = (
    "open",
    "close",
    "read",
    "write",
    "lseek",
    "getpid",
    "pread",
    "pwrite",
    "lockf",
    "replace",
    "access",
    "mkdir",
)

real = SimpleNamespace(
    clock=time.perf_counter, sleep=time.sleep, **{name: getattr(os, name, None) for name in _FROM_OS}
)


exit_now = os._exit
