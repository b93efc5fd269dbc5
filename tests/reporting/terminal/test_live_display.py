"""The real command on a pseudo-terminal."""

import os
import re
import select
from contextlib import suppress

import pytest
from support import wait_for

pty = pytest.importorskip("pty", reason="needs a POSIX terminal")

SUITE = {
    "test_a.py": """
        import os, time

        def test_fails():
            assert "left" == "right"

        def test_waits():
            while not os.path.exists("go"):
                time.sleep(0.02)
    """
}


@pytest.mark.parametrize("no_color", [None, "1"])
def test_failures_and_running_cases_show_before_the_run_ends(project, no_color):
    screen, device = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "60", "NO_COLOR": no_color, "FORCE_COLOR": None}
    process, _ = project.write(SUITE).start("-j", 1, env=env, stdout=device)
    os.close(device)
    drawn = bytearray()

    def shows(*parts):
        with suppress(OSError):  # the other end has closed
            if select.select([screen], [], [], 0)[0]:
                drawn.extend(os.read(screen, 65536))
        return all(part in drawn for part in parts)

    try:
        wait_for(lambda: shows(b"Running", b"0/1 jobs", b"test_a.py::test_waits", b"Rerun"))
        (project.root / "go").touch()
        wait_for(lambda: shows(b"Failed"))
        assert process.wait() == 1
    finally:
        process.kill()
        process.communicate()
        os.close(screen)
    assert drawn.count(b"Rerun") == 1
    assert b"\x1b[2K" in drawn.rpartition(b"Running")[2], "the display is erased at the end"
    assert bool(re.search(rb"\x1b\[[0-9;]*m", drawn)) == (not no_color)
