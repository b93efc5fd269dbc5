"""Standard streams that never raise, so that a run ends with its reports whatever becomes of its output."""

import errno
import io
import os
import select
import sys
from typing import IO, Any

from typing_extensions import override


class Outlet(io.RawIOBase):
    """Passes bytes on until that fails, and drops them from then on."""

    def __init__(self, raw: IO[bytes]) -> None:
        self.error: OSError | None = None
        self._raw = raw

    @property
    def lost_output(self) -> bool:
        """Whether a write failed. A broken pipe does not count: a reader such as `head` wanted no more."""
        return self.error is not None and self.error.errno != errno.EPIPE

    @override
    def writable(self) -> bool:
        return True

    @override
    def fileno(self) -> int:
        return self._raw.fileno()

    @override
    def isatty(self) -> bool:
        return self._raw.isatty()

    @override
    def write(self, data: Any) -> int:
        try:
            while self.error is None:
                written: int | None = self._raw.write(data)
                if written is not None:
                    return written
                select.select([], [self._raw], [])  # another program has made the shared pipe non-blocking
        except OSError as error:
            self.error = error
        return len(data)


def protect() -> Outlet | None:
    """Wrap stdout and stderr. Returns the `Outlet` of stdout, or None if the caller had replaced it."""
    # Open /dev/null on any closed descriptor from 0 to 2, or the next opened file would get the output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    _protect("stderr", 2)
    return _protect("stdout", 1)


def _protect(name: str, descriptor: int) -> Outlet | None:
    if getattr(sys, name) is not getattr(sys, f"__{name}__"):
        return None
    old = getattr(sys, name)
    outlet = Outlet(open(descriptor, "wb", buffering=0, closefd=False))  # noqa: SIM115
    encoding = old.encoding if old else "utf-8"
    stream = io.TextIOWrapper(io.BufferedWriter(outlet), encoding, "backslashreplace", line_buffering=True)
    setattr(sys, name, stream)
    return outlet
