"""The loop of `watch`: wait for a save or a key, start a run, and remember what fails."""

import os
import select
import signal
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from testrunner.app.options import Options
from testrunner.app.watch import outcome
from testrunner.app.watch.changes import Changes
from testrunner.app.watch.keyboard import Keyboard
from testrunner.app.watch.runs import Run, Runs
from testrunner.app.workspace import Workspace
from testrunner.errors import ExitCode, StartAnew
from testrunner.protocol.case_ids import module_of
from testrunner.protocol.command_line import cut_at_dashes
from testrunner.reporting.terminal.watch_screen import Screen
from testrunner.reporting.text import first_few

_COMPLETE = (ExitCode.PASSED, ExitCode.FAILED, ExitCode.NO_TESTS)
_LOOK, _ENDED = b"\xfe", b"\xff"  # any other byte in the pipe is the number of a signal


@dataclass(frozen=True)
class _Request:
    """A run that is due."""

    label: str
    cause: str
    flags: list[str] = field(default_factory=list)
    debugs: bool = False


_ASK_FOR_FILTER = _Request("", "")


def watch(workspace: Workspace, options: Options, arguments: Sequence[str]) -> int:
    """Returns the exit code of the last run."""
    with ExitStack() as cleanup:
        return _Loop(workspace, options, arguments, cleanup).run()


