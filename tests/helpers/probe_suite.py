"""A suite that writes down what a process can observe about itself, into the folder that PROBE names."""

_PROBE = """
    import atexit, faulthandler, gc, json, locale, logging, os, signal, sys, threading, warnings
    import pytest
    import library, plugin_helper

    SKIP = ("PROBE", "_", "PYTEST_XDIST_", "TESTRUNNER_SLOT")  # a job is a worker, and plain pytest is none

    def write(name, facts):
        with open(os.path.join(os.environ["PROBE"], f"{__name__}.{name}"), "w") as stream:
            json.dump(facts, stream, indent=1, sort_keys=True, default=repr)

    def test_interpreter(request, recwarn):
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGPIPE, signal.SIGUSR1, signal.SIGALRM)
        write("interpreter", {
            "directory": os.getcwd(),
            "path": sorted(set(sys.path)),
            "first on the path": sys.path[0],
            "program": sys.argv[0],
            "flags": sys.flags,
            "variables": {name: value for name, value in os.environ.items() if not name.startswith(SKIP)},
            "types": [type(os.environ), type(sys.argv), type(os.putenv), type(os.getpid), type(atexit.register)],
            "handlers": [signal.getsignal(number) for number in numbers],
            "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            "wakeup": signal.set_wakeup_fd(-1),
            "threads": [thread.name for thread in threading.enumerate()],
            "collector": [gc.isenabled(), gc.get_threshold()],
            "limits": [sys.getrecursionlimit(), sys.getswitchinterval()],
            "hooks": [sys.gettrace(), sys.getprofile(), faulthandler.is_enabled()],
            "streams": [(type(s).__name__, s.encoding, s.isatty()) for s in (sys.stdout, sys.stderr)],
            "locale": locale.setlocale(locale.LC_ALL),
            "logging": [type(handler).__name__ for handler in logging.root.handlers],
            "root": request.config.rootpath,
            "id": request.node.nodeid,
            "library": [library.SETTING, library.__spec__.origin, type(library.__loader__).__name__],
        })

    def test_assertions_are_rewritten():
        with pytest.raises(AssertionError) as caught:
            plugin_helper.check([1, 2], [1, 3])
        write("detail", str(caught.value))

    def test_capture(capfd):
        library.speak()
        os.system("echo child")
        write("captured", capfd.readouterr())

    def test_exit_hooks_run():
        atexit.register(write, "exit", "ran")
"""

FILES = {
    "conftest.py": """
        import os, pytest
        os.environ["SETTING"] = "from the conftest"
        pytest.register_assert_rewrite("plugin_helper")
    """,
    "plugin_helper.py": "def check(one, other): assert one == other",
    "library.py": """
        import os, sys
        SETTING = os.environ.get("SETTING")
        def speak(): print("printed"); os.write(2, b"written")
    """,
    "tests/test_one.py": _PROBE,
    "tests/test_two.py": _PROBE,
}
