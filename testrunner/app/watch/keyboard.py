"""Reading single keys from the terminal, and giving it back for a debugger."""

import codecs
import os
import select
import termios
import tty
from collections.abc import Callable
from contextlib import suppress

_ESCAPE, _ERASING = "\x1b", ("\x7f", "\b")


class Keyboard:
    def __init__(self) -> None:
        """Call `release` when done."""
        is_ours = os.isatty(0) and _is_in_foreground()
        self._usual = termios.tcgetattr(0) if is_ours else None
        self.is_open = is_ours or not os.isatty(0)
        self.grab()

    def grab(self) -> None:
        if self._usual:
            tty.setcbreak(0, termios.TCSANOW)

    def release(self) -> None:
        if self._usual:
            with suppress(termios.error):  # the terminal has been closed
                termios.tcsetattr(0, termios.TCSANOW, self._usual)

    def key(self) -> str:
        """Call it when standard input is readable."""
        try:
            typed = os.read(0, 1)
        except OSError:
            typed = b""
        self.is_open = bool(typed)
        return typed.decode("latin-1")

    def line(self, is_cancelled: Callable[[], bool], wake: int) -> str | None:
        """Read and show a line. None after Escape, or if `is_cancelled` says so when `wake` is readable."""
        typed, decoder = "", codecs.getincrementaldecoder("utf-8")("ignore")
        while True:
            if 0 not in select.select([0, wake], [], [])[0]:
                if is_cancelled():
                    return None
            elif (key := self.key()) in ("", "\n", _ESCAPE):
                return typed.strip() if key == "\n" else None
            elif key in _ERASING:
                print("\b \b" * bool(typed), end="", flush=True)
                typed = typed[:-1]
            elif (letter := decoder.decode(key.encode("latin-1"))).isprintable():
                print(letter, end="", flush=True)
                typed += letter


def _is_in_foreground() -> bool:
    """A background job that changed the terminal's settings would be stopped."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True
