"""Arguments, wiring and exit codes. Each command is imported only when it is called."""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from testrunner.execution.daemon import client

if TYPE_CHECKING:
    from testrunner.execution.daemon.server import Visit

COMMANDS = ("watch", "diagnose", "plan", "merge", "why", "stats", "completion")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if "coverage" not in sys.modules or (arguments and arguments[0] in COMMANDS):
        return _main(arguments)
    from testrunner.protocol import coverage_run

    with coverage_run.flags() as flags:
        return _main([*flags, *arguments])


def _main(arguments: list[str]) -> int:
    has_streams = sys.stdin and sys.stderr and sys.stdout and sys.stdout is sys.__stdout__
    if has_streams and not (arguments and arguments[0] in COMMANDS) and client.is_possible(arguments):
        for name in client.names_here():
            if call := client.call(name, arguments):
                return call.wait_in_its_place()
    # Most objects here come from imports and last to the end, so collecting them often, or at exit, is wasted.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    return carry_out(arguments)


def carry_out(arguments: list[str], visit: "Visit | None" = None) -> int:
    """With `visit`, this process is a daemon's fork."""
    from testrunner.cli import streams
    from testrunner.errors import ExitCode

    outlet = streams.protect()
    code = _run(arguments, visit)
    sys.stdout.flush()
    if outlet and outlet.error and outlet.lost_output:
        print(f"error: cannot write to standard output: {outlet.error.strerror}.", file=sys.stderr)
        return code or ExitCode.INFRASTRUCTURE
    return code


def _run(arguments: list[str], visit: "Visit | None") -> int:
    from testrunner.errors import ExitCode, RunnerError, UnknownOption, UsageError, shortage, suggestion

    command = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "run"
    try:
        return int(
            importlib.import_module(f"testrunner.cli.{command}").main(arguments, *[visit] * bool(visit))
        )
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except Exception as caught:
        error = shortage(caught) or caught
    if isinstance(error, UnknownOption):
        from testrunner.cli import argparse_compat, options

        error = UsageError(
            f"{error}{suggestion(error.flag, list(argparse_compat.flags(options.run_parser())))}"
        )
    if isinstance(error, RunnerError):
        message, code = f"error: {error}", error.exit_code
    else:
        import traceback

        message, code = "".join(traceback.format_exception(error)).rstrip(), ExitCode.INFRASTRUCTURE

    from testrunner.masking import Masker
    from testrunner.protocol.command_line import cut_at_dashes

    print(Masker(os.environ, cut_at_dashes(arguments)[1]).value(message), file=sys.stderr)
    return code
