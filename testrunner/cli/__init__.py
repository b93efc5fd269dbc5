"""Arguments, wiring and exit codes. Each command is imported only when it is called."""

import importlib
import os
import sys
from collections.abc import Sequence

from testrunner.cli import streams
from testrunner.errors import ExitCode, RunnerError, UnknownOption, UsageError, shortage, suggestion

COMMANDS = ("plan", "merge", "why", "stats", "completion")


def main(argv: Sequence[str] | None = None) -> int:
    outlet = streams.protect()
    code = _run(list(sys.argv[1:] if argv is None else argv))
    sys.stdout.flush()
    if outlet and outlet.error and outlet.lost_output:
        print(f"error: cannot write to standard output: {outlet.error.strerror}.", file=sys.stderr)
        return code or ExitCode.INFRASTRUCTURE
    return code


def _run(arguments: list[str]) -> int:
    command = arguments.pop(0) if arguments and arguments[0] in COMMANDS else "run"
    passthrough = arguments[arguments.index("--") :] if "--" in arguments else []
    try:
        return int(importlib.import_module(f"testrunner.cli.{command}").main(arguments))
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

    print(Masker(os.environ, passthrough).value(message), file=sys.stderr)
    return code