class _Loop:
    def __init__(
        self, workspace: Workspace, options: Options, arguments: Sequence[str], cleanup: ExitStack
    ) -> None:
        self._root, self._options, self._arguments = workspace.root, options, arguments
        self._news, self._tell = os.pipe()
        os.set_blocking(self._tell, False)
        signal.set_wakeup_fd(self._tell)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):
            signal.signal(number, lambda *_: None)
        cache = workspace.state / "cache"
        self._outcome = cache / f"watch-{os.getpid()}.json"
        self._runs = cleanup.enter_context(closing(Runs()))
        changes = Changes(workspace.root, cache, lambda tree: workspace.outputs_in(tree, options), self._wake)
        self._changes = cleanup.enter_context(closing(changes))
        self._keyboard, self._screen = Keyboard(), Screen()
        cleanup.callback(self._keyboard.release)
        self._due: _Request | None = _Request("Watch", "what has not passed on this code")
        self._current: tuple[Run, _Request] | None = None
        self._is_dropped = self._is_leaving = self._only_failures = self._is_whole = False
        self._filter = ""
        self._failures: dict[str, str] = {}
        self._code = 0

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._tell, _LOOK)

    def run(self) -> int:
        while self._current or not self._is_leaving:
            if self._due and not self._current:
                self._start(self._due)
                continue
            has_keys = self._keyboard.is_open and not self._has_terminal and self._due is not _ASK_FOR_FILTER
            early = [self._runs.early.fileno()] if self._runs.early else []
            ready = select.select([self._news, *[0] * has_keys, *early], [], [])[0]
            if self._news in ready:
                self._hear(os.read(self._news, 4096))
            elif 0 in ready:
                self._press(self._keyboard.key())
            else:
                self._runs.conclude_early()
        return self._code

    @property
    def _has_terminal(self) -> bool:
        """Whether a run has it, for a debugger or for -s."""
        return bool(self._current and self._is_interactive(self._current[1]))

    def _is_interactive(self, request: _Request) -> bool:
        return request.debugs or self._options.interactive

    def _start(self, request: _Request) -> None:
        self._due, self._is_dropped = None, False
        if request is _ASK_FOR_FILTER:
            self._screen.ask_for_filter()
            typed = self._keyboard.line(self._cancels_prompt, self._news)
            self._filter = self._filter if typed is None else typed
            self._changes.take()
            request = _Request("Watch", f"only {self._filter}" if self._filter else "all that has changed")
        if self._is_leaving:
            return
        self._is_whole = not (self._only_failures or self._filter or request.debugs)
        self._screen.before_run(request.label, request.cause, self._failures)
        if self._is_interactive(request):
            self._keyboard.release()
        self._launch(request)

    def _cancels_prompt(self) -> bool:
        news = os.read(self._news, 4096)
        self._is_leaving |= signal.SIGTERM in news or signal.SIGHUP in news
        return self._is_leaving or signal.SIGINT in news

    def _launch(self, request: _Request) -> None:
        run = self._runs.start(self._arguments_for(request), reads_keys=self._is_interactive(request))
        self._current = run, request
        threading.Thread(target=self._await, args=[run], daemon=True).start()

    def _arguments_for(self, request: _Request) -> list[str]:
        flags = ["--changed", "--calling-watch-outcome", str(self._outcome), *request.flags]
        flags += [] if self._options.maxfail else ["--continue-through-error"]
        flags += [] if request.debugs else [*["--lf"] * self._only_failures, *_as_flags(self._filter)]
        ours, rest = cut_at_dashes(self._arguments)
        return [*ours, *flags, *rest]

    def _await(self, run: Run) -> None:
        self._code = run.wait()
        os.write(self._tell, _ENDED)

    def _hear(self, news: bytes) -> None:
        if signal.SIGCONT in news and not self._has_terminal:
            self._keyboard.grab()
        if signal.SIGTERM in news or signal.SIGHUP in news or (signal.SIGINT in news and not self._current):
            self._leave()
        elif signal.SIGINT in news and self._current:
            self._current[0].send_signal(signal.SIGINT)
        if _ENDED in news:
            self._conclude()
        elif _LOOK in news and not self._current:
            self._run_for(self._changes.take())
        elif (
            _LOOK in news and not (self._is_dropped or self._has_terminal) and self._changes.outdate_the_run()
        ):
            self._drop()

    def _run_for(self, paths: Sequence[str]) -> None:
        if paths and not self._due:
            self._due = _Request("Changed", first_few(paths))

    def _drop(self) -> None:
        """Stop the present run. The jobs that have passed by now are remembered."""
        if self._current and not self._is_dropped:
            self._is_dropped = True
            self._current[0].send_signal(signal.SIGINT)

    def _leave(self) -> None:
        self._is_leaving, self._due = True, None
        self._drop()

    def _conclude(self) -> None:
        assert self._current
        request, self._current, ended = self._current[1], None, outcome.take(self._outcome)
        if self._code == StartAnew.exit_code and not self._is_dropped:
            self._launch(request)
            return
        self._keyboard.grab()
        is_complete = self._code in ([ExitCode.PASSED] if self._options.maxfail else _COMPLETE)
        earlier = {} if is_complete and self._is_whole else self._failures
        earlier = {
            case: reason
            for case, reason in earlier.items()
            if case not in ended.decided and (self._root / module_of(case)).exists()
        }
        gone = len(self._failures.keys() - earlier.keys() - ended.failures.keys())
        self._failures = ended.failures | earlier
        self._run_for(self._changes.after_run(ended))
        if self._only_failures and self._code == ExitCode.PASSED and not request.debugs:
            self._only_failures = False
            self._due = self._due or _Request("Watch", "the failures pass, so now the rest")
        if self._is_dropped:  # perhaps for a file that turned out to be a test's own
            self._due = self._due or request
        if self._is_leaving:
            self._due = None
        elif not self._due:
            self._screen.after_run(earlier, gone, was_stopped=self._code == ExitCode.INTERRUPTED)
            self._rest(ended)

    def _rest(self, ended: outcome.RunOutcome) -> None:
        options = self._options
        scopes = [*["only failures"] * self._only_failures, *[f"only {self._filter}"] * bool(self._filter)]
        has_failures, has_keys = bool(self._failures), self._keyboard.is_open
        self._screen.status(", ".join(scopes) or "for changes", has_failures=has_failures, has_keys=has_keys)
        if ended.may_start_early and not (options.interactive or options.record or options.coverage):
            self._runs.start_early(self._arguments_for(_Request("", "")))

    def _press(self, key: str) -> None:
        if key in ("q", "\x04"):
            self._leave()
            return
        if key == "a":
            self._only_failures, self._filter = False, ""
            self._due = _Request("Watch", "everything, changed or not", ["--run-all"])
        elif key == "f" and (self._failures or self._only_failures):
            self._only_failures = not self._only_failures
            self._due = _Request("Watch", "only failures" if self._only_failures else "all that has changed")
        elif key == "d" and self._failures:
            case = next(iter(self._failures))
            self._due = _Request(
                "Debug", case, ["--pdb", "--run-all", f"--calling-watch-only={case}"], debugs=True
            )
        elif key == "/":
            self._due = _ASK_FOR_FILTER
        elif key == "\n":
            self._due = _Request("Watch", "all that has changed")
        else:
            return
        self._drop()


def _as_flags(typed: str) -> list[str]:
    """The flags for a filter, which is a selector or an expression for -k."""
    if "/" in typed or "::" in typed or typed.endswith(".py") or os.path.exists(typed):
        return [f"--calling-watch-only={typed}"]
    return ["-k", typed] if typed else []
