"""`watch` on a real terminal."""

import os
import pty
import select
import termios
import time
from contextlib import closing

import pytest
from selecting import check, edit
from support import wait_for

FILES = {
    "calc.py": "def one():\n    return 1\n\ndef two():\n    return 2\n",
    "test_one.py": check("import calc, heavy", "calc.one() == 1"),
    "test_two.py": check("import calc, heavy", "calc.two() == 2"),
}


class Terminal:
    def __init__(self, project):
        self.keys, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process, _ = project.start("watch", env={"NO_COLOR": "1", "TERM": "xterm"}, **streams)
        os.close(theirs)
        self._unread = ""

    def until(self, text="q quit"):
        """What the screen shows when this text has appeared."""
        deadline = time.monotonic() + 60
        while text not in self._unread:
            assert select.select([self.keys], [], [], max(0, deadline - time.monotonic()))[0], self._unread
            self._unread += os.read(self.keys, 2**16).decode(errors="replace")
        shown, _, self._unread = self._unread.partition(text)
        return shown.rpartition("\x1b[2J")[2]

    def press(self, keys, until="q quit"):
        os.write(self.keys, keys.encode())
        return self.until(until)

    def is_quiet(self):
        time.sleep(0.5)
        return not self._unread.strip() and not select.select([self.keys], [], [], 0)[0]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keys)


@pytest.fixture
def terminal(warm):
    warm.write(FILES)
    with closing(Terminal(warm)) as terminal:
        assert "2 passed" in terminal.until()
        yield terminal


def save(project, name, text):
    """As an editor does that writes a draft and renames it."""
    draft = project.home / "draft"
    draft.write_text(text)
    draft.rename(project.root / name)


def test_each_kind_of_change_runs_what_it_reaches(warm, terminal):
    save(warm, "calc.py", FILES["calc.py"].replace("return 2", "return 3"))
    screen = terminal.until()
    assert "Changed calc.py" in screen and "1 failed" in screen and "test_one" not in screen

    imports = warm.imports
    save(warm, "conftest.py", "(")
    screen = terminal.until()
    assert "SyntaxError" in screen and "Failing test_two.py::test_it" in screen.rpartition("SyntaxError")[2]
    edit(warm, {"conftest.py": None})
    assert "1 failed" in terminal.until()
    edit(warm, {"test_two.py": None})
    assert "Cleared 1 earlier failure" in terminal.until()

    (warm.home / "new").mkdir()
    warm.write({"../new/test_new.py": check("", 1)})
    (warm.home / "new").rename(warm.root / "new")
    assert "new/test_new.py  1 passed" in terminal.until()
    save(warm, "new/test_new.py", check("", 0))
    assert "1 failed" in terminal.until()
    assert warm.imports == imports

    (warm.home / "site-packages/other-1.dist-info").mkdir()
    assert "the installed packages" in terminal.until()


def test_the_keys(warm, terminal):
    assert "2 passed" in terminal.press("a")
    save(warm, "calc.py", FILES["calc.py"].replace("return 2", "return 3"))
    terminal.until()

    terminal.press("/", until="empty for none")
    screen = terminal.press("one\n")
    assert "1 passed" in screen and "Failing test_two.py::test_it" in screen.rpartition("Passed")[2]
    terminal.press("/", until="empty for none")
    assert "1 failed" in terminal.press("\n")
    terminal.press("/", until="empty for none")
    assert "1 failed" in terminal.press("one\x1b")

    terminal.press("d", until="(Pdb)")
    assert "300" in terminal.press("p calc.two() * 100\n", until="(Pdb)")
    terminal.press("c\n")

    assert "only failures" in terminal.press("f")
    save(warm, "calc.py", "def one():\n    return 0\n\ndef two():\n    return 1 + 1\n")
    screen = terminal.until()
    assert "the failures pass" in screen and "FAIL" in screen

    os.write(terminal.keys, b"q")
    assert terminal.process.wait(60) == 1
    assert termios.tcgetattr(terminal.keys)[3] & termios.ICANON
    warm.await_clean()


def test_a_newer_save_drops_the_run_and_what_tests_write_starts_none(warm, terminal):
    began = warm.home / "began"
    save(warm, "test_one.py", check("import time", f"open({str(began)!r}, 'w') and time.sleep(200)"))
    wait_for(began.exists)
    writes = "open('made.py', 'w').write(f'# {os.getpid()}') and not sqlite3.connect(f'{os.getpid()}.db')"
    save(warm, "test_one.py", check("import os, sqlite3", f"{writes} or os.system('date +%N > native.txt')"))

    assert "1 failed" in terminal.until()
    assert terminal.is_quiet()


def test_a_new_file_in_an_ignored_folder_that_a_test_lists_starts_a_run(warm, terminal):
    warm.write({".gitignore": "local/", "local/a": ""})
    terminal.until()
    save(warm, "test_one.py", check("import os", "os.listdir('local') == ['a']"))
    while "1 passed" not in terminal.until():
        pass
    save(warm, "local/b", "")

    assert "1 failed" in terminal.until()


def test_a_run_that_was_started_ahead_of_the_save_is_never_stale(warm):
    log = warm.home / "imports-packages/conftest"
    conftest = f"""
        import pytest, settings
        with open({str(log)!r}, "a") as log:
            log.write("x")

        @pytest.fixture(autouse=True)
        def check():
            assert settings.IS_RIGHT
    """
    warm.write(FILES | {"settings.py": "IS_RIGHT = True", "conftest.py": conftest})
    with closing(Terminal(warm)) as terminal:
        terminal.until()
        wait_for(lambda: log.read_text() == "xx")  # the second is the run that waits
        save(warm, "calc.py", FILES["calc.py"].replace("return 2", "return 3"))
        assert "1 failed" in terminal.until()

        wait_for(lambda: len(log.read_text()) >= 3)
        save(warm, "settings.py", "IS_RIGHT = None")
        assert "2 errored" in terminal.until()
