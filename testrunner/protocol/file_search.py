"""Looking for a word in a file that may be as large as a native library."""

import mmap
import os
from contextlib import suppress
from functools import cache
from hashlib import blake2b

from testrunner.protocol.unmocked import real

_LARGE = 2**22  # bytes
# Reading torch's libraries takes most of a second, and each fork would do it again. So the processes of a run
# note in its scratch folder which words a large file lacks.
scratch = ""


@cache
def file_holds(path: str, word: str) -> bool:
    note = os.path.join(
        scratch, f"lacks-{blake2b(os.fsencode(path + '=' + word), digest_size=16).hexdigest()}"
    )
    with suppress(OSError, ValueError):
        descriptor = real.open(path, os.O_RDONLY)
        try:
            with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as content:
                is_shared = bool(scratch) and len(content) > _LARGE
                if is_shared and real.access(note, os.F_OK):
                    return False
                if content.find(os.fsencode(word)) >= 0:
                    return True
        finally:
            real.close(descriptor)
        if is_shared:
            real.mkdir(note)
    return False
