"""Starts the tracer in each Python process that a traced job starts, then yields to any other sitecustomize.

A traced job puts this folder first on PYTHONPATH. The process may be any Python 3, with any packages.
"""

import atexit
import os
import sys


def _trace(hook: str, root: str, folder: str) -> None:
    sys.path.insert(0, os.path.normpath(os.path.join(hook, "..", "..", "..", "..")))
    try:
        from testrunner.worker.observe.tracer import Tracer

        tracer = Tracer(root, folder)
        tracer.enter(folder)
        atexit.register(tracer.finish)
    except Exception:
        # A start without an end tells the runner that the job's trace has a gap.
        with open(os.path.join(folder, f"{os.getpid()}-untraced.started"), "w"):
            pass
    finally:
        del sys.path[0]


def _main() -> None:
    hook = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != hook]
    root, folder, has_own_variables = [*os.environ.get("TESTRUNNER_TRACE", "").split("\n"), "", ""][:3]
    if os.path.isdir(folder):
        _trace(hook, root, folder)
    if has_own_variables:
        del os.environ["TESTRUNNER_TRACE"]
        if rest := os.environ.pop("PYTHONPATH").partition(os.pathsep)[2]:
            os.environ["PYTHONPATH"] = rest
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_main()
