"""A project with a library that counts its imports, and a daemon that is ended after the test."""

from contextlib import suppress

import psutil
from support import Project, wait_for

LIBRARY = """
    import os

    with open(os.path.dirname(__file__) + "/../imports-packages/log", "a") as log:
        log.write("x")
    MODE = os.environ.get("HEAVY_MODE")
    VALUE = 1
"""


class WarmProject(Project):
    def __init__(self, home):
        super().__init__(home / "project")
        self.home = home
        self.write({"pyproject.toml": "[tool.pytest.ini_options]\npythonpath = ['.']\n"})
        self.write({"../site-packages/heavy.py": LIBRARY, "../imports-packages/log": ""})
        (home / "tmp").mkdir()
        self.variables = {"TMPDIR": str(home / "tmp"), "PYTHONPATH": str(home / "site-packages")}

    def start(self, *args, env=None, **settings):
        return super().start(*args, env=self.variables | (env or {}), **settings)

    @property
    def imports(self):
        return len((self.home / "imports-packages/log").read_text())

    def servers(self, word=""):
        found = []
        for process in psutil.process_iter(["cmdline"]):
            line = " ".join(process.info["cmdline"] or ())
            found += [process] * (f"{self.home}/tmp/testrunner-" in line and word in line)
        return found

    def await_restocking(self):
        """The fork that has run a command goes on to make the kept servers."""
        wait_for(lambda: len(self.servers("cli.daemon")) <= 1)

    def warm_run(self, *args, **settings):
        run = self.run("--keep-warm", "2m", *args, **settings)
        self.await_restocking()
        return run

    def leftovers(self):
        return [*(each.info["cmdline"] for each in self.servers()), *self.home.glob("tmp/*testrunner*")]

    def await_clean(self):
        with suppress(AssertionError):
            wait_for(lambda: not self.leftovers(), seconds=20)
        assert not self.leftovers(), self.leftovers()

    def end_servers(self):
        for process in self.servers():
            with suppress(psutil.Error):
                process.kill()
