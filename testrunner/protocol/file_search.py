"""Looking for a word in a file that may be as large as a native library."""

import mmap
import os
from contextlib import suppress
from functools import cache

from testrunner.protocol.unmocked import real


@cache
def file_holds(path: str, word: str) -> bool:
    with suppress(OSError, ValueError):
        descriptor = real.open(path, os.O_RDONLY)
        try:
            with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as content:
                return content.find(os.fsencode(word)) >= 0
        finally:
            real.close(descriptor)
    return False
