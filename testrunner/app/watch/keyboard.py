"""Reading single keys from the terminal, and giving it back for a line of text or a debugger."""

import os
import termios
import tty
from contextlib import suppress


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

    def line(self) -> str:
        self.release()
        try:
            typed = b""
            while (byte := os.read(0, 1)) not in (b"", b"\n"):
                typed += byte
            return os.fsdecode(typed).strip()
        finally:
            self.grab()


def _is_in_foreground() -> bool:
    """A background job that changed the terminal's settings would be stopped."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True
