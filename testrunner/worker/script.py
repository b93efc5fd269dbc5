"""Running a module as `python FILE`, while its unittest cases are reported one by one.

Scripts bring their own runners and result classes, so this watches what they all share: the outermost
`TestSuite.run` and the result that it is given.
"""

import os
import sys
import traceback
import types
import unittest
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from testrunner.protocol.clipping import clipped_file
from testrunner.protocol.journal import Outcome, Stopped
from testrunner.worker import case_choice
from testrunner.worker.case_reporter import CaseReporter
from testrunner.worker.compat import unittest_suites
from testrunner.worker.job_process import JobProcess


def run(job: JobProcess) -> int:
    path = os.path.join(job.root, job.order.modules[0])
    watcher = Watcher(job)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    sys.argv = [path, *job.order.args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    status: object = 0
    try:
        with open(path, "rb") as stream:
            code = compile(stream.read(), path, "exec", dont_inherit=True)
        exec(code, vars(main))
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException as error:
        status = 1
        detail = "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next))  # type: ignore[union-attr]
        print(detail, file=sys.stderr)
        if not isinstance(error, KeyboardInterrupt):
            watcher.report_module(f"{type(error).__name__}: {error}", detail)
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    if not watcher.found_cases:
        ending = f"exited with status {status} and " if status else ""
        watcher.report_module(
            f'the script {ending}ran no unittest case. Call unittest.main(), or drop framework = "script"'
        )
    return int(status)  # unittest exits with a bool


class Watcher:
    def __init__(self, job: JobProcess) -> None:
        self.found_cases = False
        self._job = job
        self._reporter = CaseReporter(job)
        self._seen: dict[str, int] = {}
        self._waiting: dict[int, tuple[str, Any]] = {}
        self._log_start = 0
        self._depth = 0
        self._result: Any = None
        self._running: Any = None
        plain_run = unittest.TestSuite.run

        def run_suite(suite: unittest.TestSuite, result: Any, debug: bool = False) -> Any:
            outermost = self._depth == 0
            if outermost:
                self._begin(suite, result)
            self._depth += 1
            try:
                return plain_run(suite, result, debug)
            finally:
                self._depth -= 1
                if outermost and result.shouldStop and result.failfast and job.order.ranks == 1:
                    job.journal.write(Stopped("the script stopped at its first failure"))

        unittest.TestSuite.run = run_suite  # type: ignore[method-assign,assignment]

    def report_module(self, reason: str, detail: str = "") -> None:
        output = "" if detail else clipped_file(self._job.order.files.log)
        self._reporter.outside_cases(self._job.order.modules[0], Outcome.ERRORED, reason, detail, output)

    def _node_id(self, test: Any) -> str:
        name = test.id().removeprefix(f"{type(test).__module__}.")
        return f"{self._job.order.modules[0]}::{name.replace('.', '::', 1)}"

    def _wanted(self, test: Any) -> bool:
        order, name = self._job.order, self._node_id(test).lower()
        by_name = unittest_suites.matches(order.keyword, lambda word: word.lower() in name)
        return by_name and unittest_suites.matches(order.marker, unittest_suites.marks_of(test).__contains__)

    def _begin(self, suite: unittest.TestSuite, result: Any) -> None:
        tests = list(unittest_suites.leaves(suite))
        self.found_cases |= bool(tests) or "-k" in self._job.order.args
        tests = [test for test in tests if self._wanted(test)]
        chosen = self._reporter.choose(
            case_choice.name_cases(map(self._node_id, tests), self._seen), {}, ordered=True
        )
        self._waiting = {id(tests[place]): (name, tests[place]) for name, place in chosen.items()}
        unittest_suites.prune(suite, set(self._waiting))
        if result is not self._result:
            self._result = result
            for name in [name for name in dir(self) if name.startswith("_on_")]:
                self._listen(result, name.removeprefix("_on_"), getattr(self, name))

    def _listen(self, result: Any, method: str, listener: Callable[..., None]) -> None:
        original = getattr(result, method)

        def both(*args: Any) -> Any:
            returned = original(*args)
            listener(*args)
            return returned

        setattr(result, method, both)

    def _flush(self) -> int:
        for stream in (sys.__stdout__, sys.__stderr__):
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        with suppress(OSError):
            return os.path.getsize(self._job.order.files.log)
        return 0

    def _note(self, test: Any, outcome: Outcome, reason: str = "", detail: str = "") -> None:
        output = clipped_file(self._job.order.files.log, self._log_start) if detail and self._flush() else ""
        if self._reporter.current:
            self._reporter.note(outcome, reason, detail, output)
            return
        # A class or module fixture, as in "setUpClass (module.Class)", or a skip that no startTest preceded.
        fixture, _, owner = test.id().rstrip(")").partition(" (")
        held_up = [
            waiting
            for _, waiting in self._waiting.values()
            if waiting is test or (fixture.startswith("setUp") and f"{waiting.id()}.".startswith(f"{owner}."))
        ]
        for waiting in held_up:
            self._on_startTest(waiting)
            self._reporter.note(outcome, reason, detail, output)
            self._on_stopTest(waiting)
        if not held_up and detail:
            self.report_module(f"{fixture}: {reason}", detail)

    def _fail(self, test: Any, outcome: Outcome, error: Any, title: str = "") -> None:
        frames = [f for f in traceback.walk_tb(error[2]) if "__unittest" not in f[0].f_globals]
        report = traceback.TracebackException(*error)
        report.stack = traceback.StackSummary.extract(iter(frames))
        self._note(test, outcome, f"{error[0].__name__}: {error[1]}", title + "".join(report.format()))

    def _on_startTest(self, test: Any) -> None:
        if id(test) in self._waiting:
            self._log_start = self._flush()
            self._running = test
            self._reporter.start(self._waiting.pop(id(test))[0])

    def _on_stopTest(self, test: Any) -> None:
        if self._reporter.current and test is self._running and not self._reporter.finish():
            self._result.stop()

    def _on_addSuccess(self, test: Any) -> None:
        self._note(test, Outcome.PASSED)

    def _on_addFailure(self, test: Any, error: Any) -> None:
        self._fail(test, Outcome.FAILED, error)

    def _on_addError(self, test: Any, error: Any) -> None:
        self._fail(test, Outcome.ERRORED, error)

    def _on_addSkip(self, test: Any, reason: str) -> None:
        self._note(test, Outcome.SKIPPED, reason)

    def _on_addExpectedFailure(self, test: Any, _: Any) -> None:
        self._note(test, Outcome.XFAILED)

    def _on_addUnexpectedSuccess(self, test: Any) -> None:
        self._note(test, Outcome.FAILED, "passed, though marked expectedFailure")

    def _on_addSubTest(self, test: Any, subtest: Any, error: Any) -> None:
        if error is not None:
            self._fail(test, Outcome.FAILED, error, f"{subtest}\n")
